#include "protocol/cip/exchange.hpp"

#include <algorithm>

#include "protocol/packet/bits.hpp"
#include "protocol/packet/crc.hpp"

namespace softub {
namespace {

constexpr std::size_t tagged_size = 40;
constexpr std::size_t check_size = 4;
constexpr std::size_t seen_size = 6;
constexpr std::size_t exchange_size = tagged_size + sizeof(Digest) + check_size;

template <typename Cursor, typename Array>
void each_byte(Cursor& c, Array& bytes) {
  for (auto& byte : bytes) whole<1>(c, byte);
}

bool is_whole(const ExchangeMessage& m) {
  return m.version == ExchangeMessage::current_version && m.kind != ExchangeMessage::refusal;
}

template <typename Cursor, typename Message>
void lay_out_exchange(Cursor& c, Message& m) {
  std::byte mark = ExchangeMessage::mark;
  whole<1>(c, mark);
  whole<1>(c, m.version);
  whole<1>(c, m.kind);
  whole<1>(c, m.reason);
  each_byte(c, m.nonce);
  if (!is_whole(m)) return;
  each_byte(c, m.answer);
  whole<4>(c, m.id);
  each_byte(c, m.tag);
}

}  // namespace

Bytes ExchangeMessage::encode() const {
  Bytes bytes(is_whole(*this) ? exchange_size : refusal_size + (seen != 0 ? seen_size : 0));
  BitWriter writer(bytes.data());
  lay_out_exchange(writer, *this);
  if (!is_whole(*this) && seen != 0) whole<seen_size>(writer, seen);
  whole<check_size>(writer, crc32(0, {bytes.data(), writer.position()}));
  return bytes;
}

std::optional<ExchangeMessage> ExchangeMessage::decode(ByteView bytes) {
  if (bytes.size() < refusal_size || bytes[0] != mark) return {};
  const ByteView body = bytes.first(bytes.size() - check_size);
  std::uint32_t check = 0;
  BitReader last(bytes.last(check_size));
  whole<check_size>(last, check);
  ExchangeMessage message;
  BitReader reader(body);
  lay_out_exchange(reader, message);
  if (reader.ok() && message.kind == refusal && reader.rest().size() >= seen_size) {
    whole<seen_size>(reader, message.seen);
  }
  const bool intact = reader.ok() && check == crc32(0, body);
  return intact ? std::optional(message) : std::nullopt;
}

Digest ExchangeMessage::tag_under(const Secret& key, Address from, Address to) const {
  std::array<std::byte, 12 + exchange_size> bytes{};
  BitWriter writer(bytes.data());
  whole<6>(writer, from);
  whole<6>(writer, to);
  lay_out_exchange(writer, *this);
  return hmac(key, std::span(bytes).first(12 + tagged_size));
}

}  // namespace softub
