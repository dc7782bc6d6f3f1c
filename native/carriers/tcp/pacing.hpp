#pragma once

#include <string>

#include "os/system.hpp"

namespace softub {

// BBR sets a timer for each burst, which on a short path costs two thirds of the throughput. So
// where it is the machine's choice, a connection does without it for as long as its path is short
// and not congested. Any other choice is left alone.
class Pacing {
 public:
  void on_sent(int fd, std::size_t bytes) {
    until_review_ -= static_cast<std::int64_t>(bytes);
    if (until_review_ <= 0) review(fd);
  }

 private:
  void review(int fd);

  // By then the round trip has been measured.
  std::int64_t until_review_ = 64 << 10;
  // The machine's choice, while another is in use.
  std::string set_aside_;
  std::uint32_t resends_ = 0;
  Deadline paced_until_;
};

}  // namespace softub
