#pragma once

#include "device/mutex.hpp"
#include "os/system.hpp"

namespace softub {

// Decides how to pass the time between two rounds of polling. Yielding lets a peer on the same core
// answer at once, but gives a busy stranger a whole time slice, so it learns which it is next to.
class Spinner {
 public:
  // Whether to go on polling after `idle` without work. Waking costs up to about the longer time.
  // Ranks in lockstep wait for each other's copies, which take longer, and each sleep holds up all.
  bool may_spin(Duration idle, bool in_lockstep = false) const {
    return idle < (crowded_until_ ? 1 : in_lockstep ? 20 : 4) * spin_time;
  }

  // Whether other threads have lately been found waiting for this core.
  bool is_crowded(Instant now) const { return crowded_until_ && now < *crowded_until_; }

  // Lets go of the lock for a moment.
  void relax(Guard& guard, Instant now, Duration idle) {
    if (is_due(crowded_until_, now)) crowded_until_.reset();
    if (is_due(relay_until, now)) relay_until.reset();
    const bool yield = !crowded_until_ && idle > Duration::zero() &&
                       (shares_core_ || relay_until || idle >= spin_time);
    guard.unlock();
    guard.mutex()->let_others_in();
    const Duration away = yield ? timed_yield() : Duration::zero();
    guard.lock();
    if (!yield) return;
    shares_core_ = away > 2us && away < slice;
    if (away >= slice) crowded_until_ = now + away + 20 * std::min<Duration>(away, 5ms);
  }

  // Until then, work passes along more threads than two, and the next may need this core.
  Deadline relay_until;

 private:
  // Longer than a round trip between two cores.
  static constexpr Duration spin_time = 50us;
  static constexpr Duration slice = 500us;

  static Duration timed_yield() {
    const Instant before = monotonic_now();
    sched_yield();
    return monotonic_now() - before;
  }

  bool shares_core_ = false;
  Deadline crowded_until_;
};

}  // namespace softub
