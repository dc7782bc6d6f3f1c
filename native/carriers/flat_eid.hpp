// On the flat fabric, an EID ends in its device's Address: 48 bits for IPv4, and 64 for IPv6.
#pragma once

#include "protocol/packet/packet.hpp"

namespace softub {

inline constexpr std::uint64_t flat_prefix = 0x5542;  // "UB", in the top 16 bits
constexpr bool is_flat(Eid eid) { return eid.high >> 48 == flat_prefix; }
constexpr Address flat_address(Eid eid) { return is_ipv6(eid.low) ? eid.low : as_ipv4(eid.low); }

}  // namespace softub
