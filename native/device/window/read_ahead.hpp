#pragma once

#include "device/window/pages.hpp"

namespace softub {

// Tells scans from stray accesses, by the order of faults alone. What a node happens to hold next
// to a fault says nothing: taking pages on that ground would steal a neighbour's share for ever.
class ReadAhead {
 public:
  struct Advice {
    // To ask for beside the page.
    Range pages;
    bool backward = false;
    // A scan is faster than the network, so it sleeps until this page has come too.
    std::uint64_t wake_with = 0;
  };

  explicit ReadAhead(std::uint64_t longest) : longest_(longest) {}

  Advice on_fault(std::uint64_t page, bool writing);
  // What was asked for ahead of stores, and so may be writable for no reason. It forgets them.
  std::vector<Range> take_write_ahead();

 private:
  struct Scan {
    std::uint64_t last = 0;
    // Counted from `last`, in its direction, which is open while `length` is 0.
    std::uint64_t ahead = 0;
    std::uint64_t length = 0;
    bool writing = false;
    bool backward = false;
    bool is_reported = false;

    Range pages_ahead() const;
  };

  const std::uint64_t longest_;
  // The latest first.
  std::vector<Scan> scans_;
};

}  // namespace softub
