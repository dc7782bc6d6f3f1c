#pragma once

#include <cstdint>

#include "protocol/packet/packet.hpp"

namespace softub {

inline constexpr std::uint32_t max_mtu = 8192;
// The most that RTPH to ICRC adds to a payload: RTPH, UPIH and EIDH, a Write_with_notify, ICRC.
inline constexpr std::uint32_t max_upper_overhead = 16 + 36 + 56 + 4;
inline constexpr std::uint32_t ip_udp_size = 28;
inline constexpr std::uint32_t max_frame_size = 4 + 6 + ip_udp_size + max_upper_overhead + max_mtu;

// A train is consecutive packets of one operation, joined under the first one's headers.
inline constexpr std::uint32_t max_train_size = 64 << 10;

// Of a management packet, whose Scan Header may hold two paths of 255 ports beside its PDU.
inline constexpr std::uint32_t max_management_size = 2112;

enum class Framing : std::uint8_t {
  // LPH to ICRC.
  native,
  // UB over Ethernet: a UDP payload, RTPH or UTPH to ICRC. The ICRC also covers the IP and UDP
  // headers, which are taken from the packet's addresses with an IPv4 identification of 0.
  udp,
  // As `native`, but decoded as a switch does: the ICRC is left for the receiver to check, and
  // CFG 3 and 4 are ordinary IP traffic.
  relayed,
  // As `udp` with no ICRC, for memory that two processes share.
  bare,
  // As `bare`, and the payload may be that of a train.
  stream,
};

enum class DecodeResult : std::uint8_t { ok, malformed, bad_icrc };

std::uint32_t encoded_size(const Packet& packet, Framing framing);

// Writes encoded_size() bytes. A payload without data is sent as zeros.
std::uint32_t encode(const Packet& packet, Framing framing, std::byte* out);

// Writes only what precedes the payload under Framing::bare, and returns its size.
std::uint32_t encode_head(const Packet& packet, std::span<std::byte, max_upper_overhead> out);
// What follows a head and a payload of that size together.
inline ByteView padding_for(std::size_t size) {
  static constexpr std::array<std::byte, 3> zeros{};
  return {zeros.data(), -size % 4};
}

// The bytes that precede the payload under Framing::native.
std::uint32_t headers_size(const Packet& packet);

// The IPv4 and UDP headers that the ICRC takes a datagram of `size` bytes to have.
void encode_ip_udp(const NetworkHeader& ends, std::uint32_t size,
                   std::span<std::byte, ip_udp_size> out);

// `packet` must be fresh, but for its network addresses under Framing::udp. Its payload then
// refers to `bytes`.
DecodeResult decode(ByteView bytes, Framing framing, Packet& packet);

// Writes an LPH, an IP-NTH and the payload, which is an IP packet. Returns their size.
std::uint32_t encode_ip(const Packet& packet, std::byte* out);

// Reads what a switch needs of a management packet: its LPH and its two CNAs.
bool decode_management(ByteView bytes, Packet& packet);

// Writes what a link or a switch may have changed into an encoded packet: its LPH, and with
// `marks` its congestion field.
void restamp(const Packet& packet, ByteSpan bytes, bool marks);

}  // namespace softub
