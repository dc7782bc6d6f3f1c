// The unified address space.
#pragma once

#include <sys/types.h>

#include "driver.hpp"

inline constexpr std::size_t kPage = 4096;
inline constexpr int kGarbage = 0xa5;

// What another process needs to map a Block.
struct BlockName {
  pid_t pid;
  int fd, physical_gpu;
  off_t offset;
  std::size_t size;
  std::uint64_t nonce;
};

// Physical device memory: a part of this process's memfd, which is never used again. The page
// before it holds its name for as long as it is allocated.
struct Block {
  Block(Gpu& gpu, std::size_t size);
  Block(const Block&) = delete;
  ~Block();

  Gpu& gpu;
  BlockName name;
};

// A part of a Range that has memory behind it.
struct Mapping {
  Address base;
  std::size_t size;
  int ordinal;
  // Null for host memory, and for what another process exported.
  std::shared_ptr<Block> block{};
  bool readable = true, writable = true;
};

struct Range {
  enum Kind { allocated, reserved, imported, pinned, registered } kind;
  Address base;
  std::size_t size;
  // Where copies find its bytes. For device memory, `base` itself is mapped with no access.
  std::shared_ptr<std::byte> bytes;
  std::map<Address, Mapping> mappings{};
  // For imported memory: the exporter's nonce, and how many times it is open.
  std::uint64_t nonce = 0;
  int opened = 0;
};

inline auto& ranges = *new std::map<Address, Range>;

// Takes over the result of mmap.
std::shared_ptr<std::byte> own_pages(void* pages, std::size_t size);

// Adds a range that is mapped as a whole.
Range& add_range(Range::Kind kind, const Mapping& whole, std::shared_ptr<std::byte> bytes);
// Waits for all streams, as the real driver may, and then removes the range that starts at `base`.
Range remove_range(Range::Kind kind, Address base, Result unknown = INVALID_VALUE);

// The first of `parts`, which are Ranges or Mappings, that overlaps these bytes, or null.
template <class Part>
Part* overlapping(std::map<Address, Part>& parts, Address address, std::size_t size = 1) {
  auto next = parts.upper_bound(address);
  if (next != parts.begin()) {
    Part& before = std::prev(next)->second;
    if (address - before.base < before.size) return &before;
  }
  return next != parts.end() && next->first - address < size ? &next->second : nullptr;
}
