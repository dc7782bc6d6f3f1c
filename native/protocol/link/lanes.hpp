#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace softub {

inline constexpr std::uint32_t virtual_lanes = 16;

// A bit for each virtual lane.
using LaneSet = std::uint16_t;
inline constexpr LaneSet all_lanes = 0xFFFF;

constexpr LaneSet lane_bit(std::uint32_t vl) { return 1U << vl; }
// The first of `lanes` after `vl`, going round.
constexpr std::uint8_t next_lane(LaneSet lanes, std::uint32_t vl) {
  return (vl + 1 + std::countr_zero(std::rotr(lanes, static_cast<int>(vl + 1)))) % virtual_lanes;
}

// Each class of service has `layers` lanes in a row, for routes to step up through. A service
// level starts on its class's first, and the highest levels share the last class.
constexpr std::uint8_t lane_of(std::uint32_t service_level, std::uint32_t layers) {
  return std::min(service_level, virtual_lanes / layers - 1) * layers;
}

}  // namespace softub
