#pragma once

#include "device/coherence/cache_session.hpp"
#include "device/direct/lease.hpp"
#include "device/window/layout.hpp"

namespace softub {

class CoherentWindow;

// One extent of a coherent window. It is dormant, with no pages; or shared, and shows the Home's
// own; or cached, with a session. Every change goes through dormant, which the next touch ends.
// Every call needs the device's lock.
//
// To the Home, a shared one is a copy that goes on and on: revoking it, or giving a page to a
// cache, waits until it has hidden the Home's pages.
class Stripe final : CacheSession::Owner {
 public:
  Stripe(CoherentWindow& window, std::size_t index);

  static const char* obstacle(const Extent& extent);
  bool may_share() const;
  // Only if it may.
  bool lease_is_diverted() const { return home().target->lease->is_diverted(); }
  Range range() const { return range_; }
  // The Home's addresses for a part of the window.
  Span span_of(Range part) const;

  // Makes it shared or cached. False if that has to wait.
  bool connect();
  bool is_shared() const { return lease_ != nullptr; }
  bool is_dormant() const { return !lease_ && !session_; }
  const std::shared_ptr<CacheSession>& session() const { return session_; }
  // Begins to make it dormant.
  void leave();
  // Takes that back, if its pins have kept it shared.
  void stay() { leaves_when_unpinned_ = lease_ && lease_->is_diverted(); }
  // Follows its lease.
  void recall();
  // While it has pins, it stays shared.
  void pin(bool on);
  // It needs no lock.
  bool is_pinned() const { return pins_ != 0; }

  bool is_moving = false;
  // What CoherentWindow::mark() was after the Home last confirmed it.
  std::uint64_t confirmed = 0;

 private:
  void fill(Span span, const std::byte* data, bool writable) override;
  void protect(Span span, bool on) override;
  void drop(Span span) override;
  const std::byte* contents(std::uint64_t address) const override;
  std::byte* twin(Span span, bool is_new) override;
  void drop_twin(Span span) override;
  bool is_needed(Span span) override;
  void on_answer(Span span, bool poisoned) override;
  void on_end(const CacheSession::End& end) override;
  Deadline on_progress(Instant now) override;

  const Extent::Copy& home() const;
  Range place_of(Span span) const;
  bool show();
  void fail(Status status, Loss loss);
  void fail_with(const Lease& lease);

  CoherentWindow& window_;
  const std::size_t index_;
  const Range range_;
  // Set while this is counted in it.
  std::shared_ptr<Lease> lease_;
  std::atomic<std::uint32_t> pins_ = 0;
  bool leaves_when_unpinned_ = false;
  std::shared_ptr<CacheSession> session_;
  std::uint64_t counted_written_ = 0;
  // The Home has said that its pages can be shared, which they can once the other guests have left.
  Deadline awaits_sharing_until_;
  Deadline resolving_since_;
};

}  // namespace softub
