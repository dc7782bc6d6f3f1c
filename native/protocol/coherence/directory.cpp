// The directory and its caches.
#include "protocol/coherence/directory.hpp"

#include "protocol/coherence/diff.hpp"
#include "protocol/packet/crc.hpp"

namespace softub {
namespace {

// Each thread that faults has one, and each scan a few dozen.
constexpr std::uint32_t max_acquires = 16384;

}  // namespace

void CacheDirectory::add(Member& member) {
  member.state_ = Member::State::joined;
  zones_[std::bit_width(member.zone.size)].emplace(member.zone.address, &member);
}

std::vector<CacheDirectory::Member*> CacheDirectory::members(Span span) const {
  std::vector<Member*> found;
  for (const auto& [width, by_start] : zones_) {
    const std::uint64_t longest = ~0ULL >> (64 - width);
    auto next = by_start.lower_bound(span.address - std::min(span.address, longest));
    for (; next != by_start.end() && next->first < span.end(); ++next) {
      if (next->second->zone.overlaps(span)) found.push_back(next->second);
    }
  }
  return found;
}

void CacheDirectory::open(Member& member) {
  if (member.state_ != Member::State::joined) return;
  member.state_ = Member::State::open;
  advance(member.span);
}

void CacheDirectory::resume(Member& member) {
  if (std::exchange(member.lacks_room_, false)) advance(member.span);
}

bool CacheDirectory::receive(Member& member, ByteView message) {
  const std::optional<Notice> notice = take_notice(message);
  if (!notice || !member.is_listed()) return false;
  const Span span = notice->span;
  const bool writing = notice->right == Notice::write;
  switch (notice->kind) {
    case Notice::ping:
      return true;
    case Notice::acquire:
      if (span.empty() || span.size > max_piece || !member.span.contains(span) ||
          (writing && !member.may_write) || member.waiting_ >= max_acquires) {
        return false;
      }
      if (member.is_dismissed()) return true;
      ++member.waiting_;
      queue_.push_back({.span = span, .writing = writing, .member = &member});
      if (notice->has_crc != 0 && writing) queue_.back().crc = notice->crc;
      serve(std::prev(queue_.end()));
      return true;
    case Notice::release:
      return !writing && on_release(member, *notice, message);
    case Notice::leave:
      unlist(member);
      return true;
    default:
      return false;
  }
}

bool CacheDirectory::on_release(Member& member, const Notice& notice, ByteView diff) {
  const Span span = notice.span;
  if (!member.span.contains(span) || (!diff.empty() && !member.writable_.contains(span)) ||
      !apply_diff(diff, member.bytes(span))) {
    return false;
  }
  member.writable_.remove(span);
  member.downgraded_.remove(span);
  if (notice.right == Notice::none) {
    member.readable_.remove(span);
    member.recalled_.remove(span);
  }
  advance(span);
  return true;
}

void CacheDirectory::dismiss(Member& member, Notice::Kind why) {
  member.state_ = Member::State::dismissed;
  member.outlet_.send(encode({.kind = why}));
  cancel_waits(member);
}

void CacheDirectory::remove(Member& member) {
  if (!member.is_listed()) return;
  poisoned_.add(member.writable_, member.span);
  unlist(member);
}

void CacheDirectory::unlist(Member& member) {
  const auto by_start = zones_.find(std::bit_width(member.zone.size));
  auto next = by_start->second.lower_bound(member.zone.address);
  while (next->second != &member) ++next;
  by_start->second.erase(next);
  if (by_start->second.empty()) zones_.erase(by_start);
  member.state_ = Member::State::unlisted;
  member.readable_ = member.writable_ = member.recalled_ = member.downgraded_ = {};
  cancel_waits(member);
}

void CacheDirectory::cancel_waits(Member& member) {
  queue_.remove_if([&](const Wait& wait) { return wait.member == &member; });
  member.waiting_ = 0;
  advance(member.span);
}

void CacheDirectory::advance(Span span) {
  for (auto next = queue_.begin(); next != queue_.end();) {
    const auto wait = next++;
    const Span wanted = wait->span;
    if (!wanted.overlaps(span) || !serve(wait)) continue;
    // Those behind it may have been waiting only for it.
    span =
        Span::between(std::min(span.address, wanted.address), std::max(span.end(), wanted.end()));
  }
}

// True if it is over, and has left the queue.
bool CacheDirectory::serve(Place wait) {
  const Span span = wait->span;
  Member* member = wait->member;
  if (!wait->is_active || (member != nullptr && member->state_ != Member::State::open))
    return false;
  if (member != nullptr && !member->outlet_.has_room()) {
    member->lacks_room_ = true;
    return false;
  }
  const auto is_in_the_way = [&](const Wait& earlier) { return earlier.conflicts(*wait); };
  if (std::any_of(queue_.begin(), wait, is_in_the_way) || recall(span, wait->writing, member) ||
      member == nullptr || member->recalled_.overlaps(span)) {
    return false;
  }

  Notice answer{
      .kind = Notice::grant, .right = wait->writing ? Notice::write : Notice::read, .span = span};
  ByteView data = member->bytes(span);
  if (poisoned_.overlaps(span)) {
    answer.kind = Notice::poisoned;
    data = {};
  } else {
    if (wait->crc && member->readable_.contains(span) && wait->crc == crc32(0, data)) data = {};
    member->readable_.add(span);
    if (wait->writing) member->writable_.add(span);
  }
  member->outlet_.send(encode(answer, data));
  --member->waiting_;
  queue_.erase(wait);
  return true;
}

bool CacheDirectory::is_held(Span span, bool writing) const {
  return std::ranges::any_of(members(span), [&](const Member* member) {
    return (writing ? member->readable_ : member->writable_).overlaps(span);
  });
}

bool CacheDirectory::recall(Span span, bool writing, const Member* except) {
  bool found = false;
  for (Member* member : members(span)) {
    const SpanSet& held = writing ? member->readable_ : member->writable_;
    if (member == except || !held.overlaps(span)) continue;
    found = true;
    SpanSet& told = writing ? member->recalled_ : member->downgraded_;
    const std::uint64_t before = told.size();
    told.add(held, span);
    if (told.size() == before) continue;
    member->outlet_.send(encode({.kind = Notice::recall,
                                 .right = writing ? Notice::none : Notice::read,
                                 .span = span & member->span}));
  }
  return found;
}

}  // namespace softub
