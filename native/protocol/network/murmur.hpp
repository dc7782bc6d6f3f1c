// The path hash of ns-3-UB, for simulations that must choose as it does.
#pragma once

#include <array>
#include <bit>

#include "protocol/network/address.hpp"
#include "protocol/packet/bits.hpp"

namespace softub {

// The low half of MurmurHash3 x86_128, for a key of one block and one byte.
inline std::uint64_t murmur3(const std::array<std::byte, 17>& key, std::uint32_t seed) {
  constexpr std::array<std::uint32_t, 4> scale{0x239B961B, 0xAB0E9789, 0x38B34AE5, 0xA1E38B93};
  constexpr std::array<std::uint32_t, 4> offset{0x561CCD1B, 0x0BCAA747, 0x96CD1C35, 0x32AC3B17};
  const auto scramble = [&](std::uint32_t word, int lane) {
    return std::rotl(word * scale[lane], 15 + lane) * scale[(lane + 1) % 4];
  };
  std::array<std::uint32_t, 4> h{seed, seed, seed, seed};
  const auto blend = [&] {
    h[0] += h[1] + h[2] + h[3];
    for (int lane = 1; lane < 4; ++lane) h[lane] += h[0];
  };

  std::array<std::uint32_t, 4> words{};
  std::memcpy(words.data(), key.data(), sizeof words);
  for (int lane = 0; lane < 4; ++lane) {
    h[lane] = std::rotl(h[lane] ^ scramble(words[lane], lane), 19 - 2 * lane) + h[(lane + 1) % 4];
    h[lane] = h[lane] * 5 + offset[lane];
  }
  h[0] ^= scramble(std::to_integer<std::uint32_t>(key.back()), 0);
  for (std::uint32_t& word : h) word ^= key.size();
  blend();
  for (std::uint32_t& word : h) {
    word = (word ^ word >> 16) * 0x85EBCA6B;
    word = (word ^ word >> 13) * 0xC2B2AE35;
    word ^= word >> 16;
  }
  blend();
  return std::uint64_t{h[1]} << 32 | h[0];
}

// Which candidate, modulo their number, the node at `chooser` takes.
inline std::uint64_t murmur_choice(const Packet& packet, Address chooser, bool at_origin) {
  const auto ip_of = [](Address cna) { return 0x0A000000 + 256 * ((cna >> entity_bits) - 1); };
  const NetworkHeader& network = packet.network;
  const bool names_port = packet.transport.mode == Transport::bypass && !at_origin;
  std::array<std::byte, 17> key{};
  BitWriter writer(key.data());
  whole<4>(writer, ip_of(network.source));
  whole<4>(writer, ip_of(network.destination) + (names_port ? 1 : 0));
  whole<4>(writer, network.far_port);
  whole<1>(writer, packet.link.vl);
  whole<4>(writer, ip_of(chooser));
  return murmur3(key, 0x8BADF00D) + network.spray_count;
}

}  // namespace softub
