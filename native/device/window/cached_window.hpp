#pragma once

#include <set>

#include "device/window/page_table.hpp"
#include "device/window/pager.hpp"
#include "device/window/runs.hpp"
#include "device/window/transfers.hpp"
#include "device/window/window.hpp"

namespace softub {

// A window whose pages are local copies.
//
// If it is paged, a page arrives protected, and gets a twin at the first store. Protecting it again
// makes stores wait while it is written back or evicted. Otherwise, as in virtual time, pages come
// only when asked for and have a twin from the start, and an access to any other is refused.
//
// Its lock is taken before the device's. So no thread may fault here while it holds either: whoever
// gives the device some of these pages must pin them.
class CachedWindow final : public Window {
 public:
  struct Options {
    bool paged = true;
    // Notes the first access that set_rights() does not allow.
    bool strict = false;
    // For pages and twins together.
    std::uint64_t max_resident = UINT64_MAX;
  };
  struct Right {
    Range range;
    bool writing = false;
  };
  struct Trespass {
    std::uint64_t at = 0;
    bool writing = false;
  };

  static std::shared_ptr<CachedWindow> open(std::shared_ptr<Device> device,
                                            std::vector<Extent> extents, const Options& options);
  CachedWindow(std::shared_ptr<Device> device, std::vector<Extent> extents, const Options& options);
  ~CachedWindow() override;

  void flush(Range range, const Pause& pause) override;
  // A part of the range that has every store that a flush would send. Empty if there are none.
  Range unflushed(Range range, const Pause& pause);
  void invalidate(Range range, const Pause& pause) override;
  void evict(Range range, const Pause& pause) override;
  // Undoes the stores that were not flushed.
  void revert(Range range);
  // Throws Error::limit if the range does not fit under the cap, as pin() does.
  void prefetch(Range range, bool writing, const Pause& pause) override;
  // Prefetches it, and keeps it so for as long as the result lives.
  std::shared_ptr<void> pin(Range range, bool writing, const Pause& pause);

  std::uint64_t mark() override { return transfers_.mark(); }
  void confirm(Range range, std::uint64_t mark, const Pause& pause) override;
  std::optional<WindowFailure> failure() override;
  void set_rights(std::vector<Right> rights);
  // An access without the right in a strict window.
  std::optional<Trespass> take_trespass();
  bool has_lost_stores() override;
  Counters counters() override;

  // Between these, this node changes nothing in the extent's memory, so that it can be copied. The
  // second points the extent at the copy if there is one.
  void begin_move(std::size_t index, const Pause& pause);
  void end_move(std::size_t index, std::optional<Extent> moved);
  std::vector<std::uint64_t> take_touches(bool sample_shared) override;
  // The TPG numbers of the copies that it has given up on.
  std::vector<std::uint32_t> lost();
  void close(const Pause& pause) override;

 private:
  using Kind = PageTable::Kind;
  using enum PageTable::State;
  // The most that is done between two chances for other threads.
  static constexpr std::uint64_t step_size = 8 << 20;

  // Calls and their lock: cached_window.cpp.
  // Runs `action` with the lock, unless the window has ended. If it throws, the window fails.
  bool locked(const std::function<void()>& action);
  void in_steps(Range range, bool only_resident, const Pause& pause,
                const std::function<void(Range)>& action);
  void fail(const WindowFailure& failure);
  Loan lend_own(Range range, bool writing, const Pause& pause) override;

  // Faults: cached_window_faults.cpp.
  void on_fault(const Pager::Fault& fault) override;
  void take_fault(const Pager::Fault& fault);
  Range look_ahead(std::uint64_t page, Kind done, Kind wanted, Range within) const;
  Range allowed_around(std::uint64_t page, bool writing);
  // Whether other nodes may have stored there since the pages came, with the program none the
  // wiser.
  bool may_be_stale(Range pages) const;

  // Moving pages in and out, with the lock: cached_window_pages.cpp.
  void load(Range pages, bool writing, Range keep);
  void install(Range pages, const std::byte* data, bool writing);
  void make_twins(Range pages);
  void drop_stale(Range pages);
  void drop_unused_twins();
  bool is_unchanged(Range range) const;
  void write_back(std::span<const Range> ranges);
  void refresh(Range pages);
  void drop(Range pages);
  void make_room(std::uint64_t needed, Range keep);
  void touch(Range range);
  bool is_moving(std::uint64_t at) const { return moving_.contains(layout_.index_at(at)); }

  const Options options_;
  Area twins_;
  Transfers transfers_;

  DeviceMutex mutex_;
  PageTable table_;
  // The pages that got twins ahead of any store, since the last flush.
  Runs<bool> twinned_ahead_{area().all(), false};
  std::set<std::size_t> moving_;
  std::vector<Right> rights_;
  std::optional<Trespass> trespass_;
  std::optional<WindowFailure> failure_;
  bool has_lost_stores_ = false;
  bool closed_ = false;
  Counters counters_;
  std::map<std::uint64_t, std::uint64_t> touches_;

  // Pins end here, so that ending one never waits for the network.
  std::mutex unpinned_mutex_;
  std::vector<Range> unpinned_;
};

}  // namespace softub
