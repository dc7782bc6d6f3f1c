#include "carriers/tcp/pacing.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <array>

namespace softub {
namespace {

constexpr std::int64_t bytes_per_review = 1 << 20;
constexpr std::uint32_t long_round_trip_us = 1000;
// Longer than a busy receiver waits for its core.
constexpr std::uint32_t queued_round_trip_us = 10'000;
constexpr Duration congestion_memory = 10s;

std::string congestion_control(const Fd& socket) {
  std::array<char, 32> name{};
  socklen_t size = name.size() - 1;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
  return name.data();
}

bool set_congestion_control(const Fd& socket, std::string_view name) {
  return setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0;
}

// A route may have given it a third.
void exchange_control(const Fd& socket, std::string_view from, std::string_view to) {
  if (congestion_control(socket) == from) set_congestion_control(socket, to);
}

}  // namespace

StandIn set_bbr_aside(const Fd& socket) {
  const std::string machines = congestion_control(socket);
  if (!machines.starts_with("bbr")) return {};
  // Any user may choose the second.
  for (const char* ours : {"cubic", "reno"}) {
    if (set_congestion_control(socket, ours)) return {machines, ours};
  }
  return {};
}

void Pacing::review(const Fd& socket) {
  until_review_ = bytes_per_review;
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  // A busy receiver draws probes, which it then reports as duplicates. One may be on its way.
  const std::uint32_t losses = info.tcpi_total_retrans - info.tcpi_dsack_dups;
  const Instant now = monotonic_now();
  if (static_cast<std::int32_t>(losses - losses_) > 1 || info.tcpi_rtt >= queued_round_trip_us ||
      info.tcpi_min_rtt >= long_round_trip_us) {
    losses_ = losses;
    if (!congested_until_) exchange_control(socket, names_.ours, names_.machines);
    congested_until_ = now + congestion_memory;
  } else if (is_due(congested_until_, now)) {
    exchange_control(socket, names_.machines, names_.ours);
    congested_until_.reset();
  }
}

}  // namespace softub
