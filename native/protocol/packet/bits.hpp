// Big-endian bit fields. A header's layout is written once, as a list of calls on a cursor, and
// the three cursors here make that list write, read or measure it.
#pragma once

#include <cstdint>
#include <cstring>

#include "protocol/base/bytes.hpp"

namespace softub {

// A run of 1 to 8 bytes, as one integer whose fields are named by offset from its top bit.
template <int Size, bool Reading>
struct Word {
  std::uint64_t value = 0;

  template <typename T>
  void operator()(int offset, int bits, T&& field) {
    const int shift = 8 * Size - offset - bits;
    const std::uint64_t mask = ~std::uint64_t{0} >> (64 - bits);
    if constexpr (Reading) {
      field = static_cast<std::remove_reference_t<T>>(value >> shift & mask);
    } else {
      value |= (static_cast<std::uint64_t>(field) & mask) << shift;
    }
  }
};

// The caller provides enough room.
class BitWriter {
 public:
  static constexpr bool reading = false;
  explicit BitWriter(std::byte* out) : next_(out) {}

  template <int Size, typename Fields>
  void word(Fields fields) {
    Word<Size, false> word;
    fields(word);
    const std::uint64_t big = __builtin_bswap64(word.value << (64 - 8 * Size));
    std::memcpy(next_, &big, Size);
    next_ += Size;
  }
  void require(bool /*valid*/) {}
  std::byte* position() const { return next_; }

 private:
  std::byte* next_;
};

// Past the end it reads zeros and stops being ok(), so callers check once.
class BitReader {
 public:
  static constexpr bool reading = true;
  explicit BitReader(ByteView bytes) : rest_(bytes) {}

  template <int Size, typename Fields>
  void word(Fields fields) {
    std::uint64_t big = 0;
    require(rest_.size() >= Size);
    if (ok_) {
      std::memcpy(&big, rest_.data(), Size);
      rest_ = rest_.subspan(Size);
    }
    Word<Size, true> word{__builtin_bswap64(big) >> (64 - 8 * Size)};
    fields(word);
  }
  void require(bool valid) { ok_ = ok_ && valid; }
  bool ok() const { return ok_; }
  ByteView rest() const { return rest_; }

 private:
  ByteView rest_;
  bool ok_ = true;
};

class BitCounter {
 public:
  static constexpr bool reading = false;

  template <int Size, typename Fields>
  void word(Fields /*fields*/) {
    size_ += Size;
  }
  void require(bool /*valid*/) {}
  std::uint32_t size() const { return size_; }

 private:
  std::uint32_t size_ = 0;
};

template <int Size, typename Cursor, typename T>
void whole(Cursor& cursor, T&& field) {
  cursor.template word<Size>([&](auto& f) { f(0, 8 * Size, field); });
}

template <int Size, typename Cursor>
void reserved(Cursor& cursor) {
  cursor.template word<Size>([](auto&) {});
}

// Stores a value that a layout computed from what it read. Does nothing when writing.
template <typename Cursor, typename T, typename Value>
void derive(Cursor& /*cursor*/, T& field, Value value) {
  if constexpr (Cursor::reading) field = static_cast<T>(value);
}

}  // namespace softub
