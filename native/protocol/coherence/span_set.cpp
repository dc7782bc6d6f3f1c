#include "protocol/coherence/span_set.hpp"

namespace softub {

void SpanSet::add(Span span) {
  if (span.empty()) return;
  std::uint64_t begin = span.address;
  std::uint64_t end = span.end();
  auto next = starts_.lower_bound(begin);
  for (; next != starts_.end() && next->second <= end; next = starts_.erase(next)) {
    size_ -= next->first - next->second;
    begin = std::min(begin, next->second);
    end = std::max(end, next->first);
  }
  starts_.emplace_hint(next, end, begin);
  size_ += end - begin;
}

void SpanSet::add(const SpanSet& other, Span span) {
  for (const Span run : other.runs_in(span)) add(run);
}

void SpanSet::remove(Span span) {
  if (span.empty()) return;
  auto next = starts_.upper_bound(span.address);
  while (next != starts_.end() && next->second < span.end()) {
    const Span run = Span::between(next->second, next->first);
    size_ -= (run & span).size;
    if (run.address < span.address) starts_.emplace_hint(next, span.address, run.address);
    if (span.end() < run.end()) {
      next->second = span.end();
      return;
    }
    next = starts_.erase(next);
  }
}

Span SpanSet::first_in(Span span) const {
  const auto next = starts_.upper_bound(span.address);
  return next != starts_.end() ? Span::between(next->second, next->first) & span : Span{};
}

Span SpanSet::first_gap_in(Span span) const {
  Span run = first_in(span);
  if (!run.empty() && run.address == span.address) {
    span = Span::between(run.end(), span.end());
    run = first_in(span);
  }
  return run.empty() ? span : Span::between(span.address, run.address);
}

std::vector<Span> SpanSet::runs_in(Span span) const {
  std::vector<Span> found;
  for (Span run; !(run = first_in(span)).empty(); span = Span::between(run.end(), span.end())) {
    found.push_back(run);
  }
  return found;
}

std::vector<Span> SpanSet::gaps_in(Span span) const {
  std::vector<Span> found;
  for (Span gap; !(gap = first_gap_in(span)).empty(); span = Span::between(gap.end(), span.end())) {
    found.push_back(gap);
  }
  return found;
}

}  // namespace softub
