// The transport and entity headers, for a cursor of bits.hpp. `P` is const unless the cursor reads.
#pragma once

#include <bit>

#include "protocol/packet/transaction_layout.hpp"

namespace softub::layout {

// Fields that a Packet does not keep, because they follow from its payload.
struct Lengths {
  std::uint8_t padding = 0;
  std::uint8_t bitmap_code = 0;
  std::uint32_t pdu = 0;
};

// What follows a transport header.
enum Next : std::uint8_t { next_transaction = 0, next_long_entity = 1, next_short_entity = 2 };

template <typename Cursor, typename Header>
void entity(Cursor& c, Header& h, Next form) {
  derive(c, h.present, form != next_transaction);
  if (form == next_long_entity) {
    c.template word<4>([&](auto& f) { f(8, 24, h.upi); });
    whole<8>(c, h.source.high);
    whole<8>(c, h.source.low);
    whole<8>(c, h.destination.high);
    whole<8>(c, h.destination.low);
  } else if (form == next_short_entity) {
    c.template word<7>([&](auto& f) {
      f(1, 15, h.upi);
      f(16, 20, h.source.low);
      f(36, 20, h.destination.low);
    });
  }
}

template <typename Cursor, typename Header>
void cnp(Cursor& c, Header& h) {
  whole<8>(c, h.congestion);
  reserved<8>(c);
}

template <typename Cursor, typename P>
Next ctph(Cursor& c, P& packet, Lengths& lengths) {
  const Next form = packet.link.cfg == Cfg::cna16 ? next_short_entity : next_long_entity;
  std::uint8_t opcode = packet.transport.opcode == TpOpcode::cnp ? 1 : 0;
  Next next = form;
  c.template word<1>([&](auto& f) {
    f(0, 2, opcode);
    f(2, 2, lengths.padding);
    f(4, 4, next);
  });
  c.require(opcode <= 1 && next == form);
  derive(c, packet.transport.opcode, opcode == 1 ? TpOpcode::cnp : TpOpcode::data);
  return form;
}

// RTPH and UTPH share their first two bytes, where the opcode tells them apart.
template <typename Cursor, typename P>
Next rtph_or_utph(Cursor& c, P& packet, Lengths& lengths) {
  auto& h = packet.transport;
  std::uint8_t version = 0;
  Next next = h.carries_data() && packet.entity.present ? next_long_entity : next_transaction;
  c.template word<2>([&](auto& f) {
    f(0, 1, h.last);
    f(1, 7, h.opcode);
    f(8, 2, version);
    f(10, 2, lengths.padding);
    f(12, 4, next);
  });
  const auto code = static_cast<std::uint8_t>(h.opcode);
  c.require(version == 0 && code <= 8 && code != 4 && code != 7);
  if (!h.carries_data()) next = next_transaction;
  c.require(next <= next_long_entity);

  if (h.opcode == TpOpcode::utp_data) {
    derive(c, h.mode, Transport::utp);
    reserved<8>(c);
    reserved<6>(c);
    return next;
  }
  c.template word<6>([&](auto& f) {
    f(0, 24, h.source_tpn);
    f(24, 24, h.destination_tpn);
  });
  c.template word<8>([&](auto& f) {
    f(0, 1, h.wants_ack);
    f(1, 1, h.fake);
    f(2, 2, h.stamp_scale);
    f(4, 4, h.stamp_high);
    f(8, 24, h.psn);
    f(32, 3, h.response.status);
    f(35, 5, h.response.info);
    f(40, 24, h.msn);
  });
  if (h.opcode == TpOpcode::ack_cc || h.opcode == TpOpcode::sack_cc) whole<8>(c, h.congestion);
  if (h.has_bitmap()) {
    c.template word<4>([&](auto& f) {
      f(5, 3, lengths.bitmap_code);
      f(8, 24, h.max_received_psn);
    });
    c.require(lengths.bitmap_code <= 4);
  }
  return next;
}

// Every header from the transport's on. A reader must already know `transport.mode` for CTP and
// bypass, which the network header announces.
template <typename Cursor, typename P>
void upper_headers(Cursor& c, P& packet, Lengths& lengths) {
  const Transport mode = packet.transport.mode;
  if (mode != Transport::bypass) {
    const Next next =
        mode == Transport::ctp ? ctph(c, packet, lengths) : rtph_or_utph(c, packet, lengths);
    entity(c, packet.entity, next);
  }
  if (packet.transport.opcode == TpOpcode::cnp) cnp(c, packet.transport);
  if (packet.has_transaction()) {
    transaction(c, packet.transaction, mode == Transport::bypass, lengths.pdu);
  }
}

}  // namespace softub::layout
