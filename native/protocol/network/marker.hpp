#pragma once

#include "protocol/base/random.hpp"
#include "protocol/link/frame.hpp"
#include "protocol/packet/cci.hpp"

namespace softub {

// Marks the packets that leave by one port, as their congestion field asks.
class Marker {
 public:
  Marker() = default;
  Marker(Congestion algorithm, std::uint32_t mtu, double bits_per_second)
      : algorithm_(algorithm), mtu_(mtu), bytes_per_second_(bits_per_second / 8) {}

  // `queued` is the bytes that still wait in its lane. Returns whether it marked congestion.
  bool pass(Frame& frame, std::uint64_t queued, bool last_hop, Random& random, Instant now);

 private:
  bool mark_fecn(std::uint16_t& field, std::uint64_t queued, Random& random);
  bool mark_caqm(std::uint16_t& field, Random& random);
  void renew_budget(std::uint64_t queued, Instant now);

  Congestion algorithm_ = Congestion::none;
  std::uint32_t mtu_ = 0;
  double bytes_per_second_ = 0;

  // FECN: the queue, averaged over the last packets.
  double recent_queue_ = 0;
  // CAQM: the bytes of window that may still be granted in this period.
  Deadline period_start_;
  double budget_ = 0;
  double sent_ = 0;
  double granted_ = 0;
};

}  // namespace softub
