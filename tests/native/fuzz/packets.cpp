// Every decoder of bytes. What one accepts must encode to bytes that decode to the same again.
#include <algorithm>

#include "fuzz.hpp"
#include "protocol/cip/exchange.hpp"
#include "protocol/link/control_block.hpp"
#include "protocol/packet/codec.hpp"
#include "protocol/packet/crc.hpp"
#include "protocol/packet/ip.hpp"

namespace softub::fuzz {
namespace {

Buffer encoded(const Packet& packet, Framing framing) {
  Buffer bytes(encoded_size(packet, framing));
  REQUIRE(encode(packet, framing, bytes.data()) == bytes.size());
  return bytes;
}

void transport_packet(const Packet& packet, Framing framing) {
  const Buffer bytes = encoded(packet, framing);
  Packet again;
  REQUIRE(decode(bytes, framing, again) == DecodeResult::ok);
  REQUIRE(encoded(again, framing) == bytes);
  REQUIRE(std::ranges::equal(again.payload.view(), packet.payload.view()));
}

void ip_packet(const Packet& packet) {
  const IpPacket ip(packet.payload.view());
  std::ignore = std::tuple(ip.source(), ip.destination(), ip.is_for_many(), ip.ecn());
  Buffer bytes(ip_head_size + packet.payload.size);
  REQUIRE(encode_ip(packet, bytes.data()) == bytes.size());
  IpPacket::mark_congested(ByteSpan(bytes).subspan(ip_head_size));
  Packet again;
  REQUIRE(decode(bytes, Framing::relayed, again) == DecodeResult::ok);
}

void frame(const Buffer& bytes, Framing framing) {
  Packet packet;
  if (decode(bytes, framing, packet) != DecodeResult::ok) return;
  if (packet.transport.mode == Transport::none) return ip_packet(packet);
  // These two check no ICRC, so they are how the fuzzer gets packets that have a good one.
  transport_packet(packet, framing == Framing::relayed ? Framing::native : framing);
  if (framing == Framing::bare) transport_packet(packet, Framing::udp);
}

void control_block(Buffer bytes) {
  if (bytes.size() < 4) return;
  std::uint32_t crc = crc30(bytes, 8 * bytes.size() - 30);
  for (std::size_t i = 1; i <= 4; ++i, crc >>= 8) bytes.end()[-i] = static_cast<std::byte>(crc);
  const auto block = ControlBlock::decode(bytes);
  if (!block) return;
  Buffer first, second;
  block->encode(first);
  ControlBlock::decode(first).value().encode(second);
  REQUIRE(first == second);
}

void key_exchange(Buffer bytes) {
  if (bytes.size() < 4) return;
  const std::uint32_t crc = crc32(0, ByteView(bytes).first(bytes.size() - 4));
  std::memcpy(&bytes.end()[-4], &crc, 4);
  const auto message = ExchangeMessage::decode(bytes);
  if (!message || message->version != ExchangeMessage::current_version) return;
  const Bytes first = message->encode();
  const Bytes second = ExchangeMessage::decode(first.view()).value().encode();
  REQUIRE(std::ranges::equal(first.view(), second.view()));
}

void set_up(const Buffer& bytes) {
  const auto message = SetupMessage::decode(bytes);
  if (!message || message->version != setup_version) return;
  REQUIRE(SetupMessage::decode(message->encode()).value().encode() == message->encode());
}

}  // namespace

void packets(FuzzedDataProvider& input) {
  const Buffer bytes = input.ConsumeRemainingBytes<std::byte>();
  for (const Framing framing : {Framing::native, Framing::udp, Framing::relayed, Framing::bare}) {
    frame(bytes, framing);
  }
  Packet management;
  decode_management(bytes, management);
  control_block(bytes);
  key_exchange(bytes);
  set_up(bytes);
}

}  // namespace softub::fuzz
