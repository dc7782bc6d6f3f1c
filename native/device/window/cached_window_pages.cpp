// How a cached window moves pages in and out.
#include <numeric>

#include "device/window/cached_window.hpp"

namespace softub {
namespace {

static_assert(PageTable::block_size == Transfers::piece_size);

// A scan is faster than the network, and would otherwise go back to sleep after every piece.
constexpr std::size_t pieces_per_wake = 4;

std::uint64_t total(std::span<const Range> ranges) {
  return std::transform_reduce(ranges.begin(), ranges.end(), std::uint64_t{0}, std::plus(),
                               std::mem_fn(&Range::size));
}

// Changing pages interrupts every core that runs the process, so it is done for many at once.
std::vector<Range> joined(std::span<const Range> ranges) {
  std::vector<Range> result;
  for (const Range range : ranges) {
    if (!result.empty() && result.back().end == range.begin) {
      result.back().end = range.end;
    } else {
      result.push_back(range);
    }
  }
  return result;
}

}  // namespace

void CachedWindow::load(Range pages, bool writing, Range keep) {
  writing = writing || !options_.paged;
  if (writing) drop_stale(pages);
  const std::vector<Range> missing = table_.runs(pages, {0, present});
  const std::vector<Range> without_twins =
      writing ? table_.runs(pages, {present, twinned}) : std::vector<Range>();
  make_room(total(missing) * (writing ? 2 : 1) + total(without_twins), keep);
  for (const Range run : joined(without_twins)) make_twins(run);
  std::size_t arrived = 0;
  transfers_.read(missing, [&](Range run, const std::byte* data) {
    install(run, data, writing);
    ++arrived;
    const bool due = arrived % pieces_per_wake == 0 || arrived == missing.size();
    if (due) pager().wake(pages);
  });
  counters_.peak_resident = std::max(counters_.peak_resident, table_.resident());
}

void CachedWindow::install(Range pages, const std::byte* data, bool writing) {
  if (writing) {
    twins_.populate(pages, true);
    std::memcpy(twins_.data() + pages.begin, data, pages.size());
    table_.set(pages, twinned, true);
  }
  pager().fill(pages, data, writing);
  table_.set(pages, present, true);
  counters_.bytes_fetched += (pages & bytes()).size();
  touch(pages);
}

void CachedWindow::make_twins(Range pages) {
  twins_.populate(pages, true);
  std::memcpy(twins_.data() + pages.begin, pager().contents() + pages.begin, pages.size());
  table_.set(pages, twinned, true);
  pager().protect(pages, false);
}

// Only the bytes that differ from the twin are written back. Were the twin older than another
// node's store, a number would end up with bytes of both. So a page is fetched again for its first
// store.
void CachedWindow::drop_stale(Range pages) {
  for (const Range run : joined(table_.runs(pages, {present, twinned | pinned}))) {
    if (may_be_stale(run)) drop(run);
  }
}

// After a flush it may be another node's turn, which would leave these twins stale.
void CachedWindow::drop_unused_twins() {
  for (const auto& [pages, is_ahead] : twinned_ahead_.in(area().all())) {
    if (!is_ahead) continue;
    for (const Range run : joined(table_.runs(pages, {twinned, pinned}))) {
      pager().protect(run, true);
      for (Range page{run.begin, 0}; page.begin < run.end; page.begin = page.end) {
        page.end = page.begin + page_size;
        if (is_unchanged(page)) table_.set(page, twinned, false);
      }
      for (const Range used : joined(table_.runs(run, {twinned}))) pager().protect(used, false);
      for (const Range unused : joined(table_.runs(run, {present, twinned}))) twins_.drop(unused);
    }
  }
  twinned_ahead_.set(area().all(), false);
}

bool CachedWindow::is_unchanged(Range range) const {
  return std::memcmp(pager().contents() + range.begin, twins_[range].data(), range.size()) == 0;
}

void CachedWindow::write_back(std::span<const Range> ranges) {
  std::vector<Range> stored_to;
  std::vector<Range> sealed;
  for (const Range range : ranges) {
    for (const Range run : table_.runs(range.outer(), {twinned})) {
      if (is_moving(run.begin)) continue;
      stored_to.push_back(run & range & bytes());
      if (!options_.paged) continue;
      for (const Range free : table_.runs(run, {twinned, pinned})) sealed.push_back(free);
    }
  }
  // From here on a store to one of these waits for the lock, and then gets a new twin.
  sealed = joined(sealed);
  for (const Range run : sealed) pager().protect(run, true);

  std::vector<Change> changes;
  for (const Range range : stored_to)
    collect_changes(pager().contents(), twins_.data(), range, changes);
  transfers_.write(changes, twins_.data());
  std::uint64_t counted = UINT64_MAX;
  for (const Change& change : changes) {
    counters_.bytes_written += change.masked() ? change.scattered : change.range.size();
    Range pages = change.range.outer();
    if (pages.begin == counted) pages.begin += page_size;
    if (!pages.empty()) touch(pages);
    counted = pages.end - page_size;
  }

  // A page at either end may hold stores outside the range, and then keeps its twin.
  const auto keeps_twin = [&](std::uint64_t page) {
    const Range part = Range{page, page + page_size} & bytes();
    if (is_unchanged(part)) return false;
    pager().protect(part.outer(), false);
    return true;
  };
  for (Range run : sealed) {
    if (keeps_twin(run.begin)) run.begin += page_size;
    if (!run.empty() && keeps_twin(run.end - page_size)) run.end -= page_size;
    if (run.empty()) continue;
    twins_.drop(run);
    table_.set(run, twinned, false);
  }
}

void CachedWindow::refresh(Range pages) {
  if (options_.paged) {
    for (const Range run : joined(table_.runs(pages, {present, twinned | pinned}))) drop(run);
    // Those that are left are changed where they are, which protection would not allow.
    for (const Range run : table_.runs(pages, {present, twinned})) make_twins(run);
  }
  transfers_.read(table_.runs(pages, {present}), [&](Range run, const std::byte* fresh) {
    merge_fresh(area()[run], twins_.data() + run.begin, fresh);
    counters_.bytes_fetched += (run & bytes()).size();
    touch(run);
  });
}

void CachedWindow::drop(Range pages) {
  pager().drop(pages);
  table_.set(pages, present, false);
  if (options_.paged) return;
  twins_.drop(pages);
  table_.set(pages, twinned, false);
}

// What is pinned, or holds stores for an extent that is moving, stays even if that passes the cap:
// the thread that would wait for room may be the one that has to make it.
void CachedWindow::make_room(std::uint64_t needed, Range keep) {
  if (table_.resident() + needed <= options_.max_resident) return;
  // A little more than is needed, so that single faults do not each wait for a write-back.
  const std::uint64_t excess = table_.resident() + needed - options_.max_resident +
                               std::min(options_.max_resident / 32, step_size / 8);
  std::vector<Range> victims;
  std::uint64_t freed = 0;
  for (auto next = table_.by_age().begin(); next != table_.by_age().end() && freed < excess;) {
    const Range block{*next, *next + PageTable::block_size};
    ++next;
    const Kind evictable{present, is_moving(block.begin) ? pinned | twinned : pinned};
    for (const Range side : {Range{0, keep.begin}, Range{keep.end, UINT64_MAX}}) {
      for (const Range run : table_.runs(block & side, evictable)) {
        victims.push_back(run);
        freed += run.size() + total(table_.runs(run, {twinned}));
      }
    }
  }
  write_back(victims);
  for (const Range run : joined(victims)) drop(run);
  counters_.bytes_evicted += total(victims);
}

void CachedWindow::touch(Range range) {
  touches_[range.begin / Decoder::granule] += range.size() / page_size;
}

}  // namespace softub
