// The network header's congestion field.
#pragma once

#include <cstdint>

namespace softub {

enum class Congestion : std::uint8_t { none, dcqcn, caqm, ldcp };

namespace cci {

inline constexpr std::uint16_t mode_mask = 0xE000;
// The congestion is at the switch next to the receiver.
inline constexpr std::uint16_t last_hop = 0x1000;

inline constexpr std::uint16_t fecn_mode = 0x8000;
inline constexpr std::uint16_t fecn_mask = 3;
inline constexpr std::uint16_t fecn_clear = 2;
inline constexpr std::uint16_t fecn_light = 1;
inline constexpr std::uint16_t fecn_severe = 3;

// CAQM is mode 0.
inline constexpr std::uint16_t caqm_enable = 0x400;
inline constexpr std::uint16_t caqm_congested = 0x200;
inline constexpr std::uint16_t caqm_increase = 0x100;
inline constexpr std::uint16_t caqm_hint_mask = 0xFF;
// The bytes of window that one count of a Hint stands for.
inline constexpr std::uint32_t caqm_hint_unit = 32;
// The part of an MTU by which a mark shrinks the window.
inline constexpr double caqm_decrease = 0.5;

constexpr bool takes_fecn(std::uint16_t field) {
  return (field & mode_mask) == fecn_mode && (field & fecn_mask) != 0;
}
constexpr bool has_fecn_mark(std::uint16_t field) { return takes_fecn(field) && (field & 1) != 0; }
constexpr bool takes_caqm(std::uint16_t field) {
  return (field & mode_mask) == 0 && (field & caqm_enable) != 0;
}

}  // namespace cci
}  // namespace softub
