#include "device/coherence/cache_session.hpp"

#include "device/device.hpp"

namespace softub {
namespace {

// Stores go home unasked, so that a node which then dies or stops takes nothing with it. They wait
// for a time that grows with their size, which bounds what this costs a program that keeps storing.
constexpr Duration shortest_dirty_time = 1s;
constexpr Duration dirty_time_per_byte = 50ns;

}  // namespace

std::shared_ptr<CacheSession> CacheSession::open(Device& device, const Target& ticket,
                                                 CoherenceQuestion question, std::uint64_t origin,
                                                 std::uint64_t page, Owner& owner) {
  Sessions& sessions = device.sessions();
  if (!sessions.has_room()) {
    throw Error(Error::limit,
                "the device already has 32,768 cached extents of windows, or 65,536 Jetties; close "
                "some");
  }
  do {
    question.key = static_cast<std::uint32_t>(secure_random()) & ~1U;
  } while (sessions.has(ticket.eid, question.key + 1));
  auto session = std::make_shared<CacheSession>(device, ticket.eid, question, origin, page, owner);
  sessions.add(session);
  session->join(ticket.segment.value_or(Target::Segment{}), question);
  return session;
}

CacheSession::CacheSession(Device& device, Eid home, const CoherenceQuestion& question,
                           std::uint64_t origin, std::uint64_t page, Owner& owner)
    : Session(device, home, question.key + 1),
      span_(question.span),
      owner_(&owner),
      cache_(span_, origin, page, owner, *this) {}

void CacheSession::on_joined(std::uint8_t answer) {
  if (answer == CoherenceQuestion::share) {
    end({.dismissal = Notice::share});
  } else if (answer != CoherenceQuestion::joined) {
    abort("its Home already serves 32,768 cached extents of windows");
  }
}

void CacheSession::on_message(ByteView message) {
  if (owner_ == nullptr) return;
  try {
    if (!cache_.receive(message)) abort("its Home sent a message that it does not understand");
  } catch (const std::exception& error) {
    abort(error.what());
  }
}

bool CacheSession::proceed(Instant now) {
  if (owner_ == nullptr) return is_lingering_ && acknowledged() != sent();
  try {
    clean_if_due(now);
    const bool is_put_off = cache_.proceed();
    put_off_since_ = is_put_off ? put_off_since_.value_or(now) : Deadline{};
    if (is_put_off) wake_at(now + std::clamp<Duration>((now - *put_off_since_) / 4, 2us, 1ms));
    if (const Deadline next = owner_->on_progress(now)) wake_at(*next);
  } catch (const std::exception& error) {
    abort(error.what());
  }
  if (cache_.has_left() && acknowledged() == sent()) end({});
  return owner_ != nullptr;
}

void CacheSession::clean_if_due(Instant now) {
  const SpanSet& writable = cache_.writable();
  if (writable.empty()) {
    dirty_since_.reset();
    return;
  }
  dirty_since_ = dirty_since_.value_or(now);
  const Instant due =
      *dirty_since_ + std::max(shortest_dirty_time,
                               dirty_time_per_byte * static_cast<std::int64_t>(writable.size()));
  if (now < due) return wake_at(due);
  dirty_since_ = now;
  wake_at(now + shortest_dirty_time);
  for (const Span run : kept_.runs_in(span_)) {
    for (const Span gone : writable.gaps_in(run)) {
      if (!cache_.awaits(gone)) kept_.remove(gone);
    }
  }
  for (const Span span : kept_.gaps_in(span_)) cache_.give_up(span, Notice::read);
}

void CacheSession::disown() {
  if (owner_ == nullptr) return;
  if (!cache_.has_left() && cache_.writable().empty()) {
    cache_.abandon();
    send(encode({.kind = Notice::leave}));
  }
  is_lingering_ = cache_.has_left();
  if (!is_lingering_ || has_stores_in_flight())
    return abort("it was closed before it had written back");
  end({});
}

void CacheSession::abort(const std::string& message) {
  end({.status = Status::local_operation, .message = message});
}

void CacheSession::end(End how) {
  if (owner_ == nullptr) return;
  if (!how.dismissal) how.dismissal = cache_.dismissal();
  try {
    how.lost_stores = cache_.abandon() || has_stores_in_flight();
  } catch (const std::exception&) {
    how.lost_stores = true;
  }
  const std::shared_ptr<Session> kept = shared_from_this();
  wake();
  std::exchange(owner_, nullptr)->on_end(how);
}

}  // namespace softub
