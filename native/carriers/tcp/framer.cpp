#include "carriers/tcp/framer.hpp"

#include <algorithm>

#include "protocol/packet/crc.hpp"

namespace softub {
namespace {

constexpr std::size_t frame_crc_size = 4;

}  // namespace

std::size_t Framer::write(const Packet& packet, std::byte* out) {
  std::array<std::byte, max_upper_overhead> head;
  const std::uint32_t size = encode_head(packet, head);
  return write(packet.network.streamed, {head.data(), size}, packet.payload.view(), out);
}

std::size_t Framer::write(std::uint8_t packets, ByteView head, ByteView payload, std::byte* out) {
  const ByteView pad = padding_for(head.size() + payload.size());
  const std::size_t size = prefix_size + head.size() + payload.size() + pad.size() +
                           (keys_ ? cip_overhead : frame_crc_size);
  BitWriter writer(out);
  whole<1>(writer, packets);
  whole<3>(writer, size);
  if (keys_) {
    keys_->seal({out, size}, prefix_size, keys_->terms.local_id, 0, {head, payload, pad});
    return size;
  }
  std::byte* next = writer.position();
  for (const ByteView part : {head, payload, pad}) next = copy_to(part, next);
  // Over the copy, not the source, which its owner may be changing.
  const std::uint32_t crc = crc32(0, {out, next});
  std::memcpy(next, &crc, frame_crc_size);
  return size;
}

std::size_t Framer::size_of(ByteView bytes) {
  std::size_t size = 0;
  BitReader reader(bytes.subspan(1));
  whole<3>(reader, size);
  return size;
}

std::optional<ByteView> Framer::contents_of(ByteSpan frame) {
  if (frame.size() < prefix_size + (keys_ ? cip_overhead : frame_crc_size)) return {};
  if (keys_) {
    CipHeader header;
    BitReader reader(frame.subspan(prefix_size));
    header.lay_out(reader);
    return keys_->open(frame, prefix_size, keys_->terms.remote_id, header);
  }
  const ByteView covered = frame.first(frame.size() - frame_crc_size);
  std::uint32_t crc = 0;
  std::memcpy(&crc, &frame[covered.size()], frame_crc_size);
  return crc == crc32(0, covered) ? std::optional(covered.subspan(prefix_size)) : std::nullopt;
}

DecodeResult Framer::read(ByteSpan frame, Packet& packet) {
  const std::optional<ByteView> contents = contents_of(frame);
  if (!contents) return DecodeResult::bad_icrc;
  packet.network.streamed = std::to_integer<std::uint8_t>(frame[0]);
  if (packet.network.streamed != 0) return decode(*contents, Framing::stream, packet);
  return contents->empty() ? DecodeResult::ok : DecodeResult::malformed;
}

}  // namespace softub
