#include "device/window/page_table.hpp"

#include <bit>

namespace softub {
namespace {

constexpr std::uint64_t block_size = PageTable::block_size;

std::uint64_t block_of(std::uint64_t at) { return at - at % block_size; }

// The bits of the block at `start` that lie in `range`, which must reach into it.
std::uint64_t bits_in(std::uint64_t start, Range range) {
  const Range part = range & Range{start, start + block_size};
  return ~0ULL >> (64 - part.size() / page_size) << ((part.begin - start) / page_size);
}

}  // namespace

std::uint64_t PageTable::Block::select(Kind kind) const {
  const auto test = [&](State state, std::uint64_t bits) {
    return (kind.with & state) != 0 ? bits : (kind.without & state) != 0 ? ~bits : ~0ULL;
  };
  return test(State::present, present) & test(State::twinned, twinned) &
         test(State::pinned, pinned);
}

std::uint64_t PageTable::select(std::uint64_t start, Kind kind) const {
  const auto found = blocks_.find(start);
  return found != blocks_.end() ? found->second.select(kind) : kind.with == 0 ? ~0ULL : 0;
}

std::vector<Range> PageTable::runs(Range range, Kind kind) const {
  std::vector<Range> found;
  if (range.empty()) return found;
  for (std::uint64_t start = block_of(range.begin);; start += block_size) {
    if (kind.with != 0) start = skip_empty(start);
    if (start >= range.end) return found;
    for (std::uint64_t bits = select(start, kind) & bits_in(start, range); bits != 0;) {
      const int first = std::countr_zero(bits);
      const int count = std::countr_one(bits >> first);
      found.push_back({start + first * page_size, start + (first + count) * page_size});
      bits &= ~bits_in(start, found.back());
    }
  }
}

bool PageTable::is(std::uint64_t at, Kind kind) const {
  return (select(block_of(at), kind) >> (at % block_size / page_size) & 1) != 0;
}

std::uint64_t PageTable::adjoining(std::uint64_t at, bool after, Kind kind,
                                   std::uint64_t limit) const {
  if (!after) limit = std::min(limit, at);
  std::uint64_t length = 0;
  while (length < limit) {
    const std::uint64_t page = after ? at + length : at - length - page_size;
    const std::uint64_t index = page % block_size / page_size;
    const std::uint64_t start = block_of(page);
    const std::uint64_t bits = select(start, kind) & bits_in(start, {start, start + block_size});
    const int count =
        after ? std::countr_one(bits >> index) : std::countl_one(bits << (63 - index));
    if (count == 0) break;
    length += count * page_size;
  }
  return std::min(length, limit);
}

std::uint64_t PageTable::skip_empty(std::uint64_t at) const {
  const auto next = blocks_.lower_bound(block_of(at));
  return next != blocks_.end() ? std::max(at, next->first) : UINT64_MAX;
}

template <typename Edit>
void PageTable::edit(Range range, Edit change) {
  if (range.empty()) return;
  for (std::uint64_t start = block_of(range.begin); start < range.end; start += block_size) {
    const auto [place, is_new] = blocks_.try_emplace(start);
    Block& block = place->second;
    if (is_new) block.age = by_age_.insert(by_age_.end(), start);
    const auto held = [&] {
      return (std::popcount(block.present) + std::popcount(block.twinned)) * page_size;
    };
    resident_ -= held();
    change(block, bits_in(start, range));
    resident_ += held();
    if ((block.present | block.twinned | block.pinned) == 0) {
      by_age_.erase(block.age);
      blocks_.erase(place);
    }
  }
}

void PageTable::set(Range range, State state, bool on) {
  edit(range, [&](Block& block, std::uint64_t bits) {
    std::uint64_t& field = state == present ? block.present : block.twinned;
    field = on ? field | bits : field & ~bits;
    if (on) by_age_.splice(by_age_.end(), by_age_, block.age);
  });
}

void PageTable::pin(Range range, bool on) {
  edit(range, [&](Block& block, std::uint64_t bits) {
    for (; bits != 0; bits &= bits - 1) {
      const int page = std::countr_zero(bits);
      block.pins[page] += on ? 1 : -1;
      block.pinned = (block.pinned & ~(1ULL << page)) | std::uint64_t{block.pins[page] != 0}
                                                            << page;
    }
  });
}

void PageTable::clear() {
  blocks_.clear();
  by_age_.clear();
  resident_ = 0;
}

}  // namespace softub
