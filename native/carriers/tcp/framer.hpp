#pragma once

#include <optional>

#include "protocol/cip/association.hpp"
#include "protocol/packet/codec.hpp"
#include "protocol/transport/stream.hpp"

namespace softub {

// Turns packets into the frames of one connection, and back.
//
// A frame begins with the number of packets that it stands for (1 byte) and its own size (3). Then
// come the headers and payload of Framing::stream, either between a CIPH and an ICV, or before a
// CRC of all that precedes it. A frame of no packets shows that its sender has the key.
class Framer {
 public:
  static constexpr std::size_t prefix_size = 4;
  static constexpr std::size_t max_size =
      prefix_size + cip_overhead + max_upper_overhead + max_train_size;

  // Without this, frames are not sealed.
  void use_key(const FabricKey& key, const Association::Terms& terms, Counters& counters,
               Instant now) {
    keys_.emplace(key, terms, counters, now);
  }

  // Each returns the size of the frame. `out` has room for the largest.
  std::size_t write(const Packet& packet, std::byte* out);
  std::size_t write_proof(std::byte* out) { return write(0, {}, {}, out); }

  // Of the frame that `bytes` begin, which have at least its prefix.
  static std::size_t size_of(ByteView bytes);
  // Spoils `frame`, to which the payload then refers. A proof leaves `packet` as it was.
  DecodeResult read(ByteSpan frame, Packet& packet);

 private:
  std::size_t write(std::uint8_t packets, ByteView head, ByteView payload, std::byte* out);
  std::optional<ByteView> contents_of(ByteSpan frame);

  std::optional<Association> keys_;
};

}  // namespace softub
