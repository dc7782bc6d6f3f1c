#pragma once

#include <bit>
#include <cstdint>

#include "protocol/packet/packet.hpp"

namespace softub {

inline constexpr std::uint32_t max_atomic_width = 64;
// The widest that is one instruction on x86-64 and aarch64.
inline constexpr std::uint32_t max_cpu_atomic = 16;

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

// Whether it compares the whole of the old value to decide what to store.
constexpr bool compares(Opcode opcode, AtomicFunction function) {
  const bool has_function = opcode == Opcode::atomic_load || opcode == Opcode::atomic_store;
  return opcode == Opcode::compare_swap || (has_function && function >= AtomicFunction::signed_max);
}

// Applies an atomic to `memory` and copies the old value to `old`. `operands` holds two values of
// the same width, low byte first: the new value, then what compare_swap expects.
//
// Above max_cpu_atomic, the caller must keep new atomics on those bytes from starting. CPU atomics
// that have already started may still land: any number of them, or one if this atomic compares().
void execute_atomic(Opcode opcode, AtomicFunction function, ByteSpan memory,
                    const std::byte* operands, std::byte* old);

}  // namespace softub
