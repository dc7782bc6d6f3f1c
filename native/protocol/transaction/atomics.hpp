#pragma once

#include <bit>
#include <cstdint>

#include "protocol/packet/packet.hpp"

namespace softub {

inline constexpr std::uint32_t max_atomic_width = 64;

// What Atomic_load and Atomic_store do, as UDETAH numbers it.
enum class AtomicFunction : std::uint8_t {
  add,
  clear,
  exclusive_or,
  set,
  signed_max,
  signed_min,
  unsigned_max,
  unsigned_min,
};

constexpr bool is_valid_atomic(std::uint64_t address, std::uint64_t width) {
  return std::has_single_bit(width) && width <= max_atomic_width && address % width == 0;
}

// Applies an atomic to `memory` and copies the old value to `old`. `operands` holds two values of
// the same width, low byte first: the new value, then what compare_swap expects. Up to 8 bytes
// this is a CPU atomic; wider ones are atomic only among calls that the caller serialises.
void execute_atomic(Opcode opcode, AtomicFunction function, ByteSpan memory,
                    const std::byte* operands, std::byte* old);

}  // namespace softub
