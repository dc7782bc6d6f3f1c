#include "device/queues/completion_queue.hpp"

#include "device/queues/jetty.hpp"

namespace softub {
namespace {

bool is_urgent(const Completion& c) { return c.solicited || c.status != Status::success; }

}  // namespace

CompletionQueue::CompletionQueue(Device& device, std::uint32_t depth)
    : device_(device), depth_(depth), moderation_period_(device.tunables.moderation) {}

void CompletionQueue::push(const Completion& completion) {
  if (completions_.size() >= depth_) {
    if (!std::exchange(overflowed_, true)) identity.raise(EventType::jfc_error);
    // Nobody will poll it, so its Jetty would be that much shallower for good.
    if (completion.jetty != nullptr) completion.jetty->free_slots(completion.slots);
  } else {
    completions_.push_back(completion);
    urgent_ += is_urgent(completion) ? 1 : 0;
    consider_event();
    if (listener != nullptr) device_.tasks().schedule(*listener);
  }
  device_.driver().notify();
}

std::size_t CompletionQueue::poll(Guard& guard, std::span<Completion> out) {
  if (completions_.empty()) device_.driver().poll(guard);
  return take(out);
}

std::size_t CompletionQueue::take(std::span<Completion> out) {
  std::size_t count = 0;
  for (; count < out.size() && !completions_.empty(); ++count) {
    const Completion& completion = out[count] = completions_.pop_front();
    urgent_ -= is_urgent(completion) ? 1 : 0;
    if (completion.jetty != nullptr) completion.jetty->free_slots(completion.slots);
  }
  if (completions_.empty()) overflowed_ = false;
  return count;
}

void CompletionQueue::purge(std::uint32_t local_id, bool is_receive) {
  completions_.erase_if([&](const Completion& c) {
    const bool unwanted = c.local_id == local_id && c.is_receive == is_receive;
    urgent_ -= unwanted && is_urgent(c) ? 1 : 0;
    return unwanted;
  });
}

void CompletionQueue::arm(std::uint32_t count, bool solicited_only) {
  armed_for_ = count;
  solicited_only_ = solicited_only;
  consider_event();
  if (armed_for_ != 0) device_.driver().hand_over();
}

void CompletionQueue::moderate(std::uint32_t count, Duration period) {
  moderation_count_ = count;
  moderation_period_ =
      count == 0 && period == Duration::zero() ? device_.tunables.moderation : period;
  held_until_.reset();
  consider_event();
}

void CompletionQueue::consider_event() {
  if (armed_for_ == 0 || counted() < armed_for_) {
    held_until_.reset();
    return;
  }
  const bool enough = moderation_count_ != 0 && counted() >= moderation_count_;
  const bool unmoderated = moderation_count_ == 0 && moderation_period_ == Duration::zero();
  if (enough || unmoderated) {
    fire();
  } else if (moderation_period_ != Duration::zero()) {
    const Instant now = device_.driver().now();
    if (is_due(held_until_, now)) {
      fire();
      return;
    }
    const bool first = !held_until_;
    held_until_ = held_until_.value_or(now + moderation_period_);
    device_.tasks().park(*this, *held_until_);
    if (first) device_.driver().hand_over();
  }
}

void CompletionQueue::fire() {
  held_until_.reset();
  if (std::exchange(armed_for_, 0) == 0 || !channel) return;
  ++device_.endpoint().counters.completion_events;
  if (fired_on_ != channel.get() || !channel->contains(this)) channel->push(this);
  fired_on_ = channel.get();
  device_.driver().notify();
}

CompletionQueue* CompletionQueue::next_event(EventChannel& channel) {
  while (const auto fired = channel.pop()) {
    CompletionQueue& queue = **fired;
    queue.fired_on_ = nullptr;
    if (queue.size() != 0) return &queue;
    queue.armed_for_ = 1;
  }
  return nullptr;
}

void CompletionQueue::close() {
  device_.tasks().cancel(*this);
  if (channel) channel->erase_if([&](const CompletionQueue* queue) { return queue == this; });
  channel.reset();
}

}  // namespace softub
