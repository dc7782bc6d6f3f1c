#pragma once

#include <list>

#include "protocol/base/time.hpp"
#include "protocol/coherence/notice.hpp"
#include "protocol/coherence/span_set.hpp"
#include "protocol/coherence/use.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

// The Home's side of coherence: for each byte, one cache that writes or any number that read. Bytes
// always go through the Home, and whoever asked first gets them first.
class CacheDirectory {
 public:
  // A cache, as the Home knows it.
  class Member {
   public:
    // `zone` contains `span`, and is what others find it by. `memory` is where `span` starts.
    Member(Span own_span, Span own_zone, bool writes, std::byte* memory, Outlet& outlet)
        : span(own_span), zone(own_zone), may_write(writes), memory_(memory), outlet_(outlet) {}

    bool has_stores() const { return !writable_.empty(); }
    bool owes_answer() const { return !recalled_.empty() || !downgraded_.empty(); }
    bool is_dismissed() const { return state_ == State::dismissed; }
    bool is_listed() const { return state_ != State::unlisted; }
    Outlet& outlet() const { return outlet_; }

    const Span span;
    const Span zone;
    const bool may_write;

   private:
    friend class CacheDirectory;
    enum class State : std::uint8_t { unlisted, joined, open, dismissed };

    ByteSpan bytes(Span part) const { return {memory_ + (part.address - span.address), part.size}; }

    std::byte* memory_;
    Outlet& outlet_;
    State state_ = State::unlisted;
    // What is writable is also readable.
    SpanSet readable_;
    SpanSet writable_;
    // The parts of those two that it has been told to give up.
    SpanSet recalled_;
    SpanSet downgraded_;
    std::uint32_t waiting_ = 0;
    bool lacks_room_ = false;
  };

  // It gets no page until open(), by when nobody may be using the memory behind the directory.
  void add(Member& member);
  void open(Member& member);
  // False if the cache has broken the protocol. After Notice::leave, it is no longer listed.
  bool receive(Member& member, ByteView message);
  // Its outlet has room again.
  void resume(Member& member);
  // Tells it to leave, and grants it nothing more.
  void dismiss(Member& member, Notice::Kind why);
  // For one that cannot leave. What it held for writing is poisoned.
  void remove(Member& member);

  // Whether a request may go on. If it must come again, the memory is kept for it for a while.
  // The uses of its last packet `end`.
  Response admit(Eid source, std::span<const Use> uses, bool end, Instant now);
  void tick(Instant now);
  Deadline deadline() const;

  bool has_requests() const { return waiting_requests_ != 0; }
  bool is_idle() const { return zones_.empty() && poisoned_.empty() && queue_.empty(); }
  // Those whose zones overlap `span`.
  std::vector<Member*> members(Span span) const;
  // The bytes whose latest stores may have been lost. Overwriting or heal() takes them out.
  const SpanSet& poisoned() const { return poisoned_; }
  void heal(Span span) { poisoned_.remove(span); }
  // For bytes that were copied from poisoned ones. No cache may hold them.
  void poison(Span span) { poisoned_.add(span); }

 private:
  // An acquire, or with no member, a request that has been told to come again.
  struct Wait {
    bool conflicts(const Wait& other) const {
      return is_active && (writing || other.writing) && span.overlaps(other.span);
    }

    Span span;
    bool writing = false;
    Member* member = nullptr;
    std::optional<std::uint32_t> crc;

    Eid source;
    Instant since;
    Instant expiry;
    // A request that is late keeps its place for a while, but holds nobody up.
    bool is_active = true;
    bool is_over = false;
    std::uint8_t times_late = 0;
  };
  using Place = std::list<Wait>::iterator;

  bool on_release(Member& member, const Notice& notice, ByteView diff);
  void unlist(Member& member);
  void cancel_waits(Member& member);
  // Gives each wait that overlaps `span` its turn, if that has come.
  void advance(Span span);
  bool serve(Place wait);
  bool is_held(Span span, bool writing) const;
  // False if no cache but `except` stands in the way.
  bool recall(Span span, bool writing, const Member* except);
  Place find_wait(Eid source, const Use& use);
  std::uint8_t keep_place(Eid source, const Use& use, Instant now);

  // By the bit width of a zone's size and then by its start, so that a search looks back little.
  std::map<int, std::multimap<std::uint64_t, Member*>> zones_;
  std::list<Wait> queue_;
  std::size_t waiting_requests_ = 0;
  SpanSet poisoned_;
};

}  // namespace softub
