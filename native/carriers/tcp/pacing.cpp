#include "carriers/tcp/pacing.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <limits>

namespace softub {
namespace {

constexpr std::int64_t bytes_per_review = 1 << 20;
constexpr std::uint32_t short_round_trip_us = 1000;
// Longer than a busy receiver waits for its core.
constexpr std::uint32_t queued_round_trip_us = 10'000;
constexpr Duration paced_after_congestion = 10s;

std::string congestion_control(int fd) {
  std::array<char, 32> name{};
  socklen_t size = name.size() - 1;
  getsockopt(fd, SOL_TCP, TCP_CONGESTION, name.data(), &size);
  return name.data();
}

bool set_congestion_control(int fd, std::string_view name) {
  return setsockopt(fd, SOL_TCP, TCP_CONGESTION, name.data(), name.size()) == 0;
}

}  // namespace

void Pacing::review(int fd) {
  until_review_ = bytes_per_review;
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(fd, SOL_TCP, TCP_INFO, &info, &size);
  const bool lost = std::exchange(resends_, info.tcpi_total_retrans) != info.tcpi_total_retrans;
  if (lost || info.tcpi_rtt >= queued_round_trip_us) {
    paced_until_ = monotonic_now() + paced_after_congestion;
    if (!set_aside_.empty()) set_congestion_control(fd, std::exchange(set_aside_, {}));
    return;
  }
  if (!set_aside_.empty() || info.tcpi_rtt >= short_round_trip_us ||
      (paced_until_ && monotonic_now() < *paced_until_)) {
    return;
  }
  std::string own = congestion_control(fd);
  if (!own.starts_with("bbr")) {
    until_review_ = std::numeric_limits<std::int64_t>::max();
  } else if (set_congestion_control(fd, "cubic") || set_congestion_control(fd, "reno")) {
    // Any user may choose the second.
    set_aside_ = std::move(own);
  }
}

}  // namespace softub
