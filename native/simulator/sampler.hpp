#pragma once

#include <unordered_map>

#include "carriers/cables/network.hpp"

namespace softub {

// Records the ports over time, in bounded memory: only the most loaded of each interval, and when
// there are too many intervals, every two become one.
class Sampler {
 public:
  struct Sample {
    Network::PortId port;
    // At the end of the interval.
    std::uint64_t queue = 0;
    std::uint64_t bytes = 0;
    Duration stalled{};
  };
  struct Interval {
    Instant end;
    std::vector<Sample> samples;
  };

  explicit Sampler(Network& network) : network_(network), due_(network.now() + length_) {}

  Instant due() const { return due_; }
  // Ends an interval now.
  void sample();
  const std::vector<Interval>& intervals() const { return intervals_; }

 private:
  void halve();

  Network& network_;
  Duration length_ = 10ns;
  Instant due_;
  std::vector<Interval> intervals_;
  // The totals at the last sample.
  std::unordered_map<std::uint64_t, std::pair<std::uint64_t, Duration>> seen_;
};

}  // namespace softub
