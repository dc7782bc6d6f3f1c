// BBR sets a timer for each burst, which on a short path costs two thirds of the throughput. So
// where it is the machine's choice, a connection does without it for as long as its path is short
// and not congested. Any other choice is left alone.
#pragma once

#include <string>

#include "os/system.hpp"

namespace softub {

// The names of two congestion controls, or both empty.
struct StandIn {
  std::string machines;
  std::string ours;
};

// For a socket that has yet to connect or accept, since the kernel never stops pacing one that
// has had BBR.
StandIn set_bbr_aside(const Fd& socket);

class Pacing {
 public:
  // It keeps the reference.
  explicit Pacing(const StandIn& names) : names_(names) {}

  void on_sent(const Fd& socket, std::size_t bytes) {
    until_review_ -= static_cast<std::int64_t>(bytes);
    if (until_review_ <= 0 && !names_.ours.empty()) review(socket);
  }

 private:
  void review(const Fd& socket);

  const StandIn& names_;
  // By then the round trip has been measured.
  std::int64_t until_review_ = 8 << 10;
  std::uint32_t losses_ = 0;
  // Set while it has the machine's.
  Deadline congested_until_;
};

}  // namespace softub
