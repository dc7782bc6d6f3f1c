// Link retry: go-back-N, counted in flits. Blocks carry no sequence number, so both ends count.
#pragma once

#include "protocol/link/control_block.hpp"
#include "protocol/link/frame.hpp"

namespace softub {

// The sender's copies of what the far end has yet to acknowledge.
class RetryBuffer {
 public:
  explicit RetryBuffer(std::uint32_t depth) : depth_(depth) {}

  // One flit stays free, so that a pointer tells a full buffer from an empty one.
  std::uint32_t free_flits() const { return depth_ - 1 - stored_; }
  void store(const Frame& frame);
  // Each is false if the far end has lost count.
  bool acknowledge(std::uint32_t flits);
  bool rewind(const ControlBlock& request);

  bool replaying() const { return answer_ || next_ != nullptr; }
  std::optional<ControlBlock> take_answer() { return std::exchange(answer_, {}); }
  // The next copy to send again, if any.
  FramePtr replay();

 private:
  std::uint32_t depth_;
  FrameQueue frames_;
  const Frame* next_ = nullptr;
  std::uint32_t tail_ = 0;
  std::uint32_t stored_ = 0;
  // Of the oldest frame.
  std::uint32_t acknowledged_ = 0;
  std::optional<ControlBlock> answer_;
};

// The receiver's side: after a bad block it takes nothing until the replay that it asked for.
class RetryRequester {
 public:
  explicit RetryRequester(Duration timeout) : timeout_(timeout) {}

  bool accepts() const { return state_ == State::normal; }
  void count(std::uint32_t flits);
  // Returns whether this begins a retry.
  bool on_damage();
  void on_answer(const ControlBlock& answer);

  bool has_request() const { return state_ == State::request; }
  ControlBlock take_request(Instant now);
  void tick(Instant now);
  Deadline deadline() const { return state_ == State::wait ? Deadline(until_) : Deadline{}; }
  // Too many requests in a row have brought no good block.
  bool has_failed() const { return retrains_ >= max_retrains; }

  bool owes_acks() const { return unacknowledged_ >= far_depth / 4; }
  // Takes up to `most` flits, in whole grains.
  std::uint32_t take_acks(std::uint32_t grain, std::uint32_t most);

  // From the far end's Init block, before which nothing has been counted.
  std::uint32_t far_depth = UINT16_MAX;

 private:
  static constexpr std::uint8_t max_retries = 15;
  static constexpr std::uint8_t max_retrains = 4;
  static constexpr std::uint8_t max_doublings = 5;
  enum class State : std::uint8_t { normal, request, wait };

  Duration timeout_;
  // Only the latest request's answer counts, so the wait must grow to the real round trip.
  std::uint8_t doublings_ = 0;
  State state_ = State::normal;
  Instant until_;
  std::uint64_t received_ = 0;
  std::uint32_t unacknowledged_ = 0;
  std::uint8_t retries_ = 0;
  std::uint8_t retrains_ = 0;
};

}  // namespace softub
