// Channel set-up, which the specification leaves open: each message is an unacknowledged Send to
// Jetty 0, over UTP or, where there is none, CTP.
#pragma once

#include <array>
#include <optional>

#include "protocol/transport/operation.hpp"

namespace softub {

inline constexpr std::uint32_t setup_jetty = 0;
inline constexpr std::uint8_t setup_version = 1;

inline bool is_setup(const Packet& packet) {
  return packet.transport.mode != Transport::rtp && packet.has_transaction() &&
         packet.entity.present && packet.transaction.opcode == Opcode::send &&
         packet.transaction.target_id == setup_jetty;
}

// Why work toward a peer failed, or why a channel was closed. The values travel.
enum class Loss : std::uint8_t {
  none = 0,
  silent = 1,
  unreachable = 2,
  closed = 3,
  idle = 4,
  unknown_channel = 5,
  unknown_device = 6,
  version = 7,
  full = 8,
  exited = 9,
  no_direct_path = 10,
  port_down = 11,
  not_in_fabric = 12,
  fabric_gone = 13,
  // The peer has another fabric key; it has one and this end has none; or the other way round.
  wrong_key = 14,
  key_required = 15,
  keyless = 16,
  // The caller would wait no longer for a peer that has not been given up.
  overdue = 17,
  // One end is on IPv4 and the other on IPv6; or this process does not know the peer's IPv6 host.
  other_family = 18,
  unknown_host = 19,
  // These are no losses. They name the two messages of carriers/udp/nat.hpp.
  translated = 20,
  keepalive = 21,
  // With Status::access_denied: this device has lost a lock, and the Home has fenced it.
  barred = 32,
  // A live fabric would drop this device's requests to the peer.
  wrong_partition = 33,
  not_allowed = 34,
};

constexpr bool is_about_keys(Loss loss) { return loss >= Loss::wrong_key && loss <= Loss::keyless; }

struct SetupMessage {
  enum Kind : std::uint8_t { hello = 1, welcome = 2, close = 3 };
  static constexpr std::size_t size = 40;

  // Every version begins with these, so that a refusal can be understood by any other.
  std::uint8_t version = setup_version;
  Kind kind = hello;
  Loss reason = Loss::none;
  std::uint32_t sender_tpn = 0;
  std::uint32_t receiver_tpn = 0;

  // In a hello or welcome, the sender's first PSN. In a close with `acknowledges`, the next one
  // that it expected.
  std::uint32_t psn = 0;
  bool acknowledges = false;
  Recovery recovery = Recovery::selective;
  bool fast_retransmit = true;
  Congestion congestion = Congestion::none;
  bool streams = false;
  std::uint32_t mtu = 0;
  std::uint32_t reorder_window = 0;
  std::uint32_t window = 0;
  // How long the sender may leave the channel silent before it has given the channel up.
  std::uint32_t silence_ms = 0;
  // Channels that one device opens under one group number form a TPG.
  std::uint64_t group = 0;
  // That of the stamps which a hello asks for, and a welcome agrees to issue. 0 means none.
  std::uint32_t stamp_lifetime_us = 0;

  std::array<std::byte, size> encode() const;
  // Empty if garbled. Of another version's message only the first fields are read.
  static std::optional<SetupMessage> decode(ByteView bytes);
};

// The terms of a channel between the sender of `mine` and the sender of `theirs`.
Terms agree(const SetupMessage& mine, const SetupMessage& theirs, const RouteLimits& limits,
            Instant now);

}  // namespace softub
