#pragma once

#include <set>

#include "device/direct/lease.hpp"
#include "device/window/window.hpp"

namespace softub {

// A window onto the Home's own pages. To the Home it is a copy that goes on and on: revoking waits
// until this has put other memory in their place.
class SharedWindow final : public Window, Recallable {
 public:
  // Null if the extent can be mapped.
  static const char* obstacle(Device& device, const Extent& extent);

  static std::shared_ptr<SharedWindow> open(std::shared_ptr<Device> device,
                                            std::vector<Extent> extents, bool writable);
  SharedWindow(std::shared_ptr<Device> device, std::vector<Extent> extents, bool writable);
  ~SharedWindow() override { close(); }

  void prefetch(Range range, bool writing, const Pause& pause) override;
  void confirm(Range /*range*/, std::uint64_t /*mark*/) override { recall(); }
  std::optional<WindowFailure> failure() override;
  // Throws NoUserfaultfd if stores cannot be held off.
  void begin_move(std::size_t index, bool quiet) override;
  // The new extent must have no obstacle.
  void end_move(std::size_t index, std::optional<Extent> moved) override;
  std::vector<std::uint64_t> take_touches() override;
  void close() override;

 private:
  struct Stripe {
    // Set while this window is counted in it.
    std::shared_ptr<Lease> lease;
    // While it moves, its addresses hold a private copy, and this is what that began as.
    std::unique_ptr<Area> twin;
  };

  void recall() override;
  // Has the extent's link call recall().
  std::shared_ptr<Lease> listen(const Extent& extent);

  // These need the lock.
  bool ended() const { return closed_ || failure_; }
  void show(std::size_t index, const std::shared_ptr<Lease>& lease);
  void fail(std::size_t index, const Lease& lease);
  void let_go();

  const bool writable_;
  // Under the device's lock.
  std::set<std::shared_ptr<UserLink>> links_;
  // Taken after the device's lock, if both are.
  std::mutex mutex_;
  std::vector<Stripe> stripes_;
  std::optional<WindowFailure> failure_;
  bool closed_ = false;
};

}  // namespace softub
