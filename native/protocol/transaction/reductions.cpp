#include "protocol/transaction/reductions.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace softub {
namespace {
namespace kernels {

// A format says how an element is stored, and what it is computed in. Conversions have no
// branches, so that the compiler vectorises the loops around them.
template <typename T>
struct Plain {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

// A float has over twice their precision, so rounding to it first does not change a result.
struct Brain {
  using Stored = std::uint16_t;
  static float widen(Stored value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }
  static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return ((bits & 0x7FFF'FFFF) > 0x7F80'0000 ? 0x7FC0'0000 : rounded) >> 16;
  }
};

struct Half {
  using Stored = std::uint16_t;
  static constexpr std::uint32_t rebias = (127 - 15) << 23;

  static float widen(Stored value) {
    const std::uint32_t size = value & 0x7FFF;
    const std::uint32_t normal = (size << 13) + (size >= 0x7C00 ? 2 * rebias : rebias);
    const auto tiny = std::bit_cast<std::uint32_t>(static_cast<float>(value & 0x3FF) * 0x1p-24F);
    return std::bit_cast<float>((value & 0x8000U) << 16 | (size < 0x400 ? tiny : normal));
  }
  static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = bits & 0x7FFF'FFFF;
    const std::uint32_t normal = (size - rebias + 0xFFF + (size >> 13 & 1)) >> 13;
    // The last place of a float near 0.5 is that of a subnormal half, so the addition rounds it.
    const auto tiny = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) & 0x7FF;
    const std::uint32_t finite = size < 0x3880'0000 ? tiny : std::min(normal, 0x7C00U);
    return (bits >> 16 & 0x8000) | (size > 0x7F80'0000 ? 0x7E00 : finite);
  }
};

template <typename T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
bool is_nan(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(value);
  return false;
}

// Each of these replaces element n of `into` with function(it, element n of `from`).
template <typename Format, typename Function>
[[gnu::always_inline]] inline void portable(std::byte* into, const std::byte* from,
                                            std::size_t size, Function function) {
  using Stored = Format::Stored;
  for (std::size_t at = 0; at < size; at += sizeof(Stored)) {
    const Stored result = Format::narrow(
        function(Format::widen(load<Stored>(into + at)), Format::widen(load<Stored>(from + at))));
    std::memcpy(into + at, &result, sizeof result);
  }
}

#if defined(__x86_64__)
template <typename Format, typename Function>
[[gnu::target("avx2,f16c")]] void with_avx2(std::byte* into, const std::byte* from,
                                            std::size_t size, Function function) {
  std::size_t at = 0;
  if constexpr (std::is_same_v<Format, Half>) {
    for (; at + sizeof(__m128i) <= size; at += sizeof(__m128i)) {
      auto* target = reinterpret_cast<__m128i*>(into + at);
      std::array<float, 8> a;
      std::array<float, 8> b;
      _mm256_storeu_ps(a.data(), _mm256_cvtph_ps(_mm_loadu_si128(target)));
      _mm256_storeu_ps(b.data(), _mm256_cvtph_ps(load<__m128i>(from + at)));
#pragma GCC unroll 1
      for (std::size_t i = 0; i < a.size(); ++i) a[i] = function(a[i], b[i]);
      _mm_storeu_si128(target,
                       _mm256_cvtps_ph(_mm256_loadu_ps(a.data()), _MM_FROUND_TO_NEAREST_INT));
    }
  }
  portable<Format>(into + at, from + at, size - at, function);
}
#endif

template <typename Format, typename Function>
void each(std::byte* into, const std::byte* from, std::size_t size, Function function) {
#if defined(__x86_64__)
  // No CPU has AVX2 without F16C.
  if (__builtin_cpu_supports("avx2")) return with_avx2<Format>(into, from, size, function);
#endif
  portable<Format>(into, from, size, function);
}

// Integers of either sign wrap alike, and unsigned ones do it without undefined behaviour.
template <typename Format, typename Wrapping = Format>
void combine(Combine function, std::byte* into, const std::byte* from, std::size_t size) {
  const auto ordered = [&](auto f) { each<Format>(into, from, size, f); };
  const auto wrapping = [&](auto f) { each<Wrapping>(into, from, size, f); };
  using Value = decltype(Format::widen({}));
  switch (function) {
    case Combine::sum:
      return wrapping([](auto a, auto b) { return a + b; });
    case Combine::product:
      return wrapping([](auto a, auto b) { return 1U * a * b; });
    case Combine::min:
      return ordered([](Value a, Value b) { return is_nan(a) | (a < b) ? a : b; });
    case Combine::max:
      return ordered([](Value a, Value b) { return is_nan(a) | (a > b) ? a : b; });
    default:
      break;
  }
  if constexpr (std::is_integral_v<Value>) {
    if (function == Combine::bit_and) wrapping([](auto a, auto b) { return a & b; });
    if (function == Combine::bit_or) wrapping([](auto a, auto b) { return a | b; });
    if (function == Combine::bit_xor) wrapping([](auto a, auto b) { return a ^ b; });
  }
}

template <typename Format>
void divide(ByteSpan values, std::uint32_t by) {
  const auto divisor = static_cast<decltype(+Format::widen({}))>(by);
  each<Format>(values.data(), values.data(), values.size(),
               [divisor](auto a, auto) { return a / divisor; });
}

// The least and the greatest of zero and the values, less the bits that `mask` lacks.
template <typename T, T mask>
[[gnu::always_inline]] inline std::pair<T, T> portable_range(ByteView values) {
  T least = 0;
  T most = 0;
  const std::size_t size = values.size();
#pragma GCC unroll 4
  for (std::size_t at = 0; at < size; at += sizeof(T)) {
    const T value = load<T>(values.data() + at) & mask;
    if constexpr (std::cmp_less(mask, 0)) least = std::min(least, value);
    most = std::max(most, value);
  }
  return {least, most};
}

#if defined(__x86_64__)
template <typename T, T mask>
[[gnu::target("avx2")]] std::pair<T, T> range_with_avx2(ByteView values) {
  return portable_range<T, mask>(values);
}
#endif

template <typename T, T mask>
std::pair<T, T> range(ByteView values) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return range_with_avx2<T, mask>(values);
#endif
  return portable_range<T, mask>(values);
}

template <typename T>
bool integers_can_sum(ByteView values, std::uint32_t count) {
  using Limits = std::numeric_limits<T>;
  const auto terms = static_cast<decltype(+T{})>(count);
  const auto [least, most] = range<T, static_cast<T>(-1)>(values);
  return least >= Limits::min() / terms && most <= Limits::max() / terms;
}

// Without their sign, floats order as their bits do, with infinity and NaN last.
template <typename Format, typename Bits, Bits infinity>
bool reals_can_sum(ByteView values, std::uint32_t count) {
  const auto largest = Format::widen(std::bit_cast<typename Format::Stored>(Bits{infinity - 1}));
  // Rounding can add a term's size again.
  const auto most = std::bit_cast<Bits>(Format::narrow(largest / 2 / static_cast<float>(count)));
  return range<Bits, std::numeric_limits<Bits>::max()>(values).second <= most;
}

struct Kind {
  std::size_t width;
  void (*combine)(Combine, std::byte*, const std::byte*, std::size_t);
  void (*divide)(ByteSpan, std::uint32_t);
  bool (*can_sum)(ByteView, std::uint32_t);
};

template <typename T>
constexpr Kind integer{sizeof(T), combine<Plain<T>, Plain<std::make_unsigned_t<T>>>,
                       divide<Plain<T>>, integers_can_sum<T>};
template <typename Format, typename Bits, Bits infinity>
constexpr Kind real{sizeof(typename Format::Stored), combine<Format>, divide<Format>,
                    reals_can_sum<Format, Bits, infinity>};

const Kind& kind_of(Element element) {
  static constexpr std::array kinds = {
      integer<std::int8_t>,
      integer<std::int16_t>,
      integer<std::int32_t>,
      integer<std::int64_t>,
      integer<std::uint8_t>,
      integer<std::uint16_t>,
      integer<std::uint32_t>,
      integer<std::uint64_t>,
      real<Half, std::int16_t, 0x7C00>,
      real<Brain, std::int16_t, 0x7F80>,
      real<Plain<float>, std::int32_t, 0x7F80'0000>,
      real<Plain<double>, std::int64_t, 0x7FF0'0000'0000'0000>,
  };
  return kinds[static_cast<std::size_t>(element) - 1];
}

}  // namespace kernels
}  // namespace

std::size_t Reduction::width() const { return kernels::kind_of(element).width; }

bool Reduction::fits(std::uint64_t size) const {
  return element != Element::none && element <= Element::f64 &&
         combine <= (is_float() ? Combine::max : Combine::bit_xor) && size % width() == 0;
}

void Reduction::apply(std::byte* into, const std::byte* from, std::size_t size) const {
  kernels::kind_of(element).combine(combine, into, from, size);
}

void Reduction::apply(const Buffers& into, std::uint64_t offset, Payload from) const {
  const std::size_t unit = width();
  into.for_each(offset, from.view().size(), [&](std::byte* to, std::size_t size, std::size_t done) {
    // An element belongs to the piece in which it begins.
    const std::size_t head = std::min(-done % unit, size);
    const std::size_t end = size - (size - head) % unit;
    apply(to + head, from.data + done + head, end - head);
    if (end == size) return;
    std::array<std::byte, 8> astride{};
    into.for_each(offset + done + end, unit, [&](std::byte* part, std::size_t n, std::size_t at) {
      std::copy_n(part, n, &astride[at]);
    });
    apply(astride.data(), from.data + done + end, unit);
    into.scatter(offset + done + end, {astride.data(), static_cast<std::uint32_t>(unit)});
  });
}

void Reduction::divide(ByteSpan values, std::uint32_t by) const {
  kernels::kind_of(element).divide(values, by);
}

bool Reduction::can_sum(ByteView values, std::uint32_t count) const {
  return kernels::kind_of(element).can_sum(values, count);
}

}  // namespace softub
