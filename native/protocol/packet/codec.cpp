#include "protocol/packet/codec.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "protocol/link/flits.hpp"
#include "protocol/packet/crc.hpp"
#include "protocol/packet/ip.hpp"
#include "protocol/packet/transport_layout.hpp"

static_assert(std::endian::native == std::endian::little);

namespace softub {
namespace {

constexpr std::uint32_t icrc_size = 4;
constexpr std::uint32_t ip_nth_size = 6;

template <typename Cursor, typename Header>
void lph(Cursor& c, Header& h, std::uint16_t& length) {
  c.template word<4>([&](auto& f) {
    f(0, 1, h.credit);
    f(1, 1, h.ack);
    f(2, 4, h.credit_vl);
    f(7, 4, h.vl);
    f(12, 4, h.cfg);
    f(16, 1, h.shortest_only);
    f(17, 1, h.per_packet);
    f(18, 14, length);
  });
}

template <typename Cursor, typename P>
void cna_nth(Cursor& c, P& packet) {
  auto& h = packet.network;
  const Cfg cfg = packet.link.cfg;
  if (cfg == Cfg::cna24) {
    whole<3>(c, h.source);
    whole<3>(c, h.destination);
  } else {
    whole<2>(c, h.source);
    whole<2>(c, h.destination);
  }
  std::uint8_t next = packet.transport.mode == Transport::rtp && cfg == Cfg::cna24 ? 2 : 0;
  c.template word<4>([&](auto& f) {
    f(0, 16, h.cci);
    f(16, 8, h.lbf);
    f(24, 4, h.sl);
    if (cfg == Cfg::cna16) f(28, 1, h.management);
    f(29, 3, next);
  });
  c.require(next == 0 || (next == 2 && cfg == Cfg::cna24));
  const Transport compact = cfg == Cfg::bypass ? Transport::bypass : Transport::ctp;
  derive(c, packet.transport.mode, next == 2 ? Transport::rtp : compact);
}

template <typename Cursor, typename Header>
void ip_nth(Cursor& c, Header& h) {
  c.template word<ip_nth_size>([&](auto& f) {
    f(0, 16, h.cci);
    f(23, 25, h.npi);
  });
}

constexpr bool is_ip(Cfg cfg) { return cfg == Cfg::ipv4 || cfg == Cfg::ipv6; }

bool has_ip_nth(ByteView frame) {
  return frame.size() >= lph_size && is_ip(static_cast<Cfg>(frame[1] & std::byte{0xF}));
}

// The CNAs are left 0, for a node to look up.
DecodeResult decode_ip(ByteView bytes, Packet& packet) {
  BitReader reader(bytes);
  std::uint16_t length = 0;
  lph(reader, packet.link, length);
  ip_nth(reader, packet.network);
  const IpPacket ip(reader.rest());
  if (!reader.ok() || length != plength(bytes.size() - lph_size) || !ip.valid() ||
      ip.cfg() != packet.link.cfg || reader.rest().size() > max_mtu) {
    return DecodeResult::malformed;
  }
  packet.network.lbf = ip.entropy();
  packet.transport.mode = Transport::none;
  packet.payload = Payload::of(reader.rest());
  return DecodeResult::ok;
}

// `udp_payload` counts RTPH to ICRC. The header checksum is left 0.
template <typename Cursor, typename Header>
void ip_udp(Cursor& c, Header& h, std::uint32_t udp_payload) {
  constexpr std::uint8_t version_and_length = 0x45;
  constexpr std::uint8_t udp_protocol = 17;
  std::uint8_t version = version_and_length;
  std::uint8_t protocol = udp_protocol;
  std::uint32_t ip_length = udp_payload + ip_udp_size;
  std::uint32_t udp_length = udp_payload + 8;
  std::uint8_t dont_fragment = 0b010;
  std::uint8_t time_to_live = 64;
  std::uint32_t from = host_of(h.source);
  std::uint32_t to = host_of(h.destination);
  std::uint16_t from_port = port_of(h.source);
  std::uint16_t to_port = port_of(h.destination);
  c.template word<8>([&](auto& f) {
    f(0, 8, version);
    f(8, 6, h.sl);
    f(16, 16, ip_length);
    f(48, 3, dont_fragment);
  });
  c.template word<4>([&](auto& f) {
    f(0, 8, time_to_live);
    f(8, 8, protocol);
  });
  whole<4>(c, from);
  whole<4>(c, to);
  c.template word<8>([&](auto& f) {
    f(0, 16, from_port);
    f(16, 16, to_port);
    f(32, 16, udp_length);
  });
  c.require(version == version_and_length && protocol == udp_protocol);
  derive(c, h.source, ip_address(from, from_port));
  derive(c, h.destination, ip_address(to, to_port));
}

// LPH through the network headers. `total` is the size of the whole frame.
template <typename Cursor, typename P>
void lower_headers(Cursor& c, P& packet, std::uint32_t total) {
  const std::uint16_t expected = total > lph_size ? plength(total - lph_size) : 0;
  std::uint16_t length = expected;
  lph(c, packet.link, length);
  c.require(length == expected);
  const Cfg cfg = packet.link.cfg;
  if (cfg == Cfg::ipv4) {
    ip_nth(c, packet.network);
    ip_udp(c, packet.network, total - lph_size - ip_nth_size - ip_udp_size);
  } else {
    c.require(cfg == Cfg::cna16 || cfg == Cfg::cna24 || cfg == Cfg::bypass);
    cna_nth(c, packet);
  }
}

void fill_ip_checksum(std::byte* ip) {
  std::uint32_t sum = 0;
  for (int i = 0; i < 20; i += 2) {
    sum += std::to_integer<std::uint32_t>(ip[i]) << 8 | std::to_integer<std::uint32_t>(ip[i + 1]);
  }
  while (sum > 0xFFFF) sum = (sum & 0xFFFF) + (sum >> 16);
  BitWriter writer(ip + 10);
  whole<2>(writer, ~sum);
}

// `frame` runs up to the ICRC. Fields that switches may change count as all ones.
std::uint32_t icrc(const Packet& packet, Framing framing, ByteView frame) {
  // With room for a short frame, since each call of the CRC has a cost of its own.
  std::array<std::byte, 256> head;
  const auto mask = [&](std::initializer_list<std::size_t> offsets) {
    for (const std::size_t offset : offsets) head[offset] = std::byte{0xFF};
  };
  const bool ip = framing == Framing::udp || packet.link.cfg == Cfg::ipv4;
  const std::size_t size = ip ? ip_udp_size : packet.link.cfg == Cfg::cna24 ? 10 : 8;
  if (framing == Framing::udp) {
    BitWriter writer(head.data());
    ip_udp(writer, packet.network, frame.size() + icrc_size);
  } else {
    frame = frame.subspan(lph_size + (ip ? ip_nth_size : 0));
    std::copy_n(frame.begin(), size, head.begin());
    frame = frame.subspan(size);
  }
  if (ip) {
    mask({1, 8, 10, 11, 26, 27});  // ToS, TTL and both checksums
  } else {
    mask({size - 4, size - 3, size - 2});  // CCI and LBF
  }
  if (size + frame.size() > head.size()) return crc32(crc32(0, {head.data(), size}), frame);
  copy_to(frame, head.data() + size);
  return crc32(0, {head.data(), size + frame.size()});
}

bool has_icrc(const Packet& packet, Framing framing) {
  return framing != Framing::bare && framing != Framing::stream &&
         packet.transport.mode != Transport::bypass;
}

// Fills in `lengths` and returns the size of the frame.
std::uint32_t measure(const Packet& packet, Framing framing, layout::Lengths& lengths) {
  BitCounter counter;
  layout::upper_headers(counter, packet, lengths);
  const std::uint32_t size = packet.payload.size;
  lengths.pdu = size;
  if (packet.transport.has_bitmap()) lengths.bitmap_code = std::countr_zero(size / 8);
  if (packet.transport.mode != Transport::bypass) lengths.padding = -(counter.size() + size) % 4;
  if (framing == Framing::native) lower_headers(counter, packet, 0);
  return counter.size() + size + lengths.padding + (has_icrc(packet, framing) ? icrc_size : 0);
}

bool fits_its_headers(const Packet& packet, const layout::Lengths& lengths) {
  const std::uint32_t size = packet.payload.size;
  if (packet.transport.has_bitmap()) return size == 8U << lengths.bitmap_code;
  if (!packet.has_transaction()) return size == 0;
  if (packet.transaction.opcode == Opcode::management) return size == lengths.pdu;
  return size <= (packet.count() > 1 ? max_train_size : max_mtu);
}

}  // namespace

// Flattened, here and below, so that each layout becomes straight-line code.
[[gnu::flatten]] std::uint32_t encoded_size(const Packet& packet, Framing framing) {
  layout::Lengths lengths;
  return measure(packet, framing, lengths);
}

[[gnu::flatten]] std::uint32_t encode(const Packet& packet, Framing framing, std::byte* out) {
  layout::Lengths lengths;
  const std::uint32_t total = measure(packet, framing, lengths);
  BitWriter writer(out);
  if (framing == Framing::native) {
    lower_headers(writer, packet, total);
    if (packet.link.cfg == Cfg::ipv4) fill_ip_checksum(writer.position() - ip_udp_size);
  }
  layout::upper_headers(writer, packet, lengths);

  const ByteView data = packet.payload.view();
  std::byte* next = std::copy(data.begin(), data.end(), writer.position());
  next = std::fill_n(next, packet.payload.size - data.size() + lengths.padding, std::byte{});
  if (has_icrc(packet, framing)) {
    // Over the copy, not the source, which its owner may be changing.
    const std::uint32_t crc = icrc(packet, framing, {out, next});
    std::memcpy(next, &crc, icrc_size);
  }
  return total;
}

std::uint32_t encode_head(const Packet& packet, std::span<std::byte, max_upper_overhead> out) {
  layout::Lengths lengths;
  measure(packet, Framing::bare, lengths);
  BitWriter writer(out.data());
  layout::upper_headers(writer, packet, lengths);
  return writer.position() - out.data();
}

std::uint32_t headers_size(const Packet& packet) {
  layout::Lengths lengths;
  const std::uint32_t total = measure(packet, Framing::native, lengths);
  return total - packet.payload.size - lengths.padding -
         (has_icrc(packet, Framing::native) ? icrc_size : 0);
}

void encode_ip_udp(const NetworkHeader& ends, std::uint32_t size,
                   std::span<std::byte, ip_udp_size> out) {
  BitWriter writer(out.data());
  ip_udp(writer, ends, size);
  fill_ip_checksum(out.data());
}

[[gnu::flatten]] DecodeResult decode(ByteView bytes, Framing framing, Packet& packet) {
  if (bytes.size() > max_frame_size && framing != Framing::stream) return DecodeResult::malformed;
  if (framing == Framing::relayed && has_ip_nth(bytes)) return decode_ip(bytes, packet);
  BitReader lower(bytes);
  if (framing == Framing::native || framing == Framing::relayed) {
    lower_headers(lower, packet, bytes.size());
  }
  if (!lower.ok()) return DecodeResult::malformed;

  ByteView rest = lower.rest();
  if (has_icrc(packet, framing)) {
    if (rest.size() < icrc_size) return DecodeResult::malformed;
    rest = rest.first(rest.size() - icrc_size);
    std::uint32_t crc = 0;
    std::memcpy(&crc, bytes.last(icrc_size).data(), icrc_size);
    if (framing != Framing::relayed &&
        crc != icrc(packet, framing, bytes.first(bytes.size() - icrc_size))) {
      return DecodeResult::bad_icrc;
    }
  }

  BitReader upper(rest);
  layout::Lengths lengths;
  layout::upper_headers(upper, packet, lengths);
  rest = upper.rest();
  if (!upper.ok() || rest.size() < lengths.padding) return DecodeResult::malformed;
  packet.payload = Payload::of(rest.first(rest.size() - lengths.padding));
  return fits_its_headers(packet, lengths) ? DecodeResult::ok : DecodeResult::malformed;
}

std::uint32_t encode_ip(const Packet& packet, std::byte* out) {
  BitWriter writer(out);
  std::uint16_t length = plength(ip_nth_size + packet.payload.size);
  lph(writer, packet.link, length);
  ip_nth(writer, packet.network);
  return copy_to(packet.payload.view(), writer.position()) - out;
}

bool decode_management(ByteView bytes, Packet& packet) {
  BitReader reader(bytes);
  std::uint16_t length = 0;
  lph(reader, packet.link, length);
  whole<2>(reader, packet.network.source);
  whole<2>(reader, packet.network.destination);
  reserved<4>(reader);
  return reader.ok() && bytes.size() <= max_management_size;
}

void restamp(const Packet& packet, ByteSpan bytes, bool marks) {
  BitWriter link(bytes.data());
  std::uint16_t length = plength(bytes.size() - lph_size);
  lph(link, packet.link, length);
  const Cfg cfg = packet.link.cfg;
  BitWriter network(link.position() + (is_ip(cfg) ? 0 : cfg == Cfg::cna24 ? 6 : 4));
  if (marks) whole<2>(network, packet.network.cci);
}

}  // namespace softub
