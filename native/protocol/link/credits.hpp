// Credit flow control, in cells.
#pragma once

#include <algorithm>
#include <array>

#include "protocol/link/control_block.hpp"

namespace softub {

// What the sender may still send. A lane is open while it can pay for the largest packet, so a
// port can ask a channel for its next packet without knowing the size.
class Credits {
 public:
  Credits() = default;
  explicit Credits(std::uint32_t largest) : largest_(static_cast<std::int32_t>(largest)) {}

  // Pools what each lane has beyond `reserve`, and `more`.
  void share(std::uint32_t reserve, std::uint32_t more) {
    pool_ = static_cast<std::int32_t>(more);
    reserve_ = std::min(own_[0], static_cast<std::int32_t>(reserve));
    for (const std::int32_t own : own_) pool_ += own - reserve_;
    own_.fill(reserve_);
  }

  LaneSet open() const { return pool_ >= largest_ ? all_lanes : open_; }
  std::uint32_t available(std::uint8_t vl) const { return own_[vl] + pool_; }

  void pay(std::uint8_t vl, std::uint32_t cells) {
    const std::int32_t pooled = std::min(pool_, static_cast<std::int32_t>(cells));
    pool_ -= pooled;
    set(vl, own_[vl] + pooled - static_cast<std::int32_t>(cells));
  }

  void add(std::uint8_t vl, std::uint32_t cells) {
    const std::int32_t total = own_[vl] + static_cast<std::int32_t>(cells);
    set(vl, std::min(total, reserve_));
    pool_ += total - own_[vl];
  }

 private:
  void set(std::uint8_t vl, std::int32_t cells) {
    own_[vl] = cells;
    open_ = cells >= largest_ ? open_ | lane_bit(vl) : open_ & ~lane_bit(vl);
  }

  std::array<std::int32_t, virtual_lanes> own_{};
  std::int32_t pool_ = 0;
  std::int32_t reserve_ = INT32_MAX;
  std::int32_t largest_ = 0;
  LaneSet open_ = 0;
};

// What the receiver has freed and not yet returned.
class Debts {
 public:
  Debts() = default;
  Debts(std::uint32_t threshold, std::uint32_t data_grain)
      : threshold_(threshold), data_grain_(data_grain) {}

  std::uint32_t data_grain() const { return data_grain_; }

  void add(std::uint8_t vl, std::uint32_t cells) { set(vl, owed_[vl] + cells); }
  // Whether some lane cannot wait for packets to take its credit back.
  bool pressing() const { return pressing_ != 0; }

  // Returns a data grain with a packet. The lanes take turns.
  void repay(LinkHeader& header) {
    header.credit = repayable_ != 0;
    header.credit_vl = header.credit ? turn_ = next_lane(repayable_, turn_) : 0;
    if (header.credit) set(turn_, owed_[turn_] - data_grain_);
  }

  void repay(ControlBlock& block, std::uint32_t grain) {
    for (std::uint32_t vl = 0; vl < virtual_lanes; ++vl) {
      block.grains[vl] = std::min(owed_[vl] / grain, ControlBlock::max_grains);
      set(vl, owed_[vl] - block.grains[vl] * grain);
    }
  }

 private:
  void set(std::uint8_t vl, std::uint32_t cells) {
    owed_[vl] = cells;
    repayable_ = (repayable_ & ~lane_bit(vl)) | (cells >= data_grain_ ? lane_bit(vl) : 0);
    pressing_ = (pressing_ & ~lane_bit(vl)) | (cells >= threshold_ ? lane_bit(vl) : 0);
  }

  std::array<std::uint32_t, virtual_lanes> owed_{};
  std::uint32_t threshold_ = 1;
  std::uint32_t data_grain_ = data_credit_grain;
  LaneSet repayable_ = 0;
  LaneSet pressing_ = 0;
  std::uint8_t turn_ = 0;
};

}  // namespace softub
