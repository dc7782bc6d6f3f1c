#pragma once

#include <memory>
#include <optional>

#include "os/system.hpp"
#include "protocol/base/fifo.hpp"

namespace softub {

// A queue whose descriptor is readable exactly while it is not empty. Each item makes an edge, for
// programs that take one per wake-up from edge-triggered epoll.
template <typename T>
class PollableQueue {
 public:
  void push(T item) {
    items_.push_back(std::move(item));
    signal_.set();
  }
  std::optional<T> pop() {
    if (items_.empty()) return {};
    T item = items_.pop_front();
    show();
    return item;
  }
  template <typename Predicate>
  void erase_if(Predicate unwanted) {
    if (items_.empty()) return;
    items_.erase_if(unwanted);
    show();
  }
  bool contains(const T& item) const {
    for (std::uint32_t i = 0; i < items_.size(); ++i) {
      if (items_[i] == item) return true;
    }
    return false;
  }
  std::uint32_t size() const { return items_.size(); }
  int fd() const { return signal_.fd(); }

 private:
  void show() { items_.empty() ? signal_.clear() : signal_.set(); }

  Signal signal_;
  Fifo<T> items_;
};

// Numbered as URMA numbers them.
enum class EventType : std::uint8_t {
  jfc_error,
  jfs_error,
  jfr_error,
  jfr_limit,
  jetty_error,
  jetty_limit,
  group_error,
  port_active,
  port_down,
  device_fatal,
  eid_change,
  reset_error,
  reset_done,
};

constexpr bool is_device_wide(EventType type) { return type >= EventType::port_active; }

struct AsyncEvent {
  EventType type = EventType::jfc_error;
  // Those of the object that it is about, if any.
  std::uint32_t id = 0;
  void* user = nullptr;
};

using AsyncEvents = PollableQueue<AsyncEvent>;

// How a queue or group is known to its user, and where its asynchronous events go.
struct Identity {
  static constexpr std::uint32_t max_events = 65536;

  void raise(EventType type) const {
    if (events && events->size() < max_events) events->push({type, id, user});
  }

  std::uint32_t id = 0;
  void* user = nullptr;
  std::shared_ptr<AsyncEvents> events;
};

}  // namespace softub
