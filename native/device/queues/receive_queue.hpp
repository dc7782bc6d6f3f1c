#pragma once

#include "device/queues/completion_queue.hpp"

namespace softub {

// A JFR: the buffers that incoming messages fill, in order. Every call needs the device's lock.
class ReceiveQueue {
 public:
  struct Options {
    std::uint32_t depth = 0;
    // What a sender must present. Empty lets any peer send that the device trusts.
    std::optional<std::uint32_t> token;
    // A sender that finds no receive waits 2 us << this.
    std::uint8_t rnr_timer = 4;
    // It takes other users' messages even with no token.
    bool is_public = false;
  };
  // Numbered as URMA numbers them.
  enum class State : std::uint8_t { reset, ready, error };

  explicit ReceiveQueue(const Options& settings) : options(settings) {}

  // False if the queue is full.
  bool post(Receive receive) {
    if (receives.size() >= options.depth) return false;
    receives.push_back(std::move(receive));
    return true;
  }

  Response take(std::optional<std::uint32_t> token, Receive& receive) {
    if (state != State::ready || (options.token && token != options.token)) {
      return {Response::error, Response::aborted};
    }
    if (receives.empty()) return {Response::not_ready, options.rnr_timer};
    receive = receives.pop_front();
    if (receives.size() < low_water_) {
      low_water_ = 0;
      watcher_.raise(low_water_event_);
    }
    return {};
  }

  // Has `watcher` raise one event when fewer than `low_water` receives are left. 0 cancels that.
  void watch(std::uint32_t low_water, const Identity& watcher, EventType event) {
    low_water_ = low_water;
    watcher_ = watcher;
    low_water_event_ = event;
  }
  void unwatch(std::uint32_t watcher_id) {
    if (watcher_.id == watcher_id) low_water_ = 0;
  }
  std::uint32_t low_water() const { return low_water_; }

  Options options;
  Identity identity;
  State state = State::ready;
  Fifo<Receive> receives;

 private:
  std::uint32_t low_water_ = 0;
  Identity watcher_;
  EventType low_water_event_ = EventType::jfr_limit;
};

}  // namespace softub
