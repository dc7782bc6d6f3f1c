// zlib's CRC is several times slower than the wire, and no faster one comes with every system.
#include "protocol/packet/crc.hpp"

#include <zlib.h>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#endif

namespace softub {
namespace {

#ifdef __x86_64__

// x^n modulo the polynomial, with its bits in the order that a carry-less product needs.
consteval long long power_of_x(int n) {
  std::uint32_t remainder = 1U << 31;
  for (; n > 0; --n) remainder = remainder >> 1 ^ ((remainder & 1) != 0 ? 0xEDB88320 : 0);
  return static_cast<long long>(remainder) << 1;
}

// What multiplies 16 bytes so that they count the same `Bytes` later in the message.
template <int Bytes>
__m128i distance() {
  return _mm_set_epi64x(power_of_x(8 * Bytes - 32), power_of_x(8 * Bytes + 32));
}

__m128i load_16(const std::byte* data) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(data));
}

[[gnu::target("pclmul")]] __m128i fold(__m128i sum, __m128i by, __m128i next) {
  return _mm_clmulepi64_si128(sum, by, 0x00) ^ _mm_clmulepi64_si128(sum, by, 0x11) ^ next;
}

[[gnu::target("avx512f,vpclmulqdq")]] __m512i fold(__m512i sum, __m512i by, __m512i next) {
  return _mm512_clmulepi64_epi128(sum, by, 0x00) ^ _mm512_clmulepi64_epi128(sum, by, 0x11) ^ next;
}

// Each of these two takes whole steps from `rest`, which has at least one. `sum` stands for all
// that precedes it.
[[gnu::target("pclmul,avx512f,vpclmulqdq")]] __m128i fold_by_128(__m128i sum, ByteView& rest) {
  const __m512i by = _mm512_maskz_broadcast_i32x4(0xFFFF, distance<128>());
  const __m128i carried = fold(sum, distance<16>(), _mm_setzero_si128());
  __m512i low = _mm512_loadu_si512(rest.data()) ^ _mm512_zextsi128_si512(carried);
  __m512i high = _mm512_loadu_si512(&rest[64]);
  for (rest = rest.subspan(128); rest.size() >= 128; rest = rest.subspan(128)) {
    low = fold(low, by, _mm512_loadu_si512(rest.data()));
    high = fold(high, by, _mm512_loadu_si512(&rest[64]));
  }
  std::array<std::byte, 64> parts;
  _mm512_storeu_si512(parts.data(),
                      fold(low, _mm512_maskz_broadcast_i32x4(0xFFFF, distance<64>()), high));
  sum = load_16(parts.data());
  for (int at = 16; at < 64; at += 16) sum = fold(sum, distance<16>(), load_16(&parts[at]));
  return sum;
}

[[gnu::target("pclmul")]] __m128i fold_by_64(__m128i sum, ByteView& rest) {
  __m128i a = fold(sum, distance<16>(), load_16(rest.data()));
  __m128i b = load_16(&rest[16]);
  __m128i c = load_16(&rest[32]);
  __m128i d = load_16(&rest[48]);
  for (rest = rest.subspan(64); rest.size() >= 64; rest = rest.subspan(64)) {
    a = fold(a, distance<64>(), load_16(rest.data()));
    b = fold(b, distance<64>(), load_16(&rest[16]));
    c = fold(c, distance<64>(), load_16(&rest[32]));
    d = fold(d, distance<64>(), load_16(&rest[48]));
  }
  return fold(fold(a, distance<32>(), c), distance<16>(), fold(b, distance<32>(), d));
}

// From 128 bits to 64, and then Barrett's reduction.
[[gnu::target("pclmul")]] std::uint32_t remainder_of(__m128i sum) {
  const __m128i low_word = _mm_set_epi32(0, 0, 0, -1);
  const __m128i polynomial_and_inverse = _mm_set_epi64x(0x1DB710641, 0x1F7011641);
  sum = _mm_clmulepi64_si128(sum, distance<16>(), 0x10) ^ _mm_srli_si128(sum, 8);
  sum = _mm_clmulepi64_si128(sum & low_word, distance<4>(), 0x00) ^ _mm_srli_si128(sum, 4);
  const __m128i quotient = _mm_clmulepi64_si128(sum & low_word, polynomial_and_inverse, 0x00);
  sum ^= _mm_clmulepi64_si128(quotient & low_word, polynomial_and_inverse, 0x10);
  return _mm_cvtsi128_si64(sum) >> 32;
}

bool has_crc_instructions() { return __builtin_cpu_supports("pclmul"); }

[[gnu::target("pclmul")]] std::uint32_t crc_by_instructions(std::uint32_t state, ByteView rest) {
  // Leading zeros change nothing, so they make up a multiple of 16 bytes.
  const std::size_t odd = rest.size() % 16;
  std::array<std::byte, 32> head{};
  std::memcpy(&head[16 - odd], rest.data(), 16 + odd);
  for (int i = 0; i < 4; ++i) head[16 - odd + i] ^= static_cast<std::byte>(state >> 8 * i);
  __m128i sum = fold(load_16(head.data()), distance<16>(), load_16(&head[16]));
  rest = rest.subspan(16 + odd);

  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq");
  if (wide && rest.size() >= 256) sum = fold_by_128(sum, rest);
  if (rest.size() >= 64) sum = fold_by_64(sum, rest);
  for (; !rest.empty(); rest = rest.subspan(16)) {
    sum = fold(sum, distance<16>(), load_16(rest.data()));
  }
  return remainder_of(sum);
}

#elif defined(__aarch64__)

bool has_crc_instructions() {
  static const bool has = (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
  return has;
}

[[gnu::target("+crc")]] std::uint32_t crc_by_instructions(std::uint32_t state, ByteView rest) {
  for (std::uint64_t word = 0; rest.size() >= sizeof word; rest = rest.subspan(sizeof word)) {
    std::memcpy(&word, rest.data(), sizeof word);
    state = __crc32d(state, word);
  }
  for (const std::byte each : rest) state = __crc32b(state, std::to_integer<std::uint8_t>(each));
  return state;
}

#endif

}  // namespace

std::uint32_t crc32(std::uint32_t crc, ByteView bytes) {
  if (bytes.empty()) return crc;
#if defined(__x86_64__) || defined(__aarch64__)
  if (bytes.size() >= 16 && has_crc_instructions()) return ~crc_by_instructions(~crc, bytes);
#endif
  return ::crc32_z(crc, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

}  // namespace softub
