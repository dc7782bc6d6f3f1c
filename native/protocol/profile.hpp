#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/base/time.hpp"
#include "protocol/packet/cci.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

enum class Recovery : std::uint8_t { go_back_n, selective };

// How long a peer may be silent by default. Debuggers, swapping and migration all take less.
inline constexpr Duration default_grace = 5min;
// What URMA programs get instead, since they expect hardware's quick failures.
inline constexpr Duration hardware_timeout = 5s;
// A live device that takes longer than this over the packets that it has read counts as stalled.
inline constexpr Duration stall_allowance = 50ms;

// What the specification leaves to the implementation. The defaults are a live device's.
struct Profile {
  // The longest wait before a silent peer is asked again. Its host then tells if it has died.
  Duration retry_interval() const {
    return timeout == never ? never : std::min<Duration>(timeout / 8, 500ms);
  }
  // Short, since a cancelled request may have to wait it out. With no memory, nothing can land.
  Duration stamp_lifetime() const {
    return hollow ? Duration{} : std::min<Duration>(timeout / 2, 1s);
  }

  // Set-up offers these; a channel gets the lesser of its two ends' offers.
  Recovery recovery = Recovery::selective;
  bool fast_retransmit = true;
  std::uint32_t reorder_window = 1024;
  // A channel has none unless both ends offer the same.
  Congestion congestion = Congestion::none;

  // A receiver acks when asked to, after this many packets, or after this long.
  std::uint32_t ack_every = 64;
  Duration ack_delay = 500us;
  // No ack then stands for two packets that came in order.
  bool separate_acks = false;
  bool congestion_window = true;
  // Random when empty.
  std::optional<std::uint32_t> first_psn;

  // A peer that stays silent this long is given up, and work toward it fails.
  Duration timeout = default_grace;
  // Channels that carry nothing this long are closed, and set up again on next use.
  Duration idle_timeout = 60s;
  // How long after checking a packet's stamp a peer may still be executing it.
  Duration execution_allowance = stall_allowance;

  std::uint32_t segment_size = 64 * 1024;
  bool aggregate_taacks = true;
  // With more than 1, a channel takes segments early, and responses wait their turn.
  std::uint32_t segments_held = 1;
  // Channels take their turns at a port in a fixed order, not as they get work.
  bool fixed_turns = false;
  bool last_byte_last = true;
  // A bypass request may have any length up to the MTU, which no real header could say.
  bool any_length = false;
  // There is no memory behind the UMMU, so responses have a size and no bytes.
  bool hollow = false;

  // On a managed fabric, packets have CNAs and a UPI, and links lose nothing.
  bool managed = false;
  std::uint32_t upi = 0;
  // The virtual lanes that each class of service has.
  std::uint8_t layers = 1;
  // Whether RTP data may be sprayed over paths, and whether it may take longer ones.
  bool spray = false;
  bool detours = false;
};

// How to reach a peer: which of this device's ports, and the peer's address there.
struct Route {
  // Leaves the port to the route table, so that the channel can fail over.
  static constexpr std::uint16_t any_port = 0xFFFF;

  std::uint16_t port = 0;
  Address address = 0;
  std::uint8_t sl = 0;
  std::uint8_t lbf = 0;
  // Where a simulation has fixed both ends.
  std::uint16_t far_port = 0;
  // CTP under CFG 6, with 16-bit CNAs and short EIDs.
  bool compact = false;
  friend auto operator<=>(const Route&, const Route&) = default;
};

// Routes for that many channels, which start out on different ports.
inline std::vector<Route> spread_routes(std::uint8_t channels, Address to = 0,
                                        std::uint8_t service_level = 0) {
  std::vector<Route> routes(channels, {Route::any_port, to, service_level});
  for (std::uint8_t i = 0; i < channels; ++i) routes[i].lbf = i;
  return routes;
}

class StreamSource;

// What a carrier knows about a route.
struct RouteLimits {
  std::uint32_t mtu = 4096;
  // The bytes that this end can buffer on their way in.
  std::uint32_t window = 1U << 20;
  // The least retransmission timeout: how late an ack may be before it counts as lost.
  Duration min_rto = 10ms;
  // In bits per second, for congestion control.
  double line_rate = 100e9;
  std::uint32_t max_channel_mtu = UINT32_MAX;
  // What the window may grow by for each microsecond of the round trip.
  std::uint32_t window_per_us = 0;
  StreamSource* streams = nullptr;
};

}  // namespace softub
