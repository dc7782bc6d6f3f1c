#pragma once

#include <map>
#include <vector>

#include "device/window/pages.hpp"

namespace softub {

// A value for each byte of a range that starts at 0, kept as runs of equal ones.
template <typename Value>
class Runs {
 public:
  struct Run {
    Range range;
    Value value;
  };

  Runs(Range all, Value value) : end_(all.end), starts_{{0, value}} {}

  std::size_t size() const { return starts_.size(); }

  Run at(std::uint64_t place) const {
    const auto next = starts_.upper_bound(place);
    const auto& [begin, value] = *std::prev(next);
    return {{begin, next != starts_.end() ? next->first : end_}, value};
  }

  // Cut to the range. It is a copy, so set() may be called while going through it.
  std::vector<Run> in(Range range) const {
    std::vector<Run> found;
    for (range.end = std::min(range.end, end_); !range.empty();) {
      const Run run = at(range.begin);
      found.push_back({run.range & range, run.value});
      range.begin = run.range.end;
    }
    return found;
  }

  void set(Range range, Value value) {
    if (range.empty()) return;
    auto after = starts_.end();
    if (range.end < end_) after = starts_.try_emplace(range.end, at(range.end).value).first;
    const auto first = starts_.insert_or_assign(range.begin, value).first;
    if (after != starts_.end() && after->second == value) ++after;
    const bool joins = first != starts_.begin() && std::prev(first)->second == value;
    starts_.erase(joins ? first : std::next(first), after);
  }

 private:
  std::uint64_t end_;
  std::map<std::uint64_t, Value> starts_;
};

}  // namespace softub
