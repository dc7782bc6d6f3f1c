#pragma once

#include "protocol/coherence/notice.hpp"
#include "protocol/coherence/span_set.hpp"

namespace softub {

// One node's side of coherence, for one range of a Home's memory. It holds each page for reading,
// for writing or not at all, as the Home's CacheDirectory allows. Every span that it passes on is
// whole pages, cut to that range.
//
// A page that it has asked for is given up only to a recall. So a release never crosses a grant,
// and the Home's picture of what it holds is exact once its messages have arrived.
class Cache {
 public:
  // The node's memory. Its calls do not call back.
  class Pages {
   public:
    virtual ~Pages() = default;
    virtual void fill(Span span, const std::byte* data, bool writable) = 0;
    virtual void protect(Span span, bool on) = 0;
    virtual void drop(Span span) = 0;
    virtual const std::byte* contents(std::uint64_t address) const = 0;
    // Room for what writable pages held when they became so, until it is dropped.
    virtual std::byte* twin(Span span, bool is_new) = 0;
    virtual void drop_twin(Span span) = 0;
    // Whether some thread has waited for these pages, and has yet to use them.
    virtual bool is_needed(Span span) = 0;
    // The Home has answered an acquire.
    virtual void on_answer(Span span, bool poisoned) = 0;
  };

  // Pages start at `origin`, and at every multiple of `page` from it.
  Cache(Span span, std::uint64_t origin, std::uint64_t page, Pages& pages, Outlet& outlet)
      : span_(span), origin_(origin), page_(page), pages_(pages), outlet_(outlet) {}

  // False if the Home has broken the protocol.
  bool receive(ByteView message);
  // Gives up what is due. Call it after any other call, when the outlet has room again, and for as
  // long as it returns true, which means that is_needed() has put something off.
  bool proceed();

  // Asks for what it neither has nor has asked for, from the top down if `backward`.
  void want(Span span, bool writing, bool backward = false);
  // Has what it holds now written back, and with `Notice::none` dropped.
  void give_up(Span span, Notice::Right keep);
  // The same, at once, for those pages that nobody is waiting for. Returns their size.
  std::uint64_t evict(Span span);
  // Gives up everything, and then tells the Home.
  void leave();
  // Drops everything, for a Home that can no longer be told. True if that loses stores.
  bool abandon();

  bool has(Span span, bool writing) const {
    return (writing ? writable_ : present_).contains(pages_of(span));
  }
  bool awaits(Span span) const { return asked_.overlaps(span); }
  bool is_giving_up(Span span) const { return to_clean_.overlaps(span) || to_drop_.overlaps(span); }
  // As far as the Home can tell.
  bool may_have_stores() const { return !writable_.empty() || !asked_to_write_.empty(); }
  const SpanSet& writable() const { return writable_; }
  // The most that the pages on their way will take, with their twins.
  std::uint64_t expected() const { return asked_.size() + asked_to_write_.size(); }
  bool is_leaving() const { return state_ != State::member; }
  bool has_left() const { return state_ == State::gone; }
  // Why the Home has told it to leave, if it has.
  std::optional<Notice::Kind> dismissal() const { return dismissal_; }
  // Those that had changed.
  std::uint64_t bytes_written() const { return bytes_written_; }

 private:
  enum class State : std::uint8_t { member, leaving, gone };

  Span pages_of(Span span) const;
  void acquire(Span piece, bool writing);
  bool on_grant(const Notice& notice, ByteView data);
  bool work_off(SpanSet& due, Notice::Right keep, bool is_recalled);
  void release(Span span, Notice::Right keep);
  Span first_piece(Span span) const;

  const Span span_;
  const std::uint64_t origin_;
  const std::uint64_t page_;
  Pages& pages_;
  Outlet& outlet_;

  State state_ = State::member;
  std::optional<Notice::Kind> dismissal_;
  SpanSet present_;
  SpanSet writable_;
  SpanSet asked_;
  SpanSet asked_to_write_;
  // What the Home has recalled, and what this node has chosen to give up.
  SpanSet must_clean_;
  SpanSet must_drop_;
  SpanSet to_clean_;
  SpanSet to_drop_;
  std::uint64_t bytes_written_ = 0;
};

}  // namespace softub
