#pragma once

#include "device/device.hpp"
#include "device/window/forwarding.hpp"
#include "device/window/layout.hpp"
#include "device/window/pager.hpp"

namespace softub {

// Remote memory at local addresses. Any thread may call it, without the device's lock.
//
// A failure is final. No call throws for it: they all do nothing from then on, and failure() tells.
// An access to a page that it does not hold then gets SIGBUS.
//
// Where its addresses outlast it, in a forked child or after retire(), their next touch opens an
// heir: a coherent window on the same memory, with a device of its own. With a Forwarding, a new
// heir follows each move, until that has a copy to show.
class Window : public std::enable_shared_from_this<Window> {
 public:
  // Called between the steps of a long call, with no lock held. It may throw to end the call.
  using Pause = std::function<void()>;
  // Memory that the device can use in place of some of the window's, for as long as `keep` lives.
  struct Loan {
    std::byte* data = nullptr;
    std::shared_ptr<void> keep;
  };
  struct Counters {
    template <typename Visit>
    void for_each(Visit visit) const {
      visit("faults", faults);
      visit("bytes_fetched", bytes_fetched);
      visit("bytes_written", bytes_written);
      visit("bytes_evicted", bytes_evicted);
      visit("resident", resident);
      visit("peak_resident", peak_resident);
    }

    std::uint64_t faults = 0;
    std::uint64_t bytes_fetched = 0;
    std::uint64_t bytes_written = 0;
    std::uint64_t bytes_evicted = 0;
    std::uint64_t resident = 0;
    std::uint64_t peak_resident = 0;
  };

  virtual ~Window();
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  // Where the remote bytes are in the area. Ranges given to the calls below lie within that.
  Range bytes() const { return layout_.bytes(); }
  const Area& area() const { return *area_; }
  bool inherited() const { return device_->inherited(); }

  // Sends the Home the bytes that were stored to, and no others.
  virtual void flush(Range range, const Pause& pause) = 0;
  // Later loads see the Home's bytes, except where this node has stored.
  virtual void invalidate(Range range, const Pause& pause) = 0;
  // Gives back the memory of a range that has been flushed.
  virtual void evict(Range range, const Pause& pause) = 0;
  // Throws Error::limit if the range does not fit under the cap.
  virtual void prefetch(Range range, bool writing, const Pause& pause) = 0;
  // Fails unless the range can still be reached. What was heard after a mark() counts as proof.
  virtual std::uint64_t mark() = 0;
  virtual void confirm(Range range, std::uint64_t mark, const Pause& pause) = 0;
  virtual std::optional<WindowFailure> failure() = 0;
  // Whether it failed or was closed with stores that may not have reached the Home.
  virtual bool has_lost_stores() = 0;
  virtual Counters counters() = 0;
  std::string describe(const WindowFailure& failure);

  // Serving a fault takes the device's lock, so a device must be given no memory that can fault.
  // It has no data if the window has failed.
  Loan lend(Range range, bool writing, const Pause& pause);
  // Keeps the range the Home's own pages while the result lives. Null if it is not that now.
  virtual std::shared_ptr<void> keep_shared(Range /*range*/) { return {}; }
  virtual bool can_fault(Range /*range*/) { return true; }

  // For each granule of the area, how many pages were in use since the last call. Counting the
  // Home's own pages costs the program faults.
  virtual std::vector<std::uint64_t> take_touches(bool sample_shared) = 0;

  // What to tell an access that cannot go on because a Home refuses it, or because of close().
  void explain_refusal(std::string cause);
  void explain_closing(std::string cause);

  // Lets go of the memory. What has not been flushed may be lost.
  virtual void close(const Pause& pause) = 0;
  // The same, but its addresses go on showing the memory.
  void retire(bool stays_writable, const Pause& pause);
  // Closes the heir, if it has one by now, and returns whether that lost stores.
  bool close_heir(const Pause& pause);
  // Before it has an heir. Windows on the same bytes may have the same one.
  std::shared_ptr<Forwarding> make_forwarding(bool has_room) const;
  void forward_by(std::shared_ptr<Forwarding> forwarding) { forwarding_ = std::move(forwarding); }
  // Has a retired one show its forwarding's copy now, and not from its heir's end on.
  void show_kept();
  // For a process that is exiting. Later faults wait, where they would be served or refused.
  void hold_accesses() { holds_accesses_ = true; }

 protected:
  // With `predecessor`, it takes over that one's area and pager. `address` is as for an Area.
  Window(std::shared_ptr<Device> device, std::vector<Extent> extents, Window* predecessor = nullptr,
         std::byte* address = nullptr);

  std::size_t granules() const { return (bytes().end - 1) / Decoder::granule + 1; }
  static void check_fits(Range pages, bool has_twins, std::uint64_t max_resident);

  virtual Loan lend_own(Range range, bool writing, const Pause& pause) = 0;
  // What the device changes in the copy is stored to the window when the loan ends. It is made in
  // steps, each after a `fetch` that returns true.
  Loan lend_copy(Range range, bool writing, std::uint64_t step,
                 const std::function<bool(Range)>& fetch);

  Pager& pager() const { return *pager_; }
  // On the pager's thread, with no lock held.
  virtual void on_fault(const Pager::Fault& fault) = 0;
  // For a window that has failed, or else has been closed.
  void refuse(const Pager::Fault& fault, const std::optional<WindowFailure>& failure);
  // The first thing that a destructor does.
  void stop_serving();

  std::shared_ptr<Device> device_;
  Layout layout_;
  std::shared_ptr<Area> area_;

 private:
  void serve(const Pager::Fault& fault);
  void serve_forwarded(const Pager::Fault& fault);
  std::vector<Extent> first_copies() const;
  void replace_heir(std::optional<std::vector<Extent>> extents);
  void refuse_finally(const Pager::Fault& fault, const std::optional<WindowFailure>& failure);
  bool is_being_filled(Range range);

  Pager* pager_;
  std::unique_ptr<Pager> own_pager_;
  std::atomic<bool> is_retired_ = false;
  std::atomic<bool> holds_accesses_ = false;
  // Not taken in a forked child, whose pager's thread alone uses what it guards.
  std::mutex heir_mutex_;
  bool heir_writes_ = false;
  std::shared_ptr<Window> heir_;
  std::shared_ptr<Forwarding> forwarding_;
  // The version that the heir was opened at, and since when it has been waiting for the next.
  std::uint64_t heir_version_ = 0;
  Deadline awaits_forwarding_since_;
  // An heir whose predecessor decides whether a failure is final.
  bool is_forwarded_ = false;

  // The starts and ends of the copies that the device may be filling, and the longest ever.
  std::mutex filling_mutex_;
  std::multimap<std::uint64_t, std::uint64_t> filling_;
  std::uint64_t longest_filling_ = 0;

  std::mutex causes_mutex_;
  std::string why_refused_ = "has revoked its ticket, freed the memory or given this process up";
  std::string why_closed_ = "it has been closed";
};

}  // namespace softub
