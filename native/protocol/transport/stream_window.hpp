#pragma once

#include <algorithm>

#include "protocol/base/time.hpp"

namespace softub {

// How much a stream may have unacknowledged. TCP would take seconds' worth on a slow path. That
// would outlive its stamps and hold up small requests, so this keeps to what soon arrives.
class StreamWindow {
 public:
  static constexpr std::uint32_t least = 16 << 10;

  std::uint32_t size() const { return size_; }

  // `bytes` of the `in_flight` have arrived, and the first of them took `taken`. `trip` is the
  // least round trip, and `patience` how much longer than that they should take.
  void on_delivered(std::uint32_t bytes, std::uint32_t in_flight, Duration taken, Duration trip,
                    Duration patience) {
    if (taken > trip + patience) {
      const auto in_time =
          static_cast<std::uint32_t>(in_flight * (1.0 * (trip + patience) / taken));
      size_ = std::clamp(in_time, least, size_);
    } else if (taken < trip + patience / 2) {
      const std::int64_t ceiling = std::min(beyond_path + trip / 1us * bytes_per_us, most);
      size_ = std::min<std::int64_t>(size_ + bytes, ceiling);
    }
  }
  void on_stall() { size_ = least; }

 private:
  // More than this, beyond what fills the path, only pushes the data out of the cache.
  static constexpr std::int64_t beyond_path = 2 << 20;
  static constexpr std::int64_t most = 64 << 20;
  static constexpr std::int64_t bytes_per_us = 2500;

  std::uint32_t size_ = 2 * least;
};

}  // namespace softub
