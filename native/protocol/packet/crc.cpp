#include "protocol/packet/crc.hpp"

#ifdef SOFTUB_HAVE_ISAL
#include <isa-l/crc.h>
#else
#include <zlib.h>
#endif

namespace softub {
namespace {

// ISA-L leaves their upper halves dirty. On Intel's cores, the next SSE instruction then takes
// longer than the CRC of a short packet.
[[maybe_unused]] void clean_vector_registers() {
#if defined(__x86_64__) && !defined(__AVX__)
  if (__builtin_cpu_supports("avx")) asm volatile("vzeroupper");
#elif defined(__x86_64__)
  __builtin_ia32_vzeroupper();
#endif
}

}  // namespace

std::uint32_t crc32(std::uint32_t crc, ByteView bytes) {
  if (bytes.empty()) return crc;
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
#ifdef SOFTUB_HAVE_ISAL
  crc = crc32_gzip_refl(crc, data, bytes.size());
  clean_vector_registers();
  return crc;
#else
  return ::crc32_z(crc, data, bytes.size());
#endif
}

const char* crc_library() {
#ifdef SOFTUB_HAVE_ISAL
  return "isa-l";
#else
  return "zlib";
#endif
}

}  // namespace softub
