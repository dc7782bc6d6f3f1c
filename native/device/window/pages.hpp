// What windows need of the kernel's virtual memory.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "os/system.hpp"

namespace softub {

extern const std::uint64_t page_size;
inline std::uint64_t page_floor(std::uint64_t at) { return at & ~(page_size - 1); }
inline std::uint64_t page_ceil(std::uint64_t at) { return page_floor(at + page_size - 1); }

// Bytes of an Area, counted from its start.
struct Range {
  std::uint64_t size() const { return empty() ? 0 : end - begin; }
  bool empty() const { return begin >= end; }
  Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // The pages that it touches, and those that it covers.
  Range outer() const { return empty() ? Range{} : Range{page_floor(begin), page_ceil(end)}; }
  Range inner() const { return {page_ceil(begin), page_floor(end)}; }

  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

// Addresses that start as zeroed private memory, and take none until they are touched. A forked
// child does not get them.
class Area {
 public:
  // With `address`, it takes over addresses that the caller has mapped, and is to unmap after it.
  // In a forked child, no window has such borrowed addresses.
  explicit Area(std::uint64_t size, std::byte* address = nullptr);
  Area(const Area&) = delete;
  Area& operator=(const Area&) = delete;
  ~Area();

  std::byte* data() const { return bytes_.data(); }
  bool is_borrowed() const { return is_borrowed_; }
  Range all() const { return {0, bytes_.size()}; }
  ByteSpan operator[](Range range) const { return bytes_.subspan(range.begin, range.size()); }

  // The rest take whole pages. Other threads see the old ones or the new, and never a hole.
  // Gives the memory back. Private pages are then missing, and shared ones only unmapped.
  void drop(Range pages) const;
  // Saves a fault for each page. If it fails, they fault as usual.
  void populate(Range pages, bool writing) const;
  // Puts zeroed private memory in place of whatever was there. False if the kernel refuses.
  bool blank(Range pages) const noexcept;
  // The same, but any access gets SIGSEGV.
  bool forbid(Range pages) const noexcept;
  // The same, but any access gets SIGBUS.
  bool poison(Range pages) const noexcept;
  // Takes PROT_ flags. False if the kernel refuses.
  bool allow(Range pages, int protection) const noexcept;
  // In a forked child, where the area is a hole: the same as forbid(), for all of it.
  void reserve_again() const noexcept;
  // Maps a file that is as large as the area, shared.
  void map(const Fd& file, int protection) const;
  // Maps here what is mapped, shared, at `source`.
  void alias(Range pages, std::byte* source, bool writable) const;
  // Moves all of `source` here, which leaves that empty.
  void adopt(std::uint64_t at, Area& source) const;

 private:
  ByteSpan bytes_;
  const bool is_borrowed_;
};

}  // namespace softub
