#pragma once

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

  // Waits for a fault. Empty after stop().
  virtual std::optional<Pager::Fault> next() = 0;
  virtual void stop() = 0;
};

// Null if userfaultfd is forbidden, or cannot protect pages from stores.
std::unique_ptr<PagingMechanism> page_by_userfaultfd(const Area& area);

}  // namespace softub
