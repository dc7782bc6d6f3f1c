#include "device/direct/stream_copy.hpp"

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace softub {

#if defined(__x86_64__)
namespace {

constexpr std::size_t line = 64;
constexpr std::size_t page = 4096;

__attribute__((target("avx512f"))) void stream_line(std::byte* to, const std::byte* from) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
}

__attribute__((target("avx512f"))) void stream_lines_avx512(std::byte* to, const std::byte* from,
                                                            std::size_t size) {
  std::size_t i = 0;
  // Intel's prefetcher follows each page on its own, so four at a time go a quarter faster.
  for (; __builtin_cpu_is("intel") && i + 4 * page <= size; i += 4 * page) {
    for (std::size_t row = i; row < i + page; row += 2 * line) {
      for (std::size_t at = row; at < row + 4 * page; at += page) {
        stream_line(to + at, from + at);
        stream_line(to + at + line, from + at + line);
      }
    }
  }
  for (; i < size; i += line) stream_line(to + i, from + i);
}

void stream_lines_sse2(std::byte* to, const std::byte* from, std::size_t size) {
  for (std::size_t i = 0; i < size; i += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
  }
}

}  // namespace

void stream_copy(std::byte* to, const std::byte* from, std::size_t size) {
  const auto start = reinterpret_cast<std::uintptr_t>(to);
  const auto source = reinterpret_cast<std::uintptr_t>(from);
  if (size < 4 * line || start - source < size || source - start < size) {
    std::memmove(to, from, size);
    return;
  }
  const std::size_t head = -start % line;
  const std::size_t body = (size - head) / line * line;
  std::memmove(to, from, head);
  (__builtin_cpu_supports("avx512f") ? stream_lines_avx512 : stream_lines_sse2)(to + head,
                                                                                from + head, body);
  _mm_sfence();
  std::memmove(to + head + body, from + head + body, size - head - body);
}
#else
void stream_copy(std::byte* to, const std::byte* from, std::size_t size) {
  std::memmove(to, from, size);
}
#endif

}  // namespace softub
