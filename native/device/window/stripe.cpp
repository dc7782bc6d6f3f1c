#include "device/window/stripe.hpp"

#include "device/memory/overlap.hpp"
#include "device/window/coherent_window.hpp"

namespace softub {
namespace {

// A guest that is stopped does not leave, and must not hold up the others for longer.
constexpr Duration longest_wait_to_share = 50ms;

}  // namespace

Stripe::Stripe(CoherentWindow& window, std::size_t index)
    : window_(window), index_(index), range_(window.layout_.range_of(index)) {}

const char* Stripe::obstacle(const Extent& extent) {
  if (extent.copies.size() != 1) return "its memory has two copies";
  const Target& target = *extent.copies[0].target;
  if (target.path != PathKind::direct) return "the import is on the wire path";
  if (!target.lease || !target.lease->mapped()) return "the Home's memory is not from alloc()";
  if (!target.lease->covers_pages(extent.copies[0].address, extent.size, page_size)) {
    return "its first or last page has bytes that the ticket does not cover";
  }
  return nullptr;
}

bool Stripe::may_share() const {
  return window_.options_.shares && obstacle(window_.layout_.extent(index_)) == nullptr &&
         (home().address - range_.begin) % page_size == 0;
}

const Extent::Copy& Stripe::home() const { return window_.layout_.extent(index_).copies[0]; }

Span Stripe::span_of(Range part) const {
  part = part & range_;
  return {home().address + (part.begin - range_.begin), part.size()};
}

Range Stripe::place_of(Span span) const {
  const std::uint64_t begin = range_.begin + (span.address - home().address);
  return {begin, begin + span.size};
}

bool Stripe::connect() {
  if (session_) return !session_->cache().is_leaving();
  if (lease_) return true;
  if (is_moving || window_.has_ended()) return false;
  Device& device = *window_.device_;
  const Instant now = device.driver().now();
  Target& target = *home().target;
  if (!device.driver().resolve(target)) {
    resolving_since_ = resolving_since_.value_or(now);
    if (now - *resolving_since_ >= device.endpoint().profile.timeout)
      fail(Status::peer_lost, Loss::silent);
    return false;
  }
  resolving_since_.reset();
  const bool is_guest = may_share();
  if (is_guest) {
    if (show()) return true;
    if (window_.has_ended() || (awaits_sharing_until_ && now < *awaits_sharing_until_))
      return false;
  }
  awaits_sharing_until_.reset();
  try {
    window_.pager().arm();
    const Span span = span_of(range_);
    session_ = CacheSession::open(
        device, target, {.span = span, .writes = window_.options_.writable, .is_guest = is_guest},
        span.address - range_.begin % page_size, page_size, *this);
    counted_written_ = 0;
  } catch (const std::runtime_error& error) {
    window_.fail(WindowFailure(error.what()));
  }
  return session_ != nullptr;
}

bool Stripe::show() {
  const Target& target = *home().target;
  const std::shared_ptr<Lease> lease = target.lease;
  window_.links_.insert(target.link);
  target.link->mappers.insert(&window_);
  if (!lease->enter()) {
    if (!lease->stands() || lease->is_barred()) fail_with(*lease);
    return false;
  }
  const Range pages = range_.outer();
  try {
    window_.pager().show(pages, lease->find(home().address) - (range_.begin - pages.begin),
                         window_.options_.writable);
  } catch (const std::runtime_error& error) {
    lease->leave();
    window_.fail(WindowFailure(error.what()));
    return false;
  }
  lease_ = lease;
  list_alias(window_.area()[range_], target.eid, home().address);
  window_.pager().wake(pages);
  return true;
}

void Stripe::leave() {
  if (session_) {
    session_->cache().leave();
    session_->wake();
  }
  leaves_when_unpinned_ = pins_ != 0;
  if (!lease_ || pins_ != 0) return;
  window_.pager().hide(range_.outer());
  unlist_aliases(window_.area()[range_]);
  std::exchange(lease_, {})->leave();
  window_.device_->driver().notify();
}

void Stripe::recall() {
  if (lease_ && !lease_->stands()) fail_with(*lease_);
  if (lease_ && lease_->is_diverted()) leave();
}

void Stripe::pin(bool on) {
  pins_ += on ? 1 : -1;
  if (pins_ == (on ? 1 : 0)) lease_->count_lasting(on ? 1 : -1);
  if (pins_ == 0 && leaves_when_unpinned_) leave();
}

void Stripe::fail(Status status, Loss loss) {
  window_.fail(WindowFailure(status, loss, false, index_ * Layout::max_copies, range_));
}

void Stripe::fail_with(const Lease& lease) {
  if (!lease.home_is_alive()) return fail(Status::peer_lost, Loss::exited);
  fail(Status::access_denied, lease.stands() ? Loss::barred : Loss::none);
}

void Stripe::fill(Span span, const std::byte* data, bool writable) {
  const Range place = place_of(span);
  const Range pages = place.outer();
  window_.waiters_.expect(pages);
  if (place.size() == pages.size()) {
    window_.pager().fill(pages, data, writable);
  } else {
    std::vector<std::byte> padded(pages.size());
    std::memcpy(&padded[place.begin - pages.begin], data, span.size);
    window_.pager().fill(pages, padded.data(), writable);
  }
  window_.table_.set(pages, PageTable::present, true);
  if (writable) window_.table_.set(pages, PageTable::twinned, true);
  window_.counters_.bytes_fetched += span.size;
  window_.touches_[pages.begin / Decoder::granule] += pages.size() / page_size;
}

void Stripe::protect(Span span, bool on) {
  const Range pages = place_of(span).outer();
  if (!on) window_.waiters_.expect(pages);
  window_.pager().protect(pages, on);
  window_.table_.set(pages, PageTable::twinned, !on);
  if (!on) window_.touches_[pages.begin / Decoder::granule] += pages.size() / page_size;
}

void Stripe::drop(Span span) {
  const Range pages = place_of(span).outer();
  window_.pager().drop(pages);
  window_.table_.set(pages, PageTable::present, false);
}

const std::byte* Stripe::contents(std::uint64_t address) const {
  return window_.pager().contents() + place_of({address, 0}).begin;
}

std::byte* Stripe::twin(Span span, bool is_new) {
  const Range place = place_of(span);
  if (is_new && place.size() > page_size) window_.twins_.populate(place.outer(), true);
  return window_.twins_.data() + place.begin;
}

// A page that changes hands is soon back, so the memory of the last few single ones is kept.
void Stripe::drop_twin(Span span) {
  constexpr std::size_t max_spare = 8;
  Range pages = place_of(span).outer();
  if (pages.size() == page_size) {
    std::deque<std::uint64_t>& spare = window_.spare_twins_;
    if (std::ranges::count(spare, pages.begin) == 0) spare.push_back(pages.begin);
    if (spare.size() <= max_spare) return;
    pages = {spare.front(), spare.front() + page_size};
    spare.pop_front();
    if (window_.table_.is(pages.begin, {PageTable::twinned})) return;
  }
  window_.twins_.drop(pages);
}

bool Stripe::is_needed(Span span) {
  return window_.waiters_.is_needed(place_of(span).outer(), window_.device_->driver().now());
}

void Stripe::on_answer(Span span, bool poisoned) {
  Window::Counters& counters = window_.counters_;
  counters.peak_resident = std::max(counters.peak_resident, window_.table_.resident());
  if (poisoned) {
    window_.poisoned_ = place_of(span);
    ++window_.poisonings_;
    // The others of a longer piece may be sound. Whoever waits for one will ask for it alone.
    const Range pages = window_.poisoned_.outer();
    if (pages.size() == page_size) window_.waiters_.refuse(pages, window_.describe_poison());
  }
  window_.update_waiters(window_.device_->driver().now());
}

Deadline Stripe::on_progress(Instant now) {
  const std::uint64_t written = session_->cache().bytes_written();
  window_.counters_.bytes_written += written - std::exchange(counted_written_, written);
  return window_.update_waiters(now);
}

void Stripe::on_end(const CacheSession::End& end) {
  Device& device = *window_.device_;
  const Instant now = device.driver().now();
  window_.counters_.bytes_written += session_->cache().bytes_written() - counted_written_;
  session_.reset();
  window_.has_lost_stores_ |= end.lost_stores;
  if (!end.message.empty()) {
    window_.fail(WindowFailure(end.message.c_str()));
  } else if (end.dismissal == Notice::revoked) {
    fail(Status::access_denied, Loss::none);
  } else if (end.dismissal == Notice::obstructed) {
    window_.fail(WindowFailure(
        "a process on its Home's host did not give up the Home's own pages within the Home's "
        "timeout: it is stopped, or has registered or posted a buffer in a shared window"));
  } else if (end.status != Status::success) {
    fail(end.status, end.loss);
  } else {
    confirmed = ++window_.answers_;
    if (end.dismissal) awaits_sharing_until_ = now + longest_wait_to_share;
  }
  window_.update_waiters(now);
  device.driver().notify();
}

}  // namespace softub
