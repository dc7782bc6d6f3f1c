#pragma once

#include <algorithm>

#include "protocol/base/time.hpp"

namespace softub {

// The smoothed round-trip time and its variation, with the gains of RFC 6298.
class RoundTrip {
 public:
  void sample(Duration rtt) {
    // A thread that let go of its device may come back with a time from before the packet left.
    if (rtt < Duration::zero()) return;
    if (smoothed_ == Duration::zero()) {
      smoothed_ = least_ = rtt;
      variation_ = rtt / 2;
      return;
    }
    least_ = std::min(least_, rtt);
    variation_ += (std::chrono::abs(smoothed_ - rtt) - variation_) / 4;
    smoothed_ += (rtt - smoothed_) / 8;
  }

  Duration smoothed() const { return smoothed_; }
  Duration least() const { return least_; }
  // When an ack is overdue, allowing at least `slack` beyond the usual round trip.
  Duration overdue(Duration slack) const { return smoothed_ + std::max(4 * variation_, slack); }

 private:
  Duration smoothed_{};
  Duration variation_{};
  Duration least_{};
};

}  // namespace softub
