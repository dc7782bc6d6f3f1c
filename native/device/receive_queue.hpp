#pragma once

#include "device/completion_queue.hpp"

namespace softub {

// A JFR: the buffers that incoming messages fill, in order. Every call needs the device's lock.
class ReceiveQueue {
 public:
  struct Options {
    std::uint32_t depth = 0;
    // What a sender must present. Empty lets anyone send.
    std::optional<std::uint32_t> token;
    // A sender that finds no receive waits 2 us << this.
    std::uint8_t rnr_timer = 4;
  };

  explicit ReceiveQueue(const Options& settings) : options(settings) {}

  // False if the queue is full.
  bool post(Receive receive) {
    if (receives_.size() >= options.depth) return false;
    receives_.push_back(std::move(receive));
    return true;
  }

  Response take(std::optional<std::uint32_t> token, Receive& receive) {
    if (options.token && token != options.token) return {Response::error, Response::aborted};
    if (receives_.empty()) return {Response::not_ready, options.rnr_timer};
    receive = receives_.pop_front();
    return {};
  }

  void give_back(Receive receive) { receives_.push_front(std::move(receive)); }

  Options options;

 private:
  Fifo<Receive> receives_;
};

// Where messages for one id go.
struct Inbox {
  std::shared_ptr<ReceiveQueue> receives;
  std::shared_ptr<CompletionQueue> completions;
  void* user = nullptr;
};

}  // namespace softub
