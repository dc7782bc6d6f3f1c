#pragma once

#include <array>
#include <queue>
#include <vector>

#include "protocol/base/fifo.hpp"
#include "protocol/base/time.hpp"

namespace softub {

// When an event runs. Those of one instant run in the order they were scheduled.
struct Turn {
  friend bool operator>(const Turn& a, const Turn& b) {
    const Duration later = a.time - b.time;
    return later.count() + (a.serial > b.serial ? 1 : 0) > 0;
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
    return other_is_next() ? static_cast<const Turn&>(others_.top()) : heads_.back();
  }

  void push(const Event& event) { others_.push(event); }
  // For one that was scheduled just now, `delay` before its time.
  void push(const Event& event, Duration delay) {
    const std::size_t hash = delay.count() * 0x9E3779B97F4A7C15U >> (64 - series_bits);
    for (std::size_t probe = 0; probe < max_probes; ++probe) {
      Series& series = series_[(hash + probe) % series_.size()];
      if (series.events.empty()) {
        series.delay = delay;
        heads_.emplace_back();
        place({event, &series.events});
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
    Fifo<Event>& events = *heads_.back().events;
    const Event event = events.pop_front();
    if (events.empty()) {
      heads_.pop_back();
    } else {
      place({events.front(), &events});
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
    return heads_.empty() || (!others_.empty() && heads_.back() > others_.top());
  }

  // In place of the last. The series with the most events have the shortest way to go.
  void place(const Head& head) {
    Head* at = &heads_.back();
    for (; at != heads_.data() && head > at[-1]; --at) *at = at[-1];
    *at = head;
  }

  // Latest first.
  std::vector<Head> heads_;
  std::priority_queue<Event, std::vector<Event>, std::greater<Turn>> others_;
  std::array<Series, 1U << series_bits> series_;
};

}  // namespace softub
