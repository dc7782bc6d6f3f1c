#include "device/completion_queue.hpp"

#include "device/jetty.hpp"

namespace softub {

void CompletionQueue::push(const Completion& completion) {
  if (completions_.size() >= depth_) return;
  completions_.push_back(completion);
  if (completions_.size() >= armed_for_) fire();
  device_.driver().notify();
}

std::size_t CompletionQueue::poll(Guard& guard, std::span<Completion> out) {
  if (completions_.empty()) device_.driver().poll(guard);
  return take(out);
}

std::size_t CompletionQueue::take(std::span<Completion> out) {
  std::size_t count = 0;
  for (; count < out.size() && !completions_.empty(); ++count) {
    out[count] = completions_.pop_front();
    if (out[count].jetty != nullptr) out[count].jetty->free_slots(out[count].slots);
  }
  return count;
}

void CompletionQueue::arm(std::uint32_t count) {
  armed_for_ = count;
  if (completions_.size() >= count) {
    fire();
  } else {
    device_.driver().hand_over();
  }
}

void CompletionQueue::fire() {
  if (std::exchange(armed_for_, 0) != 0 && channel) channel->push(this);
}

void CompletionQueue::purge(std::uint32_t local_id, bool is_receive) {
  completions_.erase_if(
      [&](const Completion& c) { return c.local_id == local_id && c.is_receive == is_receive; });
}

}  // namespace softub
