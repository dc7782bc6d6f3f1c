#pragma once

#include <algorithm>
#include <array>
#include <queue>
#include <vector>

#include "protocol/base/fifo.hpp"
#include "protocol/base/time.hpp"

namespace softub {

// When an event runs. Those of one instant run in the order they were scheduled.
struct Turn {
  friend bool operator>(const Turn& a, const Turn& b) {
    return a.time != b.time ? a.time > b.time : a.serial > b.serial;
  }

  Instant time;
  std::uint64_t serial = 0;
};

// Events in order of their Turn. A network has few distinct delays, and events that share one are
// scheduled in the order they will run. So each delay has a FIFO, and only their heads are sorted.
// That also shows which events are near, so that their memory can be fetched in good time.
template <typename Event>
class EventQueue {
 public:
  bool empty() const { return heads_.empty() && others_.empty(); }
  const Turn& next() const {
    return other_is_next() ? static_cast<const Turn&>(others_.top()) : heads_.front();
  }

  void push(const Event& event) { others_.push(event); }
  // For one that was scheduled just now, `delay` before its time.
  void push(const Event& event, Duration delay) {
    const std::size_t hash = delay.count() * 0x9E3779B97F4A7C15U >> (64 - series_bits);
    for (std::size_t probe = 0; probe < max_probes; ++probe) {
      Series& series = series_[(hash + probe) % series_.size()];
      if (series.events.empty()) {
        series.delay = delay;
        heads_.push_back({event, &series.events});
        std::ranges::push_heap(heads_, std::greater<Turn>());
      }
      if (series.delay == delay) {
        series.events.push_back(event);
        return;
      }
    }
    push(event);
  }

  // look_ahead() is shown the events that follow this one with the same delay.
  template <typename Visitor>
  Event pop(Visitor look_ahead) {
    if (other_is_next()) {
      const Event event = others_.top();
      others_.pop();
      return event;
    }
    Fifo<Event>& events = *heads_.front().events;
    const Event event = events.pop_front();
    if (events.empty()) {
      std::ranges::pop_heap(heads_, std::greater<Turn>());
      heads_.pop_back();
    } else {
      sink({events.front(), &events});
      look_ahead(events);
    }
    return event;
  }

 private:
  static constexpr int series_bits = 7;
  static constexpr std::size_t max_probes = 4;

  struct Series {
    Duration delay{};
    Fifo<Event> events;
  };
  struct Head : Turn {
    Fifo<Event>* events = nullptr;
  };

  bool other_is_next() const {
    return heads_.empty() || (!others_.empty() && heads_.front() > others_.top());
  }

  // Replaces the top of the heap.
  void sink(const Head& head) {
    std::size_t at = 0;
    for (std::size_t child = 1; child < heads_.size(); child = 2 * at + 1) {
      if (child + 1 < heads_.size() && heads_[child] > heads_[child + 1]) ++child;
      if (heads_[child] > head) break;
      heads_[at] = heads_[child];
      at = child;
    }
    heads_[at] = head;
  }

  std::vector<Head> heads_;
  std::priority_queue<Event, std::vector<Event>, std::greater<Turn>> others_;
  std::array<Series, 1U << series_bits> series_;
};

}  // namespace softub
