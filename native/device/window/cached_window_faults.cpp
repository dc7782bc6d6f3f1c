// How a cached window learns of loads and stores.
#include "device/window/cached_window.hpp"

namespace softub {

void CachedWindow::on_fault(const Pager::Fault& fault) {
  if (!locked([&] { on_fault(fault.page, fault.writing); })) {
    const std::lock_guard lock(mutex_);
    refuse(fault, failure_);
  }
  mutex_.let_others_in();
}

void CachedWindow::on_fault(std::uint64_t page, bool writing) {
  ++counters_.faults;
  const Range one{page, page + page_size};
  if (table_.is(page, {writing ? twinned : present})) {
    faults_->wake(one);
    return;
  }
  const Range within = options_.strict ? allowed_around(page, writing) : bytes().outer();
  const Range pages = table_.is(page, {present})
                          ? look_ahead(page, {twinned}, {present, twinned}, within)
                          : look_ahead(page, {present}, {0, present}, within);
  load(pages, writing, pages);
}

// The pages next to a fault that are `done` show how far its thread has come, and which way. So any
// number of scans each get a reach that grows, and a stray access gets one page.
Range CachedWindow::look_ahead(std::uint64_t page, Kind done, Kind wanted, Range within) const {
  const std::uint64_t most =
      std::max(page_size, page_floor(std::min(step_size, options_.max_resident / 16)));
  const std::uint64_t next = page + page_size;
  const std::uint64_t before = table_.adjoining(page, false, done, most);
  const std::uint64_t after = table_.adjoining(next, true, done, most);
  const std::uint64_t reach = std::clamp(2 * std::max(before, after), page_size, most);
  if (before >= after) {
    return Range{page, page + table_.adjoining(page, true, wanted, reach)} & within;
  }
  return Range{next - table_.adjoining(next, false, wanted, reach), next} & within;
}

Range CachedWindow::allowed_around(std::uint64_t page, bool writing) {
  const Range one{page, page + page_size};
  for (const Right& right : rights_) {
    if ((right.writing || !writing) && !(right.range & one).empty()) return right.range.outer();
  }
  if (!trespass_) trespass_ = {std::max(page, bytes().begin), writing};
  return one;
}

// Without faults, what shows an access to a page that was never fetched is that the kernel has put
// one there. Which of its bytes were stored to cannot be known, so it must not be written back.
void CachedWindow::find_strays(Range pages) {
  if (options_.paged) return;
  const std::vector<bool> backed = area().backed(pages);
  std::vector<bool> stored_to;
  for (const Range run : table_.runs(pages, {0, present})) {
    for (std::uint64_t page = run.begin; page < run.end; page += page_size) {
      const std::size_t index = (page - pages.begin) / page_size;
      if (!backed[index]) continue;
      if (stored_to.empty()) stored_to = area().stored_to(pages);
      const ByteSpan held = area()[{page, page + page_size}];
      const auto stored = std::ranges::find_if(held, [](std::byte b) { return b != std::byte{}; });
      if (!trespass_ && stored != held.end()) trespass_ = {page + (stored - held.begin()), true};
      if (!trespass_ && (stored_to[index] || options_.strict)) {
        trespass_ = {std::max(page, bytes().begin), stored_to[index]};
      }
      area().drop({page, page + page_size});
    }
  }
}

}  // namespace softub
