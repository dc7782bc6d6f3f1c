#include "protocol/link/control_block.hpp"

#include "protocol/packet/bits.hpp"

namespace softub {
namespace {

constexpr std::uint32_t bcrc_size = 4;
constexpr std::uint32_t crc_bits = 30;

std::uint32_t flits_in(ControlBlock::Kind kind) {
  switch (kind) {
    case ControlBlock::retry_request:
    case ControlBlock::retry_ack:
      return 1;
    case ControlBlock::credit_ack:
      return 2;
    case ControlBlock::neighbour:
    case ControlBlock::init:
      return 5;
  }
  return 0;
}

// `at(flit, byte)` gives a cursor there.
template <typename Cursors, typename Block>
void credit_ack(Cursors at, Block& b) {
  auto c = at(0, 3);
  c.template word<3>([&](auto& f) {
    f(0, 1, b.last_initial);
    f(7, 1, b.initial);
    f(8, 16, b.acked_flits);
  });
  for (std::uint32_t lanes_left = virtual_lanes; lanes_left != 0; lanes_left -= 4) {
    c.template word<3>([&](auto& f) {
      for (int i = 0; i < 4; ++i) f(6 * i, 6, b.grains[lanes_left - 1 - i]);
    });
  }
}

template <typename Cursors, typename Block>
void neighbour(Cursors at, Block& b) {
  auto port = at(0, 10);
  whole<2>(port, b.port);
  const auto halves = [&](std::uint32_t flit, auto& value) {
    auto low_at = at(flit, 8);
    auto high_at = at(flit + 1, 8);
    std::uint32_t low = value;
    std::uint32_t high = value >> 32;
    whole<4>(low_at, low);
    whole<4>(high_at, high);
    derive(low_at, value, std::uint64_t{high} << 32 | low);
  };
  halves(1, b.guid.low);
  halves(3, b.guid.high);
}

// A size is offered as a mask, which for a single power of two is the size itself. Every lane is
// offered the same grains.
template <typename Cursors, typename Block>
void init(Cursors at, Block& b) {
  auto c = at(0, 7);
  std::uint16_t feature = 1;
  std::uint8_t data_ack = data_ack_grain;
  std::uint8_t control_ack = 1;
  std::uint8_t cell = cell_flits;
  std::uint8_t data_credit = data_credit_grain;
  c.template word<8>([&](auto& f) {
    f(0, 16, feature);
    f(23, 1, b.shares_buffer);
    f(24, 8, data_ack);
    f(32, 8, control_ack);
    f(40, 8, cell);
    f(48, 16, b.lanes);
  });
  reserved<1>(c);
  whole<2>(c, b.retry_depth);
  const auto repeat = [&](std::uint32_t flit, std::uint32_t first, std::uint32_t last, auto& mask) {
    auto run = at(flit, first);
    for (std::uint32_t byte = first; byte <= last; ++byte) whole<1>(run, mask);
  };
  repeat(1, 4, 17, b.credit_grains);
  repeat(2, 16, 17, b.credit_grains);
  repeat(2, 4, 15, data_credit);
  repeat(3, 14, 17, data_credit);
}

template <typename Cursors, typename Block>
void lay_out(Cursors at, Block& b) {
  if (b.kind == ControlBlock::retry_request) {
    auto c = at(0, 8);
    whole<2>(c, b.pointer);
    whole<1>(c, b.retrains);
    whole<1>(c, b.retries);
  } else if (b.kind == ControlBlock::retry_ack) {
    auto c = at(0, 5);
    whole<1>(c, b.retries);
    whole<2>(c, b.free_flits);
    whole<2>(c, b.pointer);
    whole<2>(c, b.write_pointer);
  } else if (b.kind == ControlBlock::credit_ack) {
    credit_ack(at, b);
  } else if (b.kind == ControlBlock::neighbour) {
    neighbour(at, b);
  } else {
    init(at, b);
  }
}

constexpr std::uint16_t header_for(std::uint32_t flits) { return (flits - 1) << 10 | 0x200; }

}  // namespace

std::uint32_t crc30(ByteView bytes, std::size_t bits) {
  constexpr std::uint32_t polynomial = 0x15A94AD5;
  constexpr std::uint32_t mask = (1U << crc_bits) - 1;
  const auto shift = [](std::uint32_t crc, std::uint32_t bit) {
    return (crc << 1 ^ ((crc >> (crc_bits - 1) ^ bit) * polynomial)) & mask;
  };
  static constexpr auto table = [&] {
    std::array<std::uint32_t, 256> entries{};
    for (std::uint32_t byte = 0; byte < entries.size(); ++byte) {
      entries[byte] = byte << (crc_bits - 8);
      for (int i = 0; i < 8; ++i) entries[byte] = shift(entries[byte], 0);
    }
    return entries;
  }();

  std::uint32_t crc = mask;
  for (const std::byte byte : bytes.first(bits / 8)) {
    crc = (crc << 8 & mask) ^ table[crc >> (crc_bits - 8) ^ std::to_integer<std::uint32_t>(byte)];
  }
  for (std::size_t bit = bits / 8 * 8; bit < bits; ++bit) {
    crc = shift(crc, std::to_integer<std::uint32_t>(bytes[bit / 8]) >> (7 - bit % 8) & 1);
  }
  return crc;
}

void ControlBlock::encode(std::vector<std::byte>& out) const {
  out.assign(std::size_t{flits_in(kind)} * flit_size, std::byte{});
  BitWriter header(out.data());
  whole<2>(header, header_for(flits_in(kind)));
  whole<1>(header, kind);
  lay_out(
      [&](std::size_t flit, std::size_t byte) { return BitWriter(&out[flit * flit_size + byte]); },
      *this);
  BitWriter trailer(&out[out.size() - bcrc_size]);
  whole<bcrc_size>(trailer, crc30(out, 8 * out.size() - crc_bits));
}

std::optional<ControlBlock> ControlBlock::decode(ByteView bytes) {
  ControlBlock block;
  std::uint16_t header = 0;
  BitReader reader(bytes);
  whole<2>(reader, header);
  whole<1>(reader, block.kind);
  const std::size_t flits = flits_in(block.kind);
  if (flits == 0 || bytes.size() != flits * flit_size || header != header_for(flits)) return {};

  std::uint32_t crc = 0;
  BitReader trailer(bytes.last(bcrc_size));
  trailer.word<bcrc_size>([&](auto& f) { f(2, crc_bits, crc); });
  if (crc != crc30(bytes, 8 * bytes.size() - crc_bits)) return {};
  lay_out([&](std::size_t flit,
              std::size_t byte) { return BitReader(bytes.subspan(flit * flit_size + byte)); },
          block);
  return block;
}

}  // namespace softub
