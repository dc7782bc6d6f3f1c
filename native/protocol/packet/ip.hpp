// Ordinary IP traffic under CFG 3 and 4: an LPH, an IP-NTH and the IP packet, with no ICRC.
#pragma once

#include "protocol/packet/packet.hpp"

namespace softub {

// The LPH and the IP-NTH.
inline constexpr std::uint32_t ip_head_size = 10;

// An IPv6 address, or an IPv4 address in ::ffff:0:0/96.
struct IpAddress {
  std::uint64_t high = 0;
  std::uint64_t low = 0;
  friend bool operator==(IpAddress, IpAddress) = default;

  bool is_v4() const { return high == 0 && low >> 32 == 0xFFFF; }
};

// The top bit of the 25 says that its holder has low privilege.
namespace npi {
inline constexpr std::uint32_t low_privilege = 1U << 24;

constexpr bool admits(std::uint32_t sender, std::uint32_t receiver) {
  const std::uint32_t id = receiver % low_privilege;
  return id != 0 && sender % low_privilege == id && (sender & receiver & low_privilege) == 0;
}
}  // namespace npi

// A view of an IPv4 or IPv6 packet. Nothing else may be asked of one that is not valid().
class IpPacket {
 public:
  enum Ecn : std::uint8_t { not_capable = 0, congested = 3 };

  explicit IpPacket(ByteView bytes) : bytes_(bytes) {}

  // Whether it has a whole header, and the length that the header gives.
  bool valid() const;
  Cfg cfg() const { return is_v4() ? Cfg::ipv4 : Cfg::ipv6; }
  IpAddress source() const { return address(is_v4() ? 12 : 8); }
  IpAddress destination() const { return address(is_v4() ? 16 : 24); }
  // Multicast, or IPv4's limited broadcast.
  bool is_for_many() const { return is_v4() ? number(16, 1) >= 224 : number(24, 1) == 0xFF; }
  std::uint8_t ecn() const { return number(1, 1) >> (is_v4() ? 0 : 4) & 3; }
  // Stands in for the LBF, which an IP-NTH lacks: a hash of the TCP or UDP ports.
  std::uint8_t entropy() const;

  // Sets ECN to "congestion experienced", and mends the header's checksum.
  static void mark_congested(ByteSpan bytes);

 private:
  bool is_v4() const { return number(0, 1) >> 4 == 4; }
  std::size_t header_size() const { return is_v4() ? 4 * (number(0, 1) & 15) : 40; }
  std::uint64_t number(std::size_t at, std::size_t size) const;
  IpAddress address(std::size_t at) const;

  ByteView bytes_;
};

}  // namespace softub
