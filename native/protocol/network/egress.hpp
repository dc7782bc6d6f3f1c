// What waits for one output port, and whose turn it is.
#pragma once

#include "protocol/link/frame.hpp"
#include "protocol/link/lanes.hpp"

namespace softub {

// One virtual lane's packets. Each source has a queue, and the sources take turns by packet.
class LaneQueue {
 public:
  explicit LaneQueue(std::uint32_t first_source = 0) : next_source_(first_source) {}

  bool empty() const { return bytes_ == 0; }
  std::uint64_t bytes() const { return bytes_; }

  void push(std::uint32_t source, FramePtr frame);
  // Null when the round is over. The call after that starts the next.
  FramePtr pop_in_turn();
  // Each source's packets stay in order.
  void drain_into(FrameQueue& out);

  void expect() const { prefetch<2 * cache_line>(inputs_.data()); }
  const Frame* likely_next();

  // The turns that the node's own channels have left, after the sources' round.
  std::uint32_t local_turns = 0;

 private:
  struct Input {
    std::uint32_t source = 0;
    FrameQueue frames;
  };

  std::span<Input> inputs() { return only_.frames.empty() ? inputs_ : std::span(&only_, 1); }

  std::uint32_t next_source_ = 0;
  std::uint64_t bytes_ = 0;
  // Most often there is one source at most, and then it is kept here.
  Input only_;
  // Otherwise they are in order of source, and none is empty.
  std::vector<Input> inputs_;
};

// The lanes of one class of service take turns.
struct Scheduling {
  std::uint8_t layers = 1;
  // Without it, the lowest class always wins.
  bool weighted = false;
  // The bytes that each class may send in its turn.
  std::array<std::uint32_t, virtual_lanes> quantum{};
};

// Strict priority or DWRR. A class may overdraw its turn by one packet, and repays that in the
// next.
class LaneScheduler {
 public:
  std::uint8_t pick(LaneSet eligible, const Scheduling& rules);
  void charge(std::uint32_t bytes, const Scheduling& rules) {
    if (rules.weighted) deficits_[class_] -= bytes;
  }
  // For turns that take a round each, with one lane to a class.
  std::uint8_t begin_turn(LaneSet eligible, const Scheduling& rules);
  bool has_turn() const { return deficits_[class_] > 0; }

 private:
  std::uint8_t class_ = 0;
  std::array<std::uint8_t, virtual_lanes> last_lanes_{};
  std::array<std::int64_t, virtual_lanes> deficits_{};
};

}  // namespace softub
