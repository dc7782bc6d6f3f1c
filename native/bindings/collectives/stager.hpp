// Copying data to where another core will read it.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace softub::python {

// Chooses between plain and streaming stores, by timing a few of each now and then.
//
// Plain stores win between cores that share a cache. Between others they must first take each line
// back from its reader, which can be four times slower. Nothing tells a virtual machine which of
// the two it has, and its host may change that at any time.
class Stager {
 public:
  // Calls copy(streams). clock() gives the time as a number.
  template <typename Copy, typename Clock>
  void stage(std::uint64_t size, Copy copy, Clock clock) {
    if (size < shortest_timed) return copy(false);
    const std::uint8_t turn = turn_++;
    if (turn == 0) costs_ = {INFINITY, INFINITY};
    if (turn >= trials) return copy(costs_[0] > penalty * costs_[1]);
    // Sources are cold and warm in turn or in runs, and each way gets both.
    const bool streams = turn % 4 == 1 || turn % 4 == 2;
    const auto started = clock();
    copy(streams);
    double& least = costs_[streams ? 1 : 0];
    least = std::min(least, static_cast<double>(clock() - started) / static_cast<double>(size));
  }

 private:
  // Shorter copies are too quick to time, and for the way they are made to matter.
  static constexpr std::uint64_t shortest_timed = 32 << 10;
  static constexpr std::uint8_t trials = 8;
  // A reader pays for streamed data too, since it must fetch them from memory.
  static constexpr double penalty = 1.5;

  // Trials begin whenever it wraps.
  std::uint8_t turn_ = 0;
  // The least time that a byte took in the latest trials, plain and streamed. The least, since a
  // page fault or another process can slow any one of them.
  std::array<double, 2> costs_{};
};

}  // namespace softub::python
