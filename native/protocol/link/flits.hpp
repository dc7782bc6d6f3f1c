// How a packet falls into 20-byte flits and blocks of up to 32, in CRC mode.
#pragma once

#include <cstdint>

namespace softub {

inline constexpr std::uint32_t flit_size = 20;
inline constexpr std::uint32_t block_flits = 32;
inline constexpr std::uint32_t cell_flits = 8;
inline constexpr std::uint32_t cell_size = cell_flits * flit_size;
inline constexpr std::uint32_t lph_size = 4;

// LPH.PLENGTH for a packet with `size` bytes (1 to 10,142) after its LPH.
constexpr std::uint16_t plength(std::uint32_t size) {
  constexpr std::uint32_t block = block_flits * flit_size;
  constexpr std::uint32_t lbh_size = 2;
  constexpr std::uint32_t bcrc_size = 4;

  std::uint32_t blocks_before = 0;
  std::uint32_t header = lph_size;
  while (size > block - header - bcrc_size) {
    size -= block - header - bcrc_size;
    header = lbh_size;
    ++blocks_before;
  }
  const std::uint32_t data_flits = (header + size + flit_size - 1) / flit_size;
  const std::uint32_t flits = (header + size + bcrc_size + flit_size - 1) / flit_size;
  const std::uint32_t tail = data_flits == 1 ? size : header + size - (data_flits - 1) * flit_size;
  // When the BCRC needs a flit of its own, short tails take the codes 24 to 27.
  const std::uint32_t end_code = flits > data_flits && tail <= 16 ? tail + 11 : tail - 1;
  return static_cast<std::uint16_t>(blocks_before << 10 | (flits - 1) << 5 | end_code);
}

constexpr std::uint32_t flits_of(std::uint32_t size) {
  const std::uint16_t length = plength(size);
  return (length >> 10) * block_flits + (length >> 5 & 31) + 1;
}

constexpr std::uint32_t cells_of(std::uint32_t flits) {
  return (flits + cell_flits - 1) / cell_flits;
}

}  // namespace softub
