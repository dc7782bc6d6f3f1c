#pragma once

#include <list>
#include <map>
#include <vector>

#include "device/window/pages.hpp"

namespace softub {

// What a cache knows of its pages. It takes memory only for the blocks that have some. Ranges are
// whole pages.
class PageTable {
 public:
  static constexpr std::uint64_t block_size = 256 << 10;

  enum State : std::uint8_t {
    present = 1,
    // It has a twin, and so may be stored to.
    twinned = 2,
    // The device or the program relies on it, so it stays present, and twinned if it is.
    pinned = 4,
  };
  // The pages that are in all the states of `with`, and in none of `without`.
  struct Kind {
    int with = 0;
    int without = 0;
  };

  // In order, and cut at the ends of blocks.
  std::vector<Range> runs(Range range, Kind kind) const;
  // How many bytes of that kind adjoin `at`, after it or before, up to `limit`.
  std::uint64_t adjoining(std::uint64_t at, bool after, Kind kind, std::uint64_t limit) const;
  bool is(std::uint64_t at, Kind kind) const;
  // The first address from `at` on that is in a block with pages, or the highest of all.
  std::uint64_t skip_empty(std::uint64_t at) const;

  // For `present` and `twinned`. Setting one makes its block the youngest.
  void set(Range range, State state, bool on);
  // Pins nest.
  void pin(Range range, bool on);
  void clear();

  // The starts of the blocks, oldest first.
  const std::list<std::uint64_t>& by_age() const { return by_age_; }
  // The bytes of pages and of twins.
  std::uint64_t resident() const { return resident_; }

 private:
  struct Block {
    std::uint64_t select(Kind kind) const;

    // A bit for each page.
    std::uint64_t present = 0;
    std::uint64_t twinned = 0;
    std::uint64_t pinned = 0;
    std::array<std::uint32_t, 64> pins{};
    std::list<std::uint64_t>::iterator age;
  };

  std::uint64_t select(std::uint64_t start, Kind kind) const;
  template <typename Edit>
  void edit(Range range, Edit change);

  std::map<std::uint64_t, Block> blocks_;
  std::list<std::uint64_t> by_age_;
  std::uint64_t resident_ = 0;
};

}  // namespace softub
