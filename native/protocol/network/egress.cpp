#include "protocol/network/egress.hpp"

namespace softub {
namespace {

// std::lower_bound, with no branch to mispredict.
template <typename Input>
auto place_of(std::span<Input> inputs, std::uint32_t source) {
  auto first = inputs.begin();
  std::size_t size = inputs.size();
  for (; size > 1; size -= size / 2) first += first[size / 2 - 1].source < source ? size / 2 : 0;
  return first + (size == 1 && first->source < source ? 1 : 0);
}

}  // namespace

void LaneQueue::push(std::uint32_t source, FramePtr frame) {
  if (empty()) only_.source = source;
  bytes_ += frame->size;
  if (inputs_.empty() && only_.source == source) {
    only_.frames.push(std::move(frame));
    return;
  }
  if (!only_.frames.empty()) inputs_.push_back(std::move(only_));
  const std::span all(inputs_);
  auto input = inputs_.begin() + (place_of(all, source) - all.begin());
  if (input == inputs_.end() || input->source != source)
    input = inputs_.insert(input, {source, {}});
  input->frames.push(std::move(frame));
}

const Frame* LaneQueue::likely_next() {
  if (empty()) return nullptr;
  const auto input = place_of(inputs(), next_source_);
  return (input != inputs().end() ? *input : inputs().front()).frames.front();
}

FramePtr LaneQueue::pop_in_turn() {
  const std::span<Input> all = inputs();
  const auto input = place_of(all, next_source_);
  if (input == all.end()) {
    next_source_ = 0;
    return {};
  }
  next_source_ = input->source + 1;
  FramePtr frame = input->frames.pop();
  bytes_ -= frame->size;
  if (input->frames.empty() && !inputs_.empty())
    inputs_.erase(inputs_.begin() + (input - all.begin()));
  return frame;
}

void LaneQueue::drain_into(FrameQueue& out) {
  for (Input& input : inputs()) {
    while (!input.frames.empty()) out.push(input.frames.pop());
  }
  inputs_.clear();
  bytes_ = 0;
}

std::uint8_t LaneScheduler::begin_turn(LaneSet eligible, const Scheduling& rules) {
  class_ = next_lane(eligible, class_);
  deficits_[class_] = std::min<std::int64_t>(deficits_[class_], 0);
  deficits_[class_] += std::max(rules.quantum[class_], 1U);
  return class_;
}

std::uint8_t LaneScheduler::pick(LaneSet eligible, const Scheduling& rules) {
  if (!rules.weighted && rules.layers == 1) return std::countr_zero(eligible);
  const auto eligible_in = [&](std::uint32_t number) -> LaneSet {
    return eligible & ((1U << rules.layers) - 1) << number * rules.layers;
  };
  if (!rules.weighted) class_ = std::countr_zero(eligible) / rules.layers;
  while (rules.weighted && (eligible_in(class_) == 0 || deficits_[class_] <= 0)) {
    // A class that has nothing to send saves nothing up.
    deficits_[class_] = std::min<std::int64_t>(deficits_[class_], 0);
    const std::uint32_t last_of_class = std::min((class_ + 1U) * rules.layers, virtual_lanes) - 1;
    class_ = next_lane(eligible, last_of_class) / rules.layers;
    deficits_[class_] += std::max(rules.quantum[class_], 1U);
  }
  return last_lanes_[class_] = next_lane(eligible_in(class_), last_lanes_[class_]);
}

}  // namespace softub
