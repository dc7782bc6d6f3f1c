// UB over Ethernet under CIP: the RTPH or UTPH with its NLP set to 3, the CIPH, the rest of the
// packet encrypted, and the ICV in place of the ICRC.
#pragma once

#include <algorithm>

#include "protocol/cip/cip.hpp"

namespace softub::udp_cip {

inline constexpr std::size_t clear_size = 16;
inline constexpr std::byte nlp_mask{0x0F};
inline constexpr std::byte nlp_ciph{3};
// The two headers number what follows them differently.
inline constexpr std::uint8_t ciph_next_entity = 0;
inline constexpr std::uint8_t ciph_next_transaction = 2;

inline bool is_sealed(ByteView datagram) {
  return datagram.size() >= clear_size && (datagram[1] & nlp_mask) == nlp_ciph;
}

// The source TPN, whose place in a UTPH is zero.
inline std::uint32_t channel_of(ByteView datagram) {
  std::uint32_t tpn = 0;
  BitReader reader(datagram.subspan(2));
  whole<3>(reader, tpn);
  return tpn;
}

// `head`, `payload` and `pad` make up a frame of Framing::bare.
inline void seal(Association& keys, ByteView head, ByteView payload, ByteView pad, ByteSpan out) {
  std::copy_n(head.begin(), clear_size, out.begin());
  const bool has_entity = (head[1] & nlp_mask) != std::byte{};
  out[1] = (head[1] & ~nlp_mask) | nlp_ciph;
  keys.seal(out, clear_size, channel_of(head),
            has_entity ? ciph_next_entity : ciph_next_transaction,
            {head.subspan(clear_size), payload, pad});
}

// The frame of Framing::bare that it holds, made in its place.
inline std::optional<ByteView> open(Cip& cip, Address from, ByteSpan datagram, Instant now) {
  const auto opened = cip.open(from, datagram, clear_size, channel_of(datagram), now);
  if (!opened) return {};
  const bool has_entity = datagram[clear_size + 4] >> 4 == std::byte{ciph_next_entity};
  const ByteSpan frame = datagram.subspan(CipHeader::size, clear_size + opened->size());
  std::copy_n(datagram.begin(), clear_size, frame.begin());
  frame[1] = (frame[1] & ~nlp_mask) | (has_entity ? std::byte{1} : std::byte{});
  return frame;
}

}  // namespace softub::udp_cip
