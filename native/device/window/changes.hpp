// Telling a page's stores from its twin, the copy of what it held when it was last in step with the
// Home. Other threads may be storing to the page meanwhile, and none of that is lost.
#pragma once

#include <vector>

#include "device/window/pages.hpp"

namespace softub {

// Bytes to write back. Scattered ones go a line at a time, with a bit in the mask for each.
struct Change {
  static constexpr std::uint64_t line = 1024;

  bool masked() const { return scattered != 0; }

  Range range;
  // The bits that are set in the mask.
  std::uint64_t scattered = 0;
  std::array<std::uint8_t, line / 8> mask;
};

// Copies the bytes of `range` that differ into the twin, from where they can be sent at leisure,
// and lists them. No change crosses a granule or reaches outside the range.
void collect_changes(const std::byte* memory, std::byte* twin, Range range,
                     std::vector<Change>& changes);

// Brings the bytes that have not been stored to up to date, and the whole twin. All three are
// aligned to words.
void merge_fresh(ByteSpan memory, std::byte* twin, const std::byte* fresh);

}  // namespace softub
