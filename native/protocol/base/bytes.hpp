#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

namespace softub {

using ByteSpan = std::span<std::byte>;
using ByteView = std::span<const std::byte>;

// Returns the end of the copy. GCC 12's std::ranges::copy does not become a memmove.
inline std::byte* copy_to(ByteView from, std::byte* to) {
  return std::copy_n(from.data(), from.size(), to);
}

// Bytes that a packet or request refers to and does not own. A simulation may give a size with no
// data, and then nothing is copied.
struct Payload {
  const std::byte* data = nullptr;
  std::uint32_t size = 0;

  static Payload of(ByteView bytes) {
    return {bytes.data(), static_cast<std::uint32_t>(bytes.size())};
  }
  ByteView view() const { return {data, data != nullptr ? size : 0}; }
};

// An owned copy of some bytes. Atomic operands and other short values need no allocation.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(std::size_t size) : size_(size) {
    if (size > small_.size()) large_ = std::make_unique_for_overwrite<std::byte[]>(size);
  }
  explicit Bytes(ByteView source) : Bytes(source.size()) {
    if (size_ != 0) std::memcpy(data(), source.data(), size_);
  }

  std::byte* data() { return large_ ? large_.get() : small_.data(); }
  const std::byte* data() const { return large_ ? large_.get() : small_.data(); }
  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  ByteSpan span() { return {data(), size_}; }
  ByteView view() const { return {data(), size_}; }

 private:
  std::unique_ptr<std::byte[]> large_;
  std::size_t size_ = 0;
  std::array<std::byte, 16> small_{};
};

// Copies so that a reader who sees the last byte sees all the others, since programs spin on it.
// An aligned final word is stored whole, so that a flag or counter there is never seen torn.
inline void copy_last_byte_last(std::byte* to, const std::byte* from, std::size_t size) {
  if (size == 0) return;
  const auto finish = [&]<typename Word>(Word last) {
    const std::size_t body = size - sizeof last;
    std::memcpy(&last, from + body, sizeof last);
    if (body != 0) std::memmove(to, from, body);
    std::atomic_ref(*reinterpret_cast<Word*>(to + body)).store(last, std::memory_order_release);
  };
  const auto end = reinterpret_cast<std::uintptr_t>(to) + size;
  if (size >= 8 && end % 8 == 0) {
    finish(std::uint64_t{});
  } else if (size >= 4 && end % 4 == 0) {
    finish(std::uint32_t{});
  } else {
    finish(std::uint8_t{});
  }
}

}  // namespace softub
