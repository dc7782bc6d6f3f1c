// An address in an accelerator's memory has that accelerator's number in its top byte. So a
// buffer's kind is found once, and then follows it through every offset, table and ticket. No CPU
// can use such an address.
#pragma once

#include <cstddef>
#include <cstdint>

namespace softub {

inline constexpr std::uint32_t max_accelerators = 128;
inline constexpr int tag_shift = 56;

// 0 for host memory.
constexpr std::uint32_t tag_of(std::uint64_t address) {
  return address >> 63 != 0 ? address >> tag_shift : 0;
}
inline std::uint32_t tag_of(const void* address) {
  return tag_of(reinterpret_cast<std::uintptr_t>(address));
}

constexpr bool on_accelerator(std::uint64_t address) { return address >> 63 != 0; }
inline bool on_accelerator(const void* address) {
  return on_accelerator(reinterpret_cast<std::uintptr_t>(address));
}

inline std::uint32_t accelerator_number(const void* address) {
  return tag_of(address) - max_accelerators;
}

inline std::byte* tagged(std::uint32_t accelerator, std::uint64_t address) {
  return reinterpret_cast<std::byte*>(std::uint64_t{max_accelerators + accelerator} << tag_shift |
                                      address);
}

// The address as the accelerator's driver knows it.
constexpr std::uint64_t untagged(std::uint64_t address) {
  return address ^ std::uint64_t{tag_of(address)} << tag_shift;
}
inline std::uint64_t untagged(const void* address) {
  return untagged(reinterpret_cast<std::uintptr_t>(address));
}

}  // namespace softub
