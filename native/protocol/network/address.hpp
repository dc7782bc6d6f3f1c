// A node owns a block of CNAs: the first is its own, and Entity n has the nth after it.
#pragma once

#include <cstdint>

#include "protocol/packet/packet.hpp"

namespace softub {

inline constexpr std::uint32_t cna_bits = 24;
inline constexpr std::uint32_t entity_bits = 6;
inline constexpr std::uint32_t max_entities = 1U << entity_bits;
// The largest that CFG 6 and CFG 9 can carry.
inline constexpr Address max_short_cna = 0xFFFF;

constexpr Address node_cna(Address cna) { return cna >> entity_bits << entity_bits; }
constexpr std::uint8_t entity_of(Address cna) { return cna % max_entities; }

}  // namespace softub
