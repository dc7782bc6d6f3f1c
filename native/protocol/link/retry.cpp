#include "protocol/link/retry.hpp"

#include <algorithm>

namespace softub {

void RetryBuffer::store(const Frame& frame) {
  stored_ += frame.flits;
  frames_.push(frame.pool->copy(frame));
}

bool RetryBuffer::acknowledge(std::uint32_t flits) {
  acknowledged_ += flits;
  if (acknowledged_ > stored_) return false;
  while (!frames_.empty() && acknowledged_ >= frames_.front()->flits) {
    if (next_ == frames_.front()) next_ = next_->next;
    const std::uint32_t freed = frames_.pop()->flits;
    acknowledged_ -= freed;
    stored_ -= freed;
    tail_ = (tail_ + freed) % depth_;
  }
  return true;
}

bool RetryBuffer::rewind(const ControlBlock& request) {
  std::uint32_t pointer = tail_;
  for (next_ = frames_.front(); next_ != nullptr && pointer != request.pointer;) {
    pointer = (pointer + next_->flits) % depth_;
    next_ = next_->next;
  }
  answer_ = {.kind = ControlBlock::retry_ack,
             .pointer = request.pointer,
             .write_pointer = static_cast<std::uint16_t>((tail_ + stored_) % depth_),
             .free_flits = static_cast<std::uint16_t>(free_flits()),
             .retries = request.retries};
  return pointer == request.pointer;
}

FramePtr RetryBuffer::replay() {
  if (next_ == nullptr) return {};
  const Frame& frame = *std::exchange(next_, next_->next);
  return frame.pool->copy(frame);
}

void RetryRequester::count(std::uint32_t flits) {
  received_ += flits;
  unacknowledged_ += flits;
  retries_ = retrains_ = 0;
}

bool RetryRequester::on_damage() {
  if (!accepts()) return false;
  state_ = State::request;
  return true;
}

// An earlier request may be answered too, and the replay after that answer is cut short.
void RetryRequester::on_answer(const ControlBlock& answer) {
  if (state_ != State::wait || answer.retries != retries_) return;
  state_ = State::normal;
  if (doublings_ != 0) --doublings_;
  // Nothing was missing, so the link has shown that it works.
  if (answer.pointer == answer.write_pointer) retries_ = retrains_ = 0;
}

ControlBlock RetryRequester::take_request(Instant now) {
  if (++retries_ >= max_retries) {
    retries_ = 0;
    ++retrains_;
  }
  state_ = State::wait;
  until_ = now + timeout_ * (1 << doublings_);
  return {.kind = ControlBlock::retry_request,
          .pointer = static_cast<std::uint16_t>(received_ % far_depth),
          .retries = retries_,
          .retrains = retrains_};
}

void RetryRequester::tick(Instant now) {
  if (!is_due(deadline(), now)) return;
  state_ = State::request;
  if (doublings_ < max_doublings) ++doublings_;
}

std::uint32_t RetryRequester::take_acks(std::uint32_t grain, std::uint32_t most) {
  const std::uint32_t flits = std::min(unacknowledged_, most) / grain * grain;
  unacknowledged_ -= flits;
  return flits;
}

}  // namespace softub
