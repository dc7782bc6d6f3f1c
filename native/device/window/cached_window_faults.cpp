// How a cached window learns of loads and stores.
#include "device/window/cached_window.hpp"

namespace softub {

void CachedWindow::on_fault(const Pager::Fault& fault) {
  if (!locked([&] { take_fault(fault); })) {
    const std::lock_guard lock(mutex_);
    refuse(fault, failure_);
  }
  mutex_.let_others_in();
}

void CachedWindow::take_fault(const Pager::Fault& fault) {
  const auto [page, writing, thread] = fault;
  ++counters_.faults;
  const Range one{page, page + page_size};
  if (table_.is(page, {writing ? twinned : present})) {
    pager().wake(one);
    return;
  }
  if (!options_.paged) {
    const std::uint64_t offset = std::max(page, bytes().begin) - bytes().begin;
    pager().refuse(fault,
                   std::string(writing ? "a store to" : "a load from") + " the page at offset " +
                       std::to_string(offset) +
                       " of a window came before it was fetched, and a fault cannot fetch in "
                       "virtual time; call own() or prefetch() first");
    return;
  }
  const Range within = options_.strict ? allowed_around(page, writing) : bytes().outer();
  const Range pages = table_.is(page, {present})
                          ? look_ahead(page, {twinned}, {present, twinned}, within)
                          : look_ahead(page, {present}, {0, present}, within);
  load(pages, writing, pages);
  if (writing && pages.size() > page_size && may_be_stale(pages)) twinned_ahead_.set(pages, true);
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

bool CachedWindow::may_be_stale(Range pages) const {
  const auto covers = [&](const Right& right) {
    return right.writing && (right.range.outer() & pages).size() == pages.size();
  };
  return options_.paged && !options_.strict && std::ranges::none_of(rights_, covers);
}

}  // namespace softub
