#include "device/window/shared_window.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "device/memory/overlap.hpp"
#include "device/window/changes.hpp"

namespace softub {

const char* SharedWindow::obstacle(Device& device, const Extent& extent) {
  if (extent.copies.size() != 1) return "its memory has two copies";
  const Guard guard = device.lock();
  const Target& target = *extent.copies[0].target;
  if (target.path != PathKind::direct) return "the import is on the wire path";
  if (!target.lease || !target.lease->mapped()) return "the Home's memory is not from alloc()";
  if (!target.lease->covers_pages(extent.copies[0].address, extent.size, page_size)) {
    return "its first or last page has bytes that the ticket does not cover";
  }
  return nullptr;
}

std::shared_ptr<SharedWindow> SharedWindow::open(std::shared_ptr<Device> device,
                                                 std::vector<Extent> extents, bool writable) {
  auto window = make_fork_safe<SharedWindow>(std::move(device), std::move(extents), writable);
  for (std::size_t index = 0; index < window->layout_.count(); ++index) {
    const std::shared_ptr<Lease> lease = window->listen(window->layout_.extent(index));
    const std::lock_guard lock(window->mutex_);
    if (!window->ended()) window->show(index, lease);
  }
  return window;
}

SharedWindow::SharedWindow(std::shared_ptr<Device> device, std::vector<Extent> extents,
                           bool writable)
    : Window(std::move(device), std::move(extents)),
      writable_(writable),
      stripes_(layout_.count()) {}

std::shared_ptr<Lease> SharedWindow::listen(const Extent& extent) {
  const Guard guard = device_->lock();
  const Target& target = *extent.copies[0].target;
  links_.insert(target.link);
  target.link->mappers.insert(this);
  return target.lease;
}

// Maps the extent's memory, after the stores that it got while it was moving.
void SharedWindow::show(std::size_t index, const std::shared_ptr<Lease>& lease) {
  if (!lease->enter()) {
    fail(index, *lease);
    return;
  }
  Stripe& stripe = stripes_[index];
  const Range range = layout_.range_of(index);
  const Range pages = range.outer();
  std::byte* source =
      lease->find(layout_.translate(range.begin, 0)->uba) - (range.begin - pages.begin);
  try {
    std::optional<Userfault> hold;
    if (stripe.twin) {
      hold.emplace(area()[pages], Userfault::Use::hold_stores);
      hold->protect(area()[pages], true);
      apply_changes(area()[pages], stripe.twin->data(), source);
    }
    area().alias(pages, source, writable_);
  } catch (const std::runtime_error& error) {
    failure_ = WindowFailure(error.what());
    let_go();
    lease->leave();
    return;
  }
  const Extent::Copy& copy = layout_.extent(index).copies[0];
  list_alias(area()[range], copy.target->eid, copy.address);
  stripe.twin.reset();
  if (const auto before = std::exchange(stripe.lease, lease)) before->leave();
}

void SharedWindow::recall() {
  const std::lock_guard lock(mutex_);
  for (std::size_t index = 0; index < stripes_.size(); ++index) {
    const std::shared_ptr<Lease> lease = stripes_[index].lease;
    if (lease && !lease->stands()) fail(index, *lease);
  }
}

void SharedWindow::fail(std::size_t index, const Lease& lease) {
  const bool alive = lease.home_is_alive();
  const Loss loss = !alive ? Loss::exited : lease.stands() ? Loss::barred : Loss::none;
  failure_ = WindowFailure(alive ? Status::access_denied : Status::peer_lost, loss, false,
                           index * Layout::max_copies, layout_.range_of(index));
  let_go();
}

// Every extent goes, or what was computed from one's zeros would be stored to the others.
void SharedWindow::let_go() {
  // A whole mapping takes the place of whole mappings, so this needs nothing that could run out.
  area().blank(area().all());
  unlist_aliases(area()[area().all()]);
  for (Stripe& stripe : stripes_) {
    if (stripe.lease) stripe.lease->leave();
    stripe = {};
  }
}

void SharedWindow::close() {
  {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(closed_, true)) let_go();
    layout_.clear();
  }
  const Guard guard = device_->lock_anyway();
  for (const std::shared_ptr<UserLink>& link : std::exchange(links_, {})) link->mappers.erase(this);
}

std::optional<WindowFailure> SharedWindow::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void SharedWindow::prefetch(Range range, bool writing, const Pause& pause) {
  constexpr std::uint64_t step = 64 << 20;
  for (Range left = range.outer(); !left.empty(); left.begin += step) {
    area().populate(left & Range{0, left.begin + step}, writing);
    pause();
  }
}

// A thread that waited for the whole move might hold what the mover needs, such as Python's lock.
// So stores wait only while the pages are copied, and then go to the copy.
void SharedWindow::begin_move(std::size_t index, bool quiet) {
  const Range pages = layout_.range_of(index).outer();
  const std::lock_guard lock(mutex_);
  if (quiet || !writable_ || ended()) return;
  const Userfault hold(area()[pages], Userfault::Use::hold_stores);
  auto twin = std::make_unique<Area>(pages.size());
  Area copy(pages.size());
  twin->populate(twin->all(), true);
  copy.populate(copy.all(), true);
  hold.protect(area()[pages], true);
  std::ranges::copy(area()[pages], twin->data());
  std::ranges::copy((*twin)[twin->all()], copy.data());
  area().adopt(pages.begin, copy);
  stripes_[index].twin = std::move(twin);
}

void SharedWindow::end_move(std::size_t index, std::optional<Extent> moved) {
  if (moved) layout_.check(index, *moved);
  const std::shared_ptr<Lease> lease = moved ? listen(*moved) : nullptr;
  const std::lock_guard lock(mutex_);
  if (ended() || (!moved && !stripes_.at(index).twin)) return;
  if (moved) layout_.replace(index, std::move(*moved));
  show(index, lease ? lease : std::shared_ptr(stripes_[index].lease));
}

// The kernel maps a shared page when it is used, so the ones that are mapped are counted, and then
// unmapped for next time. A load maps up to 15 of its neighbours too.
std::vector<std::uint64_t> SharedWindow::take_touches() {
  const Fd page_map(checked(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC), "opening pagemap"));
  std::vector<std::uint64_t> counts(granules());
  std::vector<std::uint64_t> entries(Decoder::granule / page_size);
  for (std::size_t n = 0; n < counts.size(); ++n) {
    const Range pages = Range{n * Decoder::granule, (n + 1) * Decoder::granule} & bytes().outer();
    const std::lock_guard lock(mutex_);
    if (ended() || stripes_[layout_.index_at(pages.begin)].twin) continue;
    const auto first = reinterpret_cast<std::uintptr_t>(area()[pages].data()) / page_size;
    const int size = checked(static_cast<int>(pread(page_map.get(), entries.data(),
                                                    pages.size() / page_size * 8, first * 8)),
                             "reading pagemap");
    counts[n] = std::count_if(entries.begin(), entries.begin() + size / 8,
                              [](std::uint64_t entry) { return entry >> 63 != 0; });
    if (counts[n] != 0) area().drop(pages);
  }
  return counts;
}

}  // namespace softub
