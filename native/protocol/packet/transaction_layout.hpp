// The transaction headers, for a cursor of bits.hpp. `Header` is const unless the cursor reads.
#pragma once

#include <bit>

#include "protocol/packet/bits.hpp"
#include "protocol/packet/lines.hpp"
#include "protocol/packet/packet.hpp"

namespace softub::layout {

constexpr bool is_defined(Opcode opcode) {
  const auto code = static_cast<std::uint8_t>(opcode);
  return code <= 0x19 && code != 0x02 && code != 0x16;
}

// The bytes of its line that a compact read or atomic concerns, which its MAETAH cannot say.
struct LinePart {
  bool present = false;
  std::uint8_t first = 0;
  std::uint8_t count = 0;
};

// The rest of the BTAH, after its opcode.
template <typename Cursor, typename Header>
void btah(Cursor& c, Header& h, bool compact, bool& has_udetah) {
  std::uint8_t version = 0;
  std::uint8_t environment = 1;  // ordinary, not trusted execution
  c.template word<3>([&](auto& f) {
    f(0, 2, version);
    f(2, 2, environment);
    f(4, 1, h.has_token);
    f(5, 1, h.poison);
    f(7, 1, has_udetah);
    f(8, 16, h.tassn);
  });
  c.require(version == 0);
  if (compact) return;

  bool names_queue = takes_receive(h.opcode);
  c.template word<4>([&](auto& f) {
    f(0, 1, h.no_taack);
    f(1, 1, h.ordered_completion);
    f(2, 2, h.order);
    f(4, 1, names_queue);
    f(5, 1, h.solicited);
    f(6, 1, h.retry);
    f(7, 1, h.wants_context);
    f(9, 1, h.exclusive);
    f(10, 2, h.requester);
    f(12, 20, h.requester_id);
  });
  c.require(names_queue == takes_receive(h.opcode) && h.order <= Order::strong &&
            h.requester <= Requester::context);
}

// The rest of the ATAH, after its opcode.
template <typename Cursor, typename Header>
void atah(Cursor& c, Header& h, bool compact) {
  std::uint8_t version = 0;
  std::uint8_t refused = compact && !h.response.succeeded() ? 1 : 0;
  c.template word<3>([&](auto& f) {
    f(0, 2, version);
    f(2, 2, refused);
    if (!compact) f(4, 1, h.grants_context);
    f(5, 1, h.poison);
    f(8, 16, h.tassn);
  });
  c.require(version == 0);
  if (compact) {
    if (refused != 0) derive(c, h.response, Response{Response::error, Response::aborted});
    return;
  }
  c.template word<4>([&](auto& f) {
    f(0, 3, h.response.status);
    f(3, 5, h.response.info);
    f(10, 2, h.requester);
    f(12, 20, h.requester_id);
  });
}

template <typename Cursor, typename Header>
void maetah(Cursor& c, Header& h, bool compact) {
  if (!compact) {
    whole<8>(c, h.address);
    c.template word<8>([&](auto& f) {
      f(4, 20, h.token_id);
      f(32, 32, h.length);
    });
    return;
  }
  std::uint64_t line = h.address >> 6;
  bool strong = h.order == Order::strong;
  int size_code = h.length > 64 ? std::bit_width((h.length - 1) >> 6) : 0;
  c.template word<8>([&](auto& f) {
    f(0, 58, line);
    f(60, 1, strong);
    f(61, 3, size_code);
  });
  c.template word<4>([&](auto& f) { f(12, 20, h.token_id); });
  derive(c, h.address, line << 6);
  derive(c, h.order, strong ? Order::strong : Order::relaxed);
  derive(c, h.length, 64U << size_code);
}

// All but the function is vendor data.
template <typename Cursor, typename Header>
void udetah(Cursor& c, Header& h, LinePart& part, bool may_have_part) {
  c.template word<4>([&](auto& f) {
    f(8, 4, h.function);
    if (is_write(h.opcode)) f(12, 4, h.element);
    if (!may_have_part) return;
    f(19, 1, part.present);
    f(20, 6, part.first);
    f(26, 6, part.count);
  });
  const bool needs_function = h.opcode == Opcode::atomic_load || h.opcode == Opcode::atomic_store;
  derive(c, h.has_function, !part.present || needs_function);
}

template <typename Cursor, typename Header>
void mtetah(Cursor& c, Header& h) {
  std::uint8_t type = h.to_group ? 2 : 0;
  c.template word<4>([&](auto& f) {
    f(0, 8, h.hint);
    f(10, 2, type);
    f(12, 20, h.target_id);
  });
  derive(c, h.to_group, type == 2);
}

template <typename Cursor, typename Header>
void ofstetah(Cursor& c, Header& h) {
  c.template word<4>([&](auto& f) { f(8, 24, h.offset_kib); });
}

template <typename Cursor, typename Header>
void immetah(Cursor& c, Header& h) {
  whole<8>(c, h.extra);
  whole<4>(c, h.extra_token_value);
  whole<4>(c, h.message_length);
}

template <typename Cursor, typename Header>
void ntfetah(Cursor& c, Header& h) {
  whole<8>(c, h.notify_address);
  c.template word<8>([&](auto& f) {
    f(4, 20, h.notify_token_id);
    f(32, 32, h.extra_token_value);
  });
  whole<8>(c, h.extra);
}

// Everything from the opcode to the payload. `pdu_length` travels only in a management packet.
template <typename Cursor, typename Header>
void transaction(Cursor& c, Header& h, bool compact, std::uint32_t& pdu_length) {
  whole<1>(c, h.opcode);
  const Opcode op = h.opcode;
  c.require(is_defined(op));
  if (is_response(op)) {
    atah(c, h, compact);
    if (op == Opcode::read_response && !compact) ofstetah(c, h);
    return;
  }

  const bool may_have_part = compact && fetches(op);
  LinePart part;
  if (!Cursor::reading && may_have_part && h.length < line_size) {
    part = {true, static_cast<std::uint8_t>(h.address % line_size),
            static_cast<std::uint8_t>(h.length)};
  }
  bool has_udetah = h.has_function || part.present;
  btah(c, h, compact, has_udetah);
  derive(c, h.has_function, false);
  if (has_udetah) udetah(c, h, part, may_have_part);
  if (op == Opcode::management) {
    c.template word<4>([&](auto& f) {
      f(0, 16, h.management);
      f(20, 12, pdu_length);
    });
    return;
  }
  if (takes_receive(op)) mtetah(c, h);
  if (is_send(op) || (op == Opcode::read && !compact)) ofstetah(c, h);
  if (!is_send(op)) maetah(c, h, compact);
  if (Cursor::reading && part.present) {
    c.require(h.length == line_size && part.first + part.count <= int{line_size});
    derive(c, h.address, h.address + part.first);
    derive(c, h.length, part.count);
  }
  if (has_immediate(op)) immetah(c, h);
  if (has_notify(op)) ntfetah(c, h);
  if (h.has_token && op != Opcode::prefetch) whole<4>(c, h.token_value);
}

}  // namespace softub::layout
