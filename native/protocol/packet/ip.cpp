#include "protocol/packet/ip.hpp"

namespace softub {

std::uint64_t IpPacket::number(std::size_t at, std::size_t size) const {
  std::uint64_t value = 0;
  for (const std::byte each : bytes_.subspan(at, size)) {
    value = value << 8 | std::to_integer<std::uint64_t>(each);
  }
  return value;
}

IpAddress IpPacket::address(std::size_t at) const {
  if (is_v4()) return {0, std::uint64_t{0xFFFF} << 32 | number(at, 4)};
  return {number(at, 8), number(at + 8, 8)};
}

bool IpPacket::valid() const {
  if (bytes_.size() < 20 || header_size() < 20 || bytes_.size() < header_size()) return false;
  if (is_v4()) return number(2, 2) == bytes_.size();
  // A mapped address would be routed as the IPv4 address that it holds.
  return number(0, 1) >> 4 == 6 && header_size() + number(4, 2) == bytes_.size() &&
         !source().is_v4() && !destination().is_v4();
}

std::uint8_t IpPacket::entropy() const {
  constexpr std::uint64_t tcp = 6;
  constexpr std::uint64_t udp = 17;
  const std::uint64_t protocol = number(is_v4() ? 9 : 6, 1);
  // Only the first fragment has ports, and all must take one path.
  const bool fragment = is_v4() && (number(6, 2) & 0x3FFF) != 0;
  if ((protocol != tcp && protocol != udp) || fragment || bytes_.size() < header_size() + 4) {
    return 0;
  }
  return number(header_size(), 4) * 0x9E3779B97F4A7C15 >> 56;
}

void IpPacket::mark_congested(ByteSpan bytes) {
  const IpPacket packet(bytes);
  if (!packet.is_v4()) {
    bytes[1] |= std::byte{congested << 4};
    return;
  }
  std::uint32_t sum = (~packet.number(10, 2) & 0xFFFF) + congested - packet.ecn();
  sum = ~(sum + (sum >> 16));
  bytes[1] |= std::byte{congested};
  bytes[10] = static_cast<std::byte>(sum >> 8);
  bytes[11] = static_cast<std::byte>(sum);
}

}  // namespace softub
