#pragma once

#include <csignal>
#include <mutex>

#include "device/window/pager.hpp"

namespace softub {

// How a Pager stops accesses. It has its pager's lock in every call but next() and stop(), and is
// given only pages that are in the state that the call starts from.
class PagingMechanism {
 public:
  virtual ~PagingMechanism() = default;

  // These make pages missing: ones that Area::forbid() has left, and ones with any other mapping.
  virtual void take(Range pages) = 0;
  virtual void take_back(Range pages) = 0;

  virtual void fill(Range pages, const std::byte* from, bool writable) = 0;
  virtual void protect(Range pages, bool on) = 0;
  virtual void drop(Range pages) = 0;
  virtual void wake(Range pages) = 0;
  virtual const std::byte* contents() const = 0;

  // The rest of these are for one that gets its faults as signals.
  // Something else has been mapped there.
  virtual void release(Range /*pages*/) {}
  // Gives present pages their protection, if that was lowered. Returns whether it was.
  virtual bool restore(Range /*pages*/, bool /*writable*/) { return false; }
  virtual void hold(Range /*pages*/, bool /*on*/) {}
  // In the signal handler: reports the fault, lets go of the lock, and sleeps. False if it cannot.
  virtual bool wait(const Pager::Fault& /*fault*/, const sigset_t& /*blocked*/,
                    std::unique_lock<std::mutex>& /*pager_lock*/) {
    return false;
  }

  // Waits for a fault. Empty after stop().
  virtual std::optional<Pager::Fault> next() = 0;
  virtual void stop() = 0;
};

// Null if userfaultfd is forbidden, or cannot protect pages from stores.
std::unique_ptr<PagingMechanism> page_by_userfaultfd(const Area& area);
// It needs the fault handler.
std::unique_ptr<PagingMechanism> page_by_protection(const Area& area);

}  // namespace softub
