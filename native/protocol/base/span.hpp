#pragma once

#include <algorithm>
#include <cstdint>

namespace softub {

// A range of a Home's addresses.
struct Span {
  static Span between(std::uint64_t begin, std::uint64_t end) {
    return {begin, end > begin ? end - begin : 0};
  }

  std::uint64_t end() const { return address + size; }
  bool empty() const { return size == 0; }
  bool overlaps(Span other) const {
    return other.address - address < size || address - other.address < other.size;
  }
  bool contains(Span other) const {
    return other.address - address <= size && other.size <= size - (other.address - address);
  }
  Span operator&(Span other) const {
    return between(std::max(address, other.address), std::min(end(), other.end()));
  }
  friend bool operator==(Span, Span) = default;

  std::uint64_t address = 0;
  std::uint64_t size = 0;
};

}  // namespace softub
