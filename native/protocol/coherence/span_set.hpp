#pragma once

#include <map>
#include <vector>

#include "protocol/base/span.hpp"

namespace softub {

// A set of addresses, kept as runs that do not touch.
class SpanSet {
 public:
  void add(Span span);
  // Adds the part of `other` that lies in `span`.
  void add(const SpanSet& other, Span span);
  void remove(Span span);

  bool empty() const { return size_ == 0; }
  std::uint64_t size() const { return size_; }
  // The first run in `span`, or the first gap, cut to it. Empty if there is none.
  Span first_in(Span span) const;
  Span first_gap_in(Span span) const;
  bool overlaps(Span span) const { return !first_in(span).empty(); }
  bool contains(Span span) const { return first_gap_in(span).empty(); }
  std::vector<Span> runs_in(Span span) const;
  std::vector<Span> gaps_in(Span span) const;

 private:
  // The start of each run, by its end.
  std::map<std::uint64_t, std::uint64_t> starts_;
  std::uint64_t size_ = 0;
};

}  // namespace softub
