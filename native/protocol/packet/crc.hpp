#pragma once

#include <cstdint>

#include "protocol/base/bytes.hpp"

namespace softub {

// The Ethernet CRC-32 of `bytes`, continued from `crc` (0 to begin).
std::uint32_t crc32(std::uint32_t crc, ByteView bytes);

}  // namespace softub
