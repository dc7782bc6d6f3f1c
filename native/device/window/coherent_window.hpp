#pragma once

#include <deque>
#include <set>

#include "device/window/page_table.hpp"
#include "device/window/read_ahead.hpp"
#include "device/window/stripe.hpp"
#include "device/window/waiters.hpp"
#include "device/window/window.hpp"

namespace softub {

// A window that sees one memory with every other. Each extent is a Stripe, and all their state is
// under the device's lock, so whichever thread drives the device answers the Home's recalls.
class CoherentWindow final : public Window, Recallable, Task {
 public:
  struct Options {
    bool writable = false;
    // Whether to map the Home's own pages where that can be done.
    bool shares = true;
    // For pages and twins together.
    std::uint64_t max_resident = UINT64_MAX;
    // What a store is told, unless it is writable.
    const char* why_read_only = "its ticket is read-only";
    // Where to put it, as for an Area.
    std::byte* address = nullptr;
  };

  // Why the extent's own pages cannot be mapped, or null.
  static const char* obstacle(Device& device, const Extent& extent);

  // With `predecessor`, it takes over that one's addresses.
  static std::shared_ptr<CoherentWindow> open(std::shared_ptr<Device> device,
                                              std::vector<Extent> extents, const Options& options,
                                              Window* predecessor = nullptr);
  CoherentWindow(std::shared_ptr<Device> device, std::vector<Extent> extents,
                 const Options& options, Window* predecessor);
  ~CoherentWindow() override;

  void flush(Range range, const Pause& pause) override;
  void invalidate(Range range, const Pause& pause) override;
  void evict(Range range, const Pause& pause) override { invalidate(range, pause); }
  void prefetch(Range range, bool writing, const Pause& pause) override;
  std::shared_ptr<void> keep_shared(Range range) override;
  bool can_fault(Range range) override;
  // Whether every extent shows the Home's own pages, or would at its next touch.
  bool is_shared();

  std::uint64_t mark() override { return answers_; }
  void confirm(Range range, std::uint64_t mark, const Pause& pause) override;
  std::optional<WindowFailure> failure() override;
  bool has_lost_stores() override;
  Counters counters() override;

  // Throws unless the extent could move there now.
  void check_move(std::size_t index, const Extent& successor) const;
  // Between these it holds none of the extent's pages, and accesses to them wait. See Follower.
  void begin_move(std::size_t index, const Pause& pause);
  void end_move(std::size_t index, std::optional<Extent> moved);
  std::vector<std::uint64_t> take_touches(bool sample_shared) override;
  void close(const Pause& pause) override;
  // Makes it fail.
  void abort(const char* why);

 private:
  friend class Stripe;
  // The most that one scan or prefetch has on its way.
  static constexpr std::uint64_t longest_reach = 8 << 20;

  Loan lend_own(Range range, bool writing, const Pause& pause) override;
  void on_fault(const Pager::Fault& fault) override;
  void recall() override;
  // Serves the faults that found their stripe between two states.
  void advance(Guard& guard) override;

  // The rest need the device's lock.
  bool has_ended() const { return closed_ || failure_; }
  Stripe& stripe_at(std::uint64_t at) { return stripes_[layout_.index_at(at)]; }
  std::vector<Stripe*> stripes_in(Range range);
  void take_fault(const Pager::Fault& fault);
  void want(Range pages, bool writing, bool backward, Range keep);
  // What the pages on their way will take of the cap, if there is one.
  std::uint64_t expected() const;
  void make_room(std::uint64_t needed, Range keep);
  Deadline update_waiters(Instant now);
  // Sends what the calls before it have queued.
  void push(Guard& guard);
  // False if the window has ended first.
  bool wait(Guard& guard, const std::function<bool()>& done, const Pause& pause);
  bool connect(Guard& guard, Stripe& stripe, const Pause& pause);
  void give_up(Guard& guard, std::span<const Range> ranges, Notice::Right keep, const Pause& pause);
  void fetch(Range pages, bool writing, bool keeps, const Pause& pause);
  void fail(const WindowFailure& failure);
  void let_go();
  std::string describe_poison() const;

  const Options options_;
  const std::uint64_t reach_;
  std::deque<Stripe> stripes_;
  std::set<std::shared_ptr<UserLink>> links_;
  Area twins_{bytes().end};
  std::deque<std::uint64_t> spare_twins_;
  ReadAhead read_ahead_;
  Waiters waiters_;
  std::vector<Pager::Fault> put_off_;
  // For the cap and the counters.
  PageTable table_;
  Counters counters_;
  std::map<std::uint64_t, std::uint64_t> touches_;
  // Counts the confirmations that it has had.
  std::atomic<std::uint64_t> answers_ = 0;
  // The latest piece that was refused as poisoned, and how many have been.
  Range poisoned_;
  std::uint64_t poisonings_ = 0;
  std::optional<WindowFailure> failure_;
  bool has_lost_stores_ = false;
  bool closed_ = false;
};

}  // namespace softub
