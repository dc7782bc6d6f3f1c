#pragma once

#include <algorithm>
#include <cstdint>

namespace softub {

// A congestion window in bytes that reacts to loss: slow start, then additive increase and
// multiplicative decrease. Packets leave in bursts of up to 64 KiB, so the steps are larger than
// TCP's: with Reno's, 1 % loss would hold the window below two bursts.
class CongestionWindow {
 public:
  CongestionWindow() = default;
  CongestionWindow(std::uint32_t mtu, std::uint32_t ceiling)
      : mtu_(mtu), ceiling_(ceiling), threshold_(ceiling), size_(std::min(32 * mtu, ceiling)) {}

  std::uint32_t size() const { return size_; }

  void on_delivered(std::uint64_t bytes) {
    const std::uint64_t growth = size_ < threshold_ ? bytes : bytes * increase * mtu_ / size_;
    size_ = std::min<std::uint64_t>(size_ + growth, ceiling_);
  }

  void set_ceiling(std::uint32_t ceiling) {
    if (threshold_ >= ceiling_) threshold_ = ceiling;
    ceiling_ = ceiling;
  }

  void on_loss() { size_ = threshold_ = std::max(size_ / 4 * 3, floor()); }

  void on_timeout() {
    threshold_ = std::max(std::max(size_, threshold_) / 4 * 3, floor());
    size_ = floor();
  }

 private:
  static constexpr std::uint32_t increase = 4;  // packets per round trip
  std::uint32_t floor() const { return std::min(4 * mtu_, ceiling_); }

  std::uint32_t mtu_ = 0;
  std::uint32_t ceiling_ = 0;
  std::uint32_t threshold_ = 0;
  std::uint32_t size_ = 0;
};

}  // namespace softub
