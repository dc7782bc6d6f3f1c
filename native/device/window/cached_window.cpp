#include "device/window/cached_window.hpp"

#include "device/window/directory.hpp"

namespace softub {

std::shared_ptr<CachedWindow> CachedWindow::open(std::shared_ptr<Device> device,
                                                 std::vector<Extent> extents,
                                                 const Options& options) {
  auto window = make_fork_safe<CachedWindow>(std::move(device), std::move(extents), options);
  list_window(window->area()[window->area().all()], window);
  return window;
}

CachedWindow::CachedWindow(std::shared_ptr<Device> device, std::vector<Extent> extents,
                           const Options& options)
    : Window(std::move(device), std::move(extents)),
      options_(options),
      twins_(bytes().end),
      transfers_(*device_, layout_) {
  pager().arm();
}

CachedWindow::~CachedWindow() {
  stop_serving();
  close([] {});
}

void CachedWindow::close(const Pause& /*pause*/) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(closed_, true)) return;
  transfers_.close();
  twins_.blank(twins_.all());
  table_.clear();
  pager().drop(area().all());
}

bool CachedWindow::locked(const std::function<void()>& action) {
  const std::lock_guard lock(mutex_);
  std::vector<Range> unpinned;
  {
    const std::lock_guard list_lock(unpinned_mutex_);
    unpinned.swap(unpinned_);
  }
  if (closed_ || failure_) return false;
  try {
    for (const Range pages : unpinned) {
      table_.pin(pages, false);
      pager().hold(pages, false);
    }
    action();
  } catch (const WindowFailure& failure) {
    fail(failure);
  } catch (const std::runtime_error& error) {
    fail(WindowFailure(error.what()));
  } catch (...) {
    fail(WindowFailure("a call on it was cut short"));
    throw;
  }
  return !failure_;
}

// What is here stays, so that the program can still save its stores.
void CachedWindow::fail(const WindowFailure& failure) {
  failure_ = failure;
  has_lost_stores_ = failure.writing || !table_.runs(bytes().outer(), {twinned}).empty();
  transfers_.close();
  twins_.blank(twins_.all());
  table_.clear();
}

void CachedWindow::in_steps(Range range, bool only_resident, const Pause& pause,
                            const std::function<void(Range)>& action) {
  const auto step = [&] {
    if (only_resident) range.begin = table_.skip_empty(range.begin);
    if (range.empty()) return;
    const Range part = range & Range{0, range.begin - range.begin % step_size + step_size};
    action(part);
    range.begin = part.end;
  };
  while (!range.empty() && locked(step) && !range.empty()) {
    mutex_.let_others_in();
    pause();
  }
}

void CachedWindow::flush(Range range, const Pause& pause) {
  in_steps(range, true, pause, [&](Range part) { write_back({&part, 1}); });
  locked([&] { drop_unused_twins(); });
}

Range CachedWindow::unflushed(Range range, const Pause& pause) {
  Range found{bytes().begin, bytes().begin};
  in_steps(range, true, pause, [&](Range part) {
    for (const Range pages : table_.runs(part.outer(), {twinned})) {
      const Range run = pages & part;
      // Without faults, every page has a twin.
      if (!options_.paged && is_unchanged(run)) continue;
      found = {found.empty() ? run.begin : found.begin, run.end};
    }
  });
  return found;
}

void CachedWindow::invalidate(Range range, const Pause& pause) {
  in_steps(range.outer(), true, pause, [&](Range pages) { refresh(pages); });
}

void CachedWindow::evict(Range range, const Pause& pause) {
  // Where faults bring a page back, one that is shared with a neighbour can go too.
  const Range whole{range.begin == bytes().begin ? page_floor(range.begin) : range.begin,
                    range.end == bytes().end ? page_ceil(range.end) : range.end};
  const Range pages = options_.paged ? range.outer() : whole.inner();
  const Kind unchanged{present, options_.paged ? pinned | twinned : pinned};
  in_steps(pages, true, pause, [&](Range part) {
    for (const Range run : table_.runs(part, unchanged)) {
      if (options_.paged || !is_moving(run.begin)) drop(run);
    }
  });
}

void CachedWindow::revert(Range range) {
  locked([&] {
    for (const Range run : table_.runs(range.outer(), {twinned})) {
      copy_to(twins_[run & range], area().data() + (run & range).begin);
    }
  });
}

Window::Loan CachedWindow::lend_own(Range range, bool writing, const Pause& pause) {
  std::shared_ptr<void> pinned = pin(range, writing, pause);
  return failure() ? Loan{} : Loan{area()[range].data(), std::move(pinned)};
}

void CachedWindow::prefetch(Range range, bool writing, const Pause& pause) {
  const Range pages = range.outer();
  check_fits(pages, writing || !options_.paged, options_.max_resident);
  in_steps(pages, false, pause, [&](Range part) {
    load(part, writing, pages);
    if (writing) twinned_ahead_.set(part, false);
    pager().restore(part);
  });
}

std::shared_ptr<void> CachedWindow::pin(Range range, bool writing, const Pause& pause) {
  const Range pages = (range & bytes()).outer();
  check_fits(pages, writing || !options_.paged, options_.max_resident);
  const auto unpin = [self = std::static_pointer_cast<CachedWindow>(shared_from_this()),
                      pages](void* /*window*/) {
    if (self->inherited()) return;
    const std::lock_guard lock(self->unpinned_mutex_);
    self->unpinned_.push_back(pages);
  };
  locked([&] {
    // Once they are pinned, they cannot be fetched again.
    if (writing) drop_stale(pages);
    table_.pin(pages, true);
    pager().hold(pages, true);
  });
  std::shared_ptr<void> held(this, unpin);
  prefetch(pages, writing, pause);
  return held;
}

void CachedWindow::confirm(Range range, std::uint64_t mark, const Pause& /*pause*/) {
  locked([&] { transfers_.confirm(range, mark); });
}

std::optional<WindowFailure> CachedWindow::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void CachedWindow::set_rights(std::vector<Right> rights) {
  const std::lock_guard lock(mutex_);
  rights_ = std::move(rights);
}

std::optional<CachedWindow::Trespass> CachedWindow::take_trespass() {
  const std::lock_guard lock(mutex_);
  return std::exchange(trespass_, {});
}

bool CachedWindow::has_lost_stores() {
  const std::lock_guard lock(mutex_);
  return has_lost_stores_;
}

CachedWindow::Counters CachedWindow::counters() {
  const std::lock_guard lock(mutex_);
  counters_.resident = table_.resident();
  return counters_;
}

void CachedWindow::begin_move(std::size_t index, const Pause& pause) {
  const Range range = layout_.range_of(index);
  flush(range, pause);
  // Again, since a flush that is under way must find its stores written, whenever they came.
  locked([&] {
    write_back({&range, 1});
    moving_.insert(index);
  });
}

void CachedWindow::end_move(std::size_t index, std::optional<Extent> moved) {
  if (moved) layout_.check(index, *moved);
  locked([&] {
    if (moved) layout_.replace(index, std::move(*moved));
    moving_.erase(index);
    make_room(0, {});
  });
}

std::vector<std::uint64_t> CachedWindow::take_touches(bool /*sample_shared*/) {
  std::vector<std::uint64_t> counts(granules());
  const std::lock_guard lock(mutex_);
  for (const auto& [granule, count] : std::exchange(touches_, {})) counts[granule] = count;
  return counts;
}

std::vector<std::uint32_t> CachedWindow::lost() {
  const std::lock_guard lock(mutex_);
  std::vector<std::uint32_t> found;
  for (std::size_t index = 0; index < layout_.count(); ++index) {
    const std::vector<Extent::Copy>& copies = layout_.extent(index).copies;
    for (std::size_t n = 0; n < copies.size(); ++n) {
      if (copies[n].lost) found.push_back(index * Layout::max_copies + n);
    }
  }
  return found;
}

}  // namespace softub
