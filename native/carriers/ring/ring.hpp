// A queue of frames in memory that two processes share, with one writer and one reader.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "protocol/base/bytes.hpp"

namespace softub {

template <std::uint32_t Capacity>
struct BasicRing {
  static constexpr std::uint32_t capacity = Capacity;
  static constexpr std::uint32_t line = 64;
  // Each frame follows its size and starts on a cache line. This size means "go to the start".
  static constexpr std::uint32_t skip = ~0U;
  static constexpr std::uint32_t prefix = 8;

  static constexpr std::uint32_t stride(std::uint32_t size) {
    return (prefix + size + line - 1) / line * line;
  }

  // Bytes ever written. The writer's store publishes the frames before it.
  alignas(line) std::atomic<std::uint32_t> written;
  // Bytes ever read. The reader's release store lets the writer reuse them.
  alignas(line) std::atomic<std::uint32_t> read;
  // The reader sets this and then checks `written`; the writer does the reverse. Both are
  // sequentially consistent, so one of them sees the other.
  alignas(line) std::atomic<bool> reader_asleep;
  alignas(line) std::array<std::byte, capacity> data;
};

template <typename Ring>
class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  // Whether any one frame of up to `size` bytes would fit.
  bool has_room(std::uint32_t size) {
    const auto fits = [&] { return written_ + 2 * Ring::stride(size) - read_ <= Ring::capacity; };
    if (!fits()) read_ = ring_.read.load(std::memory_order_acquire);
    return fits();
  }

  // Room for one frame, or null if the ring is full. The reader sees it after publish().
  std::byte* reserve(std::uint32_t size) {
    const std::uint32_t to_end = Ring::capacity - written_ % Ring::capacity;
    const std::uint32_t skipped = Ring::stride(size) > to_end ? to_end : 0;
    const std::uint32_t end = written_ + skipped + Ring::stride(size);
    if (end - read_ > Ring::capacity) read_ = ring_.read.load(std::memory_order_acquire);
    if (end - read_ > Ring::capacity) return nullptr;
    if (skipped != 0) std::memcpy(&ring_.data[written_ % Ring::capacity], &Ring::skip, 4);
    std::byte* frame = &ring_.data[(written_ + skipped) % Ring::capacity];
    std::memcpy(frame, &size, 4);
    written_ = end;
    return frame + Ring::prefix;
  }

  // Returns whether the reader must be woken.
  bool publish() {
    ring_.written.store(written_);
    return ring_.reader_asleep.load() && ring_.reader_asleep.exchange(false);
  }

 private:
  Ring& ring_;
  std::uint32_t written_ = 0;
  std::uint32_t read_ = 0;
};

template <typename Ring>
class RingReader {
 public:
  explicit RingReader(Ring& ring) : ring_(ring) {}

  // Calls take(frame) for each frame, and returns whether there were any. A damaged ring gives
  // one empty frame, and never a view outside it.
  template <typename Consumer>
  bool drain(Consumer take) {
    const std::uint32_t written = ring_.written.load(std::memory_order_acquire);
    if (read_ == written) return false;
    while (read_ != written) {
      const std::uint32_t at = read_ % Ring::capacity / Ring::line * Ring::line;
      const std::uint32_t to_end = Ring::capacity - at;
      std::uint32_t size = 0;
      std::memcpy(&size, &ring_.data[at], 4);
      const bool fits = size <= to_end - Ring::prefix;
      const std::uint32_t step = fits ? Ring::stride(size) : to_end;
      if ((!fits && size != Ring::skip) || step > written - read_) {
        take(ByteView{});
        read_ = written;
      } else {
        if (fits) take(ByteView(&ring_.data[at + Ring::prefix], size));
        read_ += step;
      }
      ring_.read.store(read_, std::memory_order_release);
    }
    return true;
  }

  // Asks to be woken by the next frame. False if one is already there.
  bool fall_asleep() {
    ring_.reader_asleep.store(true);
    return ring_.written.load() == read_;
  }
  void wake_up() { ring_.reader_asleep.store(false, std::memory_order_relaxed); }

 private:
  Ring& ring_;
  std::uint32_t read_ = 0;
};

}  // namespace softub
