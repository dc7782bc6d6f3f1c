// A coherent window's life, and its faults.
#include "device/window/coherent_window.hpp"

#include "device/window/directory.hpp"

namespace softub {
namespace {

// About a round trip on a fast network. The thread that serves faults drives the device for that
// long, which saves waking another.
constexpr Duration fault_spin = 150us;

}  // namespace

const char* CoherentWindow::obstacle(Device& device, const Extent& extent) {
  const Guard guard = device.lock();
  return Stripe::obstacle(extent);
}

std::shared_ptr<CoherentWindow> CoherentWindow::open(std::shared_ptr<Device> device,
                                                     std::vector<Extent> extents,
                                                     const Options& options, Window* predecessor) {
  const auto has_one_copy = [](const Extent& extent) { return extent.copies.size() == 1; };
  if (!std::ranges::all_of(extents, has_one_copy)) {
    throw Error(Error::invalid, "a coherent window has one copy of each extent");
  }
  auto window =
      make_fork_safe<CoherentWindow>(std::move(device), std::move(extents), options, predecessor);
  if (predecessor != nullptr) return window;
  list_window(window->area()[window->area().all()], window);
  Guard guard = window->device_->lock();
  for (Stripe& stripe : window->stripes_) {
    if (!stripe.connect() && !window->has_ended()) window->pager().arm();
  }
  window->push(guard);
  return window;
}

CoherentWindow::CoherentWindow(std::shared_ptr<Device> device, std::vector<Extent> extents,
                               const Options& options, Window* predecessor)
    : Window(std::move(device), std::move(extents), predecessor, options.address),
      options_(options),
      reach_(std::max(page_size, page_floor(std::min(longest_reach, options.max_resident / 16)))),
      read_ahead_(reach_),
      waiters_(pager()) {
  for (std::size_t index = 0; index < layout_.count(); ++index) stripes_.emplace_back(*this, index);
}

// NOLINTNEXTLINE(bugprone-exception-escape): a Session is always shared, as it must be.
CoherentWindow::~CoherentWindow() {
  stop_serving();
  const Guard guard = device_->lock_anyway();
  closed_ = true;
  let_go();
}

// A node that holds nothing for writing has no reason to wait for the Home.
void CoherentWindow::close(const Pause& pause) {
  Guard guard = device_->lock_anyway();
  if (!guard || std::exchange(closed_, true)) return;
  std::vector<Stripe*> writers;
  for (Stripe& stripe : stripes_) {
    const std::shared_ptr<CacheSession>& session = stripe.session();
    if (session && (session->cache().may_have_stores() || session->has_stores_in_flight())) {
      writers.push_back(&stripe);
    }
    stripe.leave();
  }
  const auto have_left = [&] {
    std::erase_if(writers, std::mem_fn(&Stripe::is_dormant));
    return writers.empty();
  };
  push(guard);
  try {
    while (!device_->closed() &&
           !device_->driver().wait(guard, have_left, device_->driver().now() + 50ms)) {
      guard.unlock();
      pause();
      guard.lock();
    }
  } catch (...) {
    if (!guard) guard.lock();
    let_go();
    throw;
  }
  let_go();
  device_->driver().hand_over();
}

// Every extent goes, or a program would go on with a part of its memory.
void CoherentWindow::fail(const WindowFailure& failure) {
  if (failure_ || (closed_ && !has_lost_stores_)) return;
  failure_ = failure;
  for (Stripe& stripe : stripes_) stripe.leave();
  device_->tasks().schedule(*this);
  device_->driver().notify();
}

void CoherentWindow::let_go() {
  for (Stripe& stripe : stripes_) {
    stripe.leave();
    if (const std::shared_ptr<CacheSession> session = stripe.session()) session->disown();
  }
  for (const std::shared_ptr<UserLink>& link : std::exchange(links_, {})) link->mappers.erase(this);
  device_->tasks().cancel(*this);
  for (const Pager::Fault& fault : std::exchange(put_off_, {})) refuse(fault, failure_);
}

void CoherentWindow::recall() {
  for (Stripe& stripe : stripes_) stripe.recall();
}

void CoherentWindow::on_fault(const Pager::Fault& fault) {
  Guard guard = device_->lock_anyway();
  ++counters_.faults;
  if (device_->closed()) fail(WindowFailure("its device is closed"));
  take_fault(fault);
  if (device_->closed()) return;
  push(guard);
  Driver& driver = device_->driver();
  const Instant now = driver.now();
  const auto is_served = [&] { return !waiters_.is_waiting(fault.thread); };
  // The controller naps while another thread does its work, which would delay a recall.
  if (device_->sessions().is_contended(now) || !driver.wait(guard, is_served, now + fault_spin)) {
    driver.hand_over();
  }
}

void CoherentWindow::take_fault(const Pager::Fault& fault) {
  const Range page{fault.page, fault.page + page_size};
  if (has_ended()) return refuse(fault, failure_);
  if (fault.writing && !options_.writable) {
    return pager().refuse(fault, std::string("a store to a window that cannot be written: ") +
                                     options_.why_read_only);
  }
  Stripe& stripe = stripe_at(fault.page);
  if (!stripe.connect()) {
    put_off_.push_back(fault);
    device_->tasks().schedule(*this);
    return;
  }
  if (stripe.is_shared()) return pager().wake(page);

  const ReadAhead::Advice advice = read_ahead_.on_fault(fault.page, fault.writing);
  const Range keep{std::min(page.begin, advice.backward ? advice.pages.begin : page.begin),
                   std::max(page.end, advice.pages.end)};
  want(page, fault.writing, false, keep);
  // Many scans at once could have more on its way than the cap allows.
  const Range ahead = advice.pages & bytes().outer();
  if (expected() + 2 * ahead.size() <= options_.max_resident / 2) {
    want(ahead, fault.writing, advice.backward, keep);
  }
  const Instant now = device_->driver().now();
  waiters_.add(fault, advice.wake_with, now);
  const Deadline next = update_waiters(now);
  if (next && stripe.session()) stripe.session()->wake_at(*next);
}

void CoherentWindow::advance(Guard& /*guard*/) {
  std::erase_if(put_off_, [&](const Pager::Fault& fault) {
    if (!stripe_at(fault.page).connect() && !has_ended()) return false;
    pager().wake({fault.page, fault.page + page_size});
    return true;
  });
  if (!put_off_.empty()) device_->tasks().park(*this, device_->driver().now() + 200us);
}

std::vector<Stripe*> CoherentWindow::stripes_in(Range range) {
  std::vector<Stripe*> found;
  if (range.empty()) return found;
  const std::size_t last = layout_.index_at(range.end - 1);
  for (std::size_t index = layout_.index_at(range.begin); index <= last; ++index) {
    found.push_back(&stripes_[index]);
  }
  return found;
}

void CoherentWindow::want(Range pages, bool writing, bool backward, Range keep) {
  if (options_.max_resident != UINT64_MAX) {
    std::uint64_t needed = 0;
    for (const PageTable::State state : {PageTable::present, PageTable::twinned}) {
      for (const Range run : table_.runs(pages, {0, state})) needed += run.size();
      if (!writing) break;
    }
    make_room(needed, keep);
  }
  for (Stripe* stripe : stripes_in(pages)) {
    if (!stripe->connect() || stripe->is_shared()) continue;
    stripe->session()->cache().want(stripe->span_of(pages), writing, backward);
  }
}

std::uint64_t CoherentWindow::expected() const {
  if (options_.max_resident == UINT64_MAX) return 0;
  std::uint64_t total = 0;
  for (const Stripe& stripe : stripes_) {
    if (stripe.session()) total += stripe.session()->cache().expected();
  }
  return total;
}

// Pages that threads are waiting for stay, even if that passes the cap.
void CoherentWindow::make_room(std::uint64_t needed, Range keep) {
  needed += expected();
  const auto is_full = [&] { return table_.resident() + needed > options_.max_resident; };
  for (auto next = table_.by_age().begin(); next != table_.by_age().end() && is_full();) {
    const Range block{*next, *next + PageTable::block_size};
    ++next;
    const std::shared_ptr<CacheSession>& session = stripe_at(block.begin).session();
    for (const Range side : {Range{0, keep.begin}, Range{keep.end, UINT64_MAX}}) {
      for (const Range run : table_.runs(block & side, {PageTable::present})) {
        counters_.bytes_evicted += session->cache().evict(stripe_at(run.begin).span_of(run));
      }
    }
  }
}

Deadline CoherentWindow::update_waiters(Instant now) {
  const auto look = [&](std::uint64_t page, bool writing) {
    const Stripe& stripe = stripe_at(page);
    const Span span = stripe.span_of({page, page + page_size});
    if (!stripe.session() || span.empty()) return Waiters::Page::lacking;
    const Cache& cache = stripe.session()->cache();
    return cache.has(span, writing) ? Waiters::Page::usable
           : cache.awaits(span)     ? Waiters::Page::awaited
                                    : Waiters::Page::lacking;
  };
  return waiters_.update(look, now);
}

void CoherentWindow::push(Guard& guard) {
  if (device_->closed()) return;
  device_->tasks().run(guard, device_->driver().now());
  device_->driver().doorbell(true);
}

std::string CoherentWindow::describe_poison() const {
  return "the window's bytes from offset " + std::to_string(poisoned_.begin - bytes().begin) +
         " to " + std::to_string(poisoned_.end - bytes().begin) +
         " are poisoned: a node that could store there was lost before it wrote back. Overwrite "
         "them with write(), or call heal() to accept what the Home has";
}

}  // namespace softub
