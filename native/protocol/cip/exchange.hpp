// The messages by which two ends prove to each other that they have the fabric's key, and agree on
// fresh keys. docs/guides/security.md has their layout.
#pragma once

#include <optional>

#include "protocol/cip/crypto.hpp"
#include "protocol/transport/setup.hpp"

namespace softub {

using Nonce = std::array<std::byte, 16>;

struct ExchangeMessage {
  enum Kind : std::uint8_t { request = 1, challenge = 2, proof = 3, grant = 4, refusal = 5 };
  // No transport header begins with it, and no trunk's header.
  static constexpr std::byte mark{0x7F};
  static constexpr std::uint8_t current_version = 1;
  static constexpr std::size_t refusal_size = 24;

  // Every version begins with these and ends with a CRC, so that a refusal can be read by any.
  std::uint8_t version = current_version;
  Kind kind = request;
  Loss reason = Loss::none;
  // The initiator's. In a refusal of a sealed packet, that packet's CIPH.
  Nonce nonce{};

  // The cookie in a challenge and in its proof, and the responder's nonce in a grant.
  Nonce answer{};
  // The CIP ID that the sender wants on packets to it.
  std::uint32_t id = 0;
  Digest tag{};
  // At the end of a refusal, unless it is 0: the address that its receiver's packets come from.
  // In a keepalive, what its sender takes its own to be.
  Address seen = 0;

  // A refusal is for those without the key, so it has only the first fields.
  Bytes encode() const;
  // Empty unless it is a message, and undamaged.
  static std::optional<ExchangeMessage> decode(ByteView bytes);
  // It covers both addresses, so a message can be neither turned back nor sent elsewhere.
  Digest tag_under(const Secret& key, Address from, Address to) const;
};

}  // namespace softub
