// What the transport and transaction layers know of each other.
#pragma once

#include <cstdint>

#include "protocol/packet/packet.hpp"
#include "protocol/profile.hpp"

namespace softub {

inline constexpr std::uint32_t psn_mask = (1U << 24) - 1;

// How far `a` is ahead of `b` in a 24-bit sequence. At least half the range means behind.
constexpr std::uint32_t ahead(std::uint32_t a, std::uint32_t b) { return (a - b) & psn_mask; }
constexpr bool is_behind(std::uint32_t distance) { return distance > psn_mask / 2; }

// What the two ends of a channel agreed.
struct Terms {
  Transport mode = Transport::rtp;
  Recovery recovery = Recovery::selective;
  bool fast_retransmit = true;
  std::uint32_t reorder_window = 0;
  std::uint32_t mtu = 0;
  std::uint32_t window = 0;
  std::uint32_t local_tpn = 0;
  std::uint32_t remote_tpn = 0;
  std::uint32_t send_psn = 0;
  std::uint32_t receive_psn = 0;
  Duration min_rto{};
  Congestion congestion = Congestion::none;
  double line_rate = 0;
  // Of the stamps that this end echoes, if it opened the channel, or else issues. 0 means none.
  Duration echoed_lifetime{};
  Duration issued_lifetime{};
  Instant opened;
  bool streams = false;
  std::uint32_t window_per_us = 0;

  // Only go-back-N with fast retransmission throws early packets away.
  bool keeps_early() const { return recovery == Recovery::selective || !fast_retransmit; }
};

struct Request;

// One segment of a request, or one response: a run of packets that share a TPMSN.
struct Operation {
  TransactionHeader header;
  std::uint32_t size = 0;
  std::uint32_t packets = 1;
  // Someone is waiting for the ack itself, so the peer should not delay it.
  bool urgent = false;
  // It changes something at the target, so it must not arrive late.
  bool fenced = false;
  // A request's payload is found at `offset` in its buffers. A response has no request.
  const Request* request = nullptr;
  std::uint64_t offset = 0;
  Bytes snapshot;
  // Where Staging has loaded the payload of a response.
  mutable std::uint64_t staged = 0;
};

// The transaction layer, as one channel sees it.
class ChannelUser {
 public:
  virtual ~ChannelUser() = default;

  // Called when the channel has room. `msn` is the TPMSN that the operation will have.
  virtual bool next_operation(std::uint32_t msn, Operation& operation) = 0;
  // Sets the transaction header and payload of a packet or a train, each time it is sent.
  virtual void fill(const Operation& operation, std::uint32_t index, Packet& packet) = 0;
  // The peer took the whole operation, or refused it in a transport response.
  virtual void delivered(const Operation& operation, Response response, Instant now) = 0;

  // Takes each packet once, in order. If `placed`, place_early() has dealt with its payload.
  // Anything but success refuses the operation, and is allowed only for its last packet.
  virtual Response accept(const Packet& packet, bool placed, Instant now) = 0;
  // Puts the payload of a packet that came early where it belongs, if order allows.
  virtual bool place_early(const Packet& packet) = 0;
};

}  // namespace softub
