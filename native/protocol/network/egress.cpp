#include "protocol/network/egress.hpp"

namespace softub {

void LaneQueue::push(std::uint32_t source, FramePtr frame) {
  auto input = std::ranges::lower_bound(inputs_, source, {}, &Input::source);
  if (input == inputs_.end() || input->source != source)
    input = inputs_.insert(input, {source, {}});
  bytes_ += frame->size;
  input->frames.push(std::move(frame));
}

FramePtr LaneQueue::pop_in_turn() {
  const auto input = std::ranges::lower_bound(inputs_, next_source_, {}, &Input::source);
  if (input == inputs_.end()) {
    next_source_ = 0;
    return {};
  }
  next_source_ = input->source + 1;
  FramePtr frame = input->frames.pop();
  bytes_ -= frame->size;
  if (input->frames.empty()) inputs_.erase(input);
  return frame;
}

void LaneQueue::drain_into(FrameQueue& out) {
  for (Input& input : inputs_) {
    while (!input.frames.empty()) out.push(input.frames.pop());
  }
  inputs_.clear();
  bytes_ = 0;
}

std::uint8_t LaneScheduler::pick(LaneSet eligible, const Scheduling& rules) {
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
