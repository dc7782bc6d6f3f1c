#include "protocol/packet/crc.hpp"

#ifdef SOFTUB_HAVE_ISAL
#include <isa-l/crc.h>
#else
#include <zlib.h>
#endif

namespace softub {

std::uint32_t crc32(std::uint32_t crc, ByteView bytes) {
  if (bytes.empty()) return crc;
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
#ifdef SOFTUB_HAVE_ISAL
  return crc32_gzip_refl(crc, data, bytes.size());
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
