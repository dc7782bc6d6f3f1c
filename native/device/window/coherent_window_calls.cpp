// What a program asks of a coherent window.
#include <fcntl.h>
#include <unistd.h>

#include "device/window/coherent_window.hpp"

namespace softub {

bool CoherentWindow::wait(Guard& guard, const std::function<bool()>& done, const Pause& pause) {
  const auto is_over = [&] { return has_ended() || done(); };
  if (!is_over()) push(guard);
  // Not every change is announced: a lease's word is not.
  for (Duration slice = 200us; !device_->wait(guard, is_over, device_->driver().now() + slice);
       slice = std::min<Duration>(2 * slice, 50ms)) {
    guard.unlock();
    pause();
    guard = device_->lock();
  }
  device_->driver().hand_over();
  return !has_ended();
}

bool CoherentWindow::connect(Guard& guard, Stripe& stripe, const Pause& pause) {
  return wait(guard, [&] { return stripe.connect(); }, pause);
}

void CoherentWindow::give_up(Guard& guard, std::span<const Range> ranges, Notice::Right keep,
                             const Pause& pause) {
  struct Part {
    Stripe* stripe;
    std::shared_ptr<CacheSession> session;
    Span span;
    // The number of its last message, once all have been sent.
    std::optional<std::uint64_t> last;
  };
  if (has_ended()) return;
  std::vector<Part> parts;
  for (const Range range : ranges) {
    for (Stripe* stripe : stripes_in(range & bytes())) {
      if (!stripe->session()) continue;
      const Part& part = parts.emplace_back(stripe, stripe->session(), stripe->span_of(range));
      part.session->cache().give_up(part.span, keep);
      part.session->wake();
    }
  }
  const auto is_done = [&](Part& part) {
    CacheSession& session = *part.session;
    if (part.stripe->session() != part.session) return true;
    if (!part.last) {
      if (session.cache().is_giving_up(part.span)) return false;
      if (!session.has_stores_in_flight()) return true;
      part.last = session.sent();
    }
    if (session.acknowledged() < *part.last) return false;
    part.stripe->confirmed = ++answers_;
    return true;
  };
  const auto are_done = [&] {
    std::erase_if(parts, is_done);
    return parts.empty();
  };
  wait(guard, are_done, pause);
}

// Were this node lost with pages that it took ahead of its stores, they would be poisoned too.
void CoherentWindow::flush(Range range, const Pause& pause) {
  Guard guard = device_->lock();
  std::vector<Range> ranges = read_ahead_.take_write_ahead();
  ranges.push_back(range);
  give_up(guard, ranges, Notice::read, pause);
}

void CoherentWindow::invalidate(Range range, const Pause& pause) {
  Guard guard = device_->lock();
  give_up(guard, {&range, 1}, Notice::none, pause);
}

void CoherentWindow::confirm(Range range, std::uint64_t mark, const Pause& pause) {
  struct Probe {
    Stripe* stripe;
    std::shared_ptr<CacheSession> session;
    std::uint64_t number = 0;
  };
  Guard guard = device_->lock();
  if (has_ended()) return;
  recall();
  std::vector<Probe> probes;
  for (Stripe* stripe : stripes_in(range)) probes.push_back({stripe});
  const auto is_confirmed = [&](Probe& probe) {
    Stripe& stripe = *probe.stripe;
    if (stripe.confirmed > mark || stripe.is_moving) return true;
    if (!stripe.connect()) return false;
    if (stripe.is_shared()) return true;
    if (probe.session != stripe.session()) {
      probe.session = stripe.session();
      // A session's first message is its join, which does as well if it is still out.
      if (probe.session->acknowledged() != 0) probe.session->ping();
      probe.number = probe.session->sent();
    }
    return probe.session->acknowledged() >= probe.number;
  };
  const auto are_confirmed = [&] {
    std::erase_if(probes, is_confirmed);
    return probes.empty();
  };
  wait(guard, are_confirmed, pause);
}

void CoherentWindow::prefetch(Range range, bool writing, const Pause& pause) {
  if (!is_shared()) check_fits(range.outer(), writing, options_.max_resident);
  fetch(range.outer(), writing, writing, pause);
}

// Another node may take a page again at any time, so this does not insist on having it.
void CoherentWindow::fetch(Range pages, bool writing, bool keeps, const Pause& pause) {
  constexpr std::uint64_t step = longest_reach / 2;
  for (Range left = pages; !left.empty(); pause()) {
    Guard guard = device_->lock();
    Stripe& stripe = stripe_at(left.begin);
    if (!connect(guard, stripe, pause)) return;
    const Range rest = left & stripe.range().outer();
    const Range part = rest & Range{0, left.begin + (stripe.is_shared() ? 16 : 1) * step};
    left.begin = part.end;
    if (stripe.is_shared()) {
      guard.unlock();
      area().populate(part, writing);
      continue;
    }
    const std::shared_ptr<CacheSession> session = stripe.session();
    const Span span = stripe.span_of(part);
    const auto has_come = [&] { return !session->cache().awaits(span); };
    // Some may be on their way for reading only, or have been found poisoned while this looked
    // ahead.
    for (int tries = 2; tries > 0 && !session->cache().has(span, writing); --tries) {
      const std::uint64_t poisonings = poisonings_;
      want(pages & Range{part.begin, part.end + (tries == 2 ? step : 0)}, writing, false, pages);
      if (!wait(guard, has_come, pause)) return;
      if (tries == 1 && poisonings_ != poisonings && !(poisoned_ & part).empty()) {
        throw Error(Error::failed, describe_poison());
      }
    }
    if (session->cache().is_leaving()) left.begin = part.begin;
    pager().restore(part);
    if (keeps) session->keep_writable(span);
  }
}

bool CoherentWindow::is_shared() {
  const Guard guard = device_->lock_anyway();
  return guard && std::ranges::all_of(stripes_, [&](const Stripe& stripe) {
           return stripe.is_shared() ||
                  (stripe.may_share() && (has_ended() || !stripe.lease_is_diverted()));
         });
}

std::shared_ptr<void> CoherentWindow::keep_shared(Range range) {
  Guard guard = device_->lock_anyway();
  if (!guard || has_ended()) return {};
  const std::vector<Stripe*> stripes = stripes_in(range);
  const auto can_stay = [](Stripe* stripe) {
    stripe->recall();
    return stripe->may_share() && !stripe->is_moving && !stripe->lease_is_diverted() &&
           stripe->connect() && stripe->is_shared();
  };
  if (!std::ranges::all_of(stripes, can_stay) || has_ended()) return {};
  for (Stripe* stripe : stripes) stripe->pin(true);
  guard.unlock();
  return {this, [self = shared_from_this(), this, stripes](void* /*window*/) {
            const Guard held = device_->lock_anyway();
            for (Stripe* stripe : stripes) {
              if (held) stripe->pin(false);
            }
          }};
}

bool CoherentWindow::can_fault(Range range) {
  return !std::ranges::all_of(stripes_in(range), &Stripe::is_pinned);
}

// A recall cannot wait for a request, which may itself be waiting for that page.
Window::Loan CoherentWindow::lend_own(Range range, bool writing, const Pause& pause) {
  if (std::shared_ptr<void> pin = keep_shared(range)) return {area()[range].data(), std::move(pin)};
  return lend_copy(range, writing, 4 * reach_, [&](Range part) {
    fetch(part.outer(), false, false, pause);
    return !failure();
  });
}

std::optional<WindowFailure> CoherentWindow::failure() {
  const Guard guard = device_->lock_anyway();
  return failure_;
}

bool CoherentWindow::has_lost_stores() {
  const Guard guard = device_->lock_anyway();
  return has_lost_stores_;
}

Window::Counters CoherentWindow::counters() {
  const Guard guard = device_->lock();
  counters_.resident = table_.resident();
  return counters_;
}

void CoherentWindow::abort(const char* why) {
  Guard guard = device_->lock_anyway();
  fail(WindowFailure(why));
  push(guard);
  if (!device_->closed()) device_->driver().hand_over();
}

void CoherentWindow::check_move(std::size_t index, const Extent& successor) const {
  layout_.check(index, successor);
  if (stripes_.at(index).is_pinned()) {
    throw Error(Error::in_use, "a buffer in a shared window is registered or posted");
  }
}

void CoherentWindow::begin_move(std::size_t index, const Pause& pause) {
  Guard guard = device_->lock();
  Stripe& stripe = stripes_.at(index);
  stripe.is_moving = true;
  stripe.leave();
  wait(guard, [&] { return stripe.is_dormant(); }, pause);
}

void CoherentWindow::end_move(std::size_t index, std::optional<Extent> moved) {
  if (moved) layout_.check(index, *moved);
  Guard guard = device_->lock_anyway();
  Stripe& stripe = stripes_.at(index);
  if (!guard || !std::exchange(stripe.is_moving, false) || has_ended()) return;
  if (moved) layout_.replace(index, std::move(*moved));
  stripe.stay();
  // System calls get no fault, so what can be shared is shared at once.
  stripe.connect();
  device_->tasks().schedule(*this);
  push(guard);
  device_->driver().hand_over();
}

// The kernel maps a shared page when it is used, so the ones that are mapped are counted, and then
// unmapped for next time. A load maps up to 15 of its neighbours too.
std::vector<std::uint64_t> CoherentWindow::take_touches(bool sample_shared) {
  std::vector<std::uint64_t> counts(granules());
  if (const Guard guard = device_->lock()) {
    for (const auto& [granule, count] : std::exchange(touches_, {})) counts[granule] = count;
  }
  if (!sample_shared) return counts;
  const Fd page_map(checked(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC), "opening pagemap"));
  std::vector<std::uint64_t> entries(Decoder::granule / page_size);
  for (std::size_t n = 0; n < counts.size(); ++n) {
    const Range pages = Range{n * Decoder::granule, (n + 1) * Decoder::granule} & bytes().outer();
    const Guard guard = device_->lock();
    if (!stripe_at(pages.begin).is_shared()) continue;
    const auto first = reinterpret_cast<std::uintptr_t>(area()[pages].data()) / page_size;
    const int size = checked(static_cast<int>(pread(page_map.get(), entries.data(),
                                                    pages.size() / page_size * 8, first * 8)),
                             "reading pagemap");
    const auto mapped = std::count_if(entries.begin(), entries.begin() + size / 8,
                                      [](std::uint64_t entry) { return entry >> 63 != 0; });
    counts[n] += mapped;
    if (mapped != 0) area().drop(pages);
  }
  return counts;
}

}  // namespace softub
