// The directory and ordinary requests. One that finds its memory in a cache is answered with a page
// fault, so its sender tries again, and meanwhile it has a place in the queue like an acquire.
#include "protocol/coherence/directory.hpp"

namespace softub {
namespace {

constexpr std::size_t max_waiting_requests = 4096;
// How long the memory is kept for a request beyond the time when it is due back. It doubles each
// time that this was not enough.
constexpr Duration request_patience = 2ms;
constexpr std::uint8_t max_doublings = 9;
constexpr Duration late_request_life = 2s;
constexpr Duration pin_life = 10s;
// A request this long is likely to have others behind it.
constexpr std::uint64_t recall_ahead_from = 32 << 10;
constexpr std::uint64_t recall_ahead = 1 << 20;

}  // namespace

Response CacheDirectory::admit(Eid source, std::span<const Use> uses, bool end, Instant now) {
  const auto is_lost = [&](const Use& use) {
    return (use.kind == Use::read || use.kind == Use::update) && poisoned_.overlaps(use.span);
  };
  const auto must_wait = [&](const Use& use) { return is_held(use.span, use.kind != Use::read); };
  const bool fails = std::ranges::any_of(uses, is_lost);
  if (!fails && std::ranges::any_of(uses, must_wait)) {
    Response again{Response::page_fault, 0};
    for (const Use& use : uses) again.info = keep_place(source, use, now);
    return again;
  }
  for (const Use& use : uses) {
    if (!fails && end && use.kind == Use::overwrite) heal(use.span);
    auto wait = find_wait(source, use);
    if (!fails && !end && use.is_pinned) {
      if (wait != queue_.end()) {
        queue_.splice(queue_.begin(), queue_, wait);
      } else {
        ++waiting_requests_;
        queue_.push_front({.span = use.span, .writing = true, .source = source, .since = now});
      }
      queue_.front().is_active = true;
      queue_.front().expiry = now + pin_life;
    } else if (wait != queue_.end()) {
      // The request has yet to touch the memory, so others get it at the next tick.
      wait->expiry = fails || end ? now : now + request_patience * (1 << wait->times_late);
      wait->is_over = fails || end;
    }
  }
  return fails ? Response{Response::error, Response::poisoned} : Response{};
}

CacheDirectory::Place CacheDirectory::find_wait(Eid source, const Use& use) {
  if (waiting_requests_ == 0) return queue_.end();
  return std::ranges::find_if(queue_, [&](const Wait& wait) {
    return wait.member == nullptr && !wait.is_over && wait.source == source &&
           wait.span == use.span && wait.writing == (use.kind != Use::read);
  });
}

// Returns the timer code: the sender waits for 2 us times 2 to that power.
std::uint8_t CacheDirectory::keep_place(Eid source, const Use& use, Instant now) {
  constexpr int shortest = 4;
  constexpr int longest = 12;
  const bool writing = use.kind != Use::read;
  if (use.span.size >= recall_ahead_from) recall({use.span.end(), recall_ahead}, writing, nullptr);
  auto wait = find_wait(source, use);
  if (wait == queue_.end()) {
    if (waiting_requests_ >= max_waiting_requests) {
      recall(use.span, writing, nullptr);
      return longest;
    }
    ++waiting_requests_;
    wait =
        queue_.insert(wait, {.span = use.span, .writing = writing, .source = source, .since = now});
  }
  if (!std::exchange(wait->is_active, true) && wait->times_late < max_doublings) ++wait->times_late;
  const auto waited = static_cast<std::uint64_t>((now - wait->since) / Duration(16us));
  const int code = std::clamp<int>(std::bit_width(waited), shortest, longest);
  wait->expiry = now + Duration(4us) * (1 << code) + request_patience * (1 << wait->times_late);
  serve(wait);
  return code;
}

void CacheDirectory::tick(Instant now) {
  if (waiting_requests_ == 0) return;
  std::vector<Span> freed;
  queue_.remove_if([&](Wait& wait) {
    if (wait.member != nullptr || now < wait.expiry) return false;
    const bool was_active = std::exchange(wait.is_active, false);
    if (was_active) freed.push_back(wait.span);
    wait.expiry = now + late_request_life;
    if (was_active && !wait.is_over) return false;
    --waiting_requests_;
    return true;
  });
  for (const Span span : freed) advance(span);
}

Deadline CacheDirectory::deadline() const {
  Deadline first;
  if (waiting_requests_ == 0) return first;
  for (const Wait& wait : queue_) {
    if (wait.member == nullptr) first = earliest(first, wait.expiry);
  }
  return first;
}

}  // namespace softub
