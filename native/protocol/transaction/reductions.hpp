#pragma once

#include "protocol/packet/packet.hpp"
#include "protocol/transaction/buffers.hpp"

namespace softub {

// As UDETAH numbers them.
enum class Combine : std::uint8_t { sum, product, min, max, bit_and, bit_or, bit_xor };
enum class Element : std::uint8_t {
  none,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  f16,
  bf16,
  f32,
  f64
};

// Combines two arrays, which need no alignment. Integers wrap, floats round to nearest even, and
// any function of a NaN is a NaN.
struct Reduction {
  static Reduction of(const TransactionHeader& header) {
    return {Combine{header.function}, Element{header.element}};
  }

  bool is_float() const { return element >= Element::f16 && element <= Element::f64; }
  std::size_t width() const;
  // Whether it is defined, and `size` bytes are whole elements. The rest requires that.
  bool fits(std::uint64_t size) const;

  void apply(std::byte* into, const std::byte* from, std::size_t size) const;
  // An element may lie across pieces.
  void apply(const Buffers& into, std::uint64_t offset, Payload from) const;
  // Turns a sum into an average. Integers round toward zero.
  void divide(ByteSpan values, std::uint32_t by) const;
  // Whether they are all so small that no sum of `count` such values can overflow.
  bool can_sum(ByteView values, std::uint32_t count) const;

  Combine combine = Combine::sum;
  Element element = Element::none;
};

}  // namespace softub
