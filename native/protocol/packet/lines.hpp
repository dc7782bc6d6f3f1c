// A compact MAETAH names whole cache lines, a power of two of them. These fit other accesses to it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace softub {

inline constexpr std::uint32_t line_size = 64;

// The next piece of an access that has `left` bytes from `address`: whole lines, or a part of one.
constexpr std::uint32_t compact_piece(std::uint64_t address, std::uint64_t left,
                                      std::uint32_t mtu) {
  const std::uint32_t first = address % line_size;
  if (first != 0 || left < line_size) return std::min<std::uint64_t>(left, line_size - first);
  return std::bit_floor(std::min<std::uint64_t>(left, mtu));
}

}  // namespace softub
