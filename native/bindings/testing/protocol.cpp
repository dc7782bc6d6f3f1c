// The packet codec and the UMMU by themselves. A packet is a dict whose keys are named after the
// fields of Packet, such as "transport.psn".
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/testing/testing.hpp"
#include "protocol/link/control_block.hpp"
#include "protocol/packet/codec.hpp"
#include "protocol/packet/crc.hpp"

namespace softub::python {
namespace {

template <typename Visitor>
void for_each_field(Packet& packet, Visitor visit) {
  // clang-format off
#define F(name) visit(#name, packet.name)
  F(link.cfg); F(link.vl); F(link.shortest_only); F(link.per_packet); F(link.credit);
  F(link.credit_vl); F(link.ack);
  F(network.source); F(network.destination); F(network.npi); F(network.cci); F(network.lbf);
  F(network.sl); F(network.management);
  F(transport.mode); F(transport.opcode); F(transport.last); F(transport.wants_ack);
  F(transport.fake); F(transport.response.status); F(transport.response.info);
  F(transport.source_tpn); F(transport.destination_tpn); F(transport.psn); F(transport.msn);
  F(transport.stamp_scale); F(transport.stamp_high);
  F(transport.congestion); F(transport.max_received_psn);
  F(entity.present); F(entity.upi); F(entity.source.high); F(entity.source.low);
  F(entity.destination.high); F(entity.destination.low);
  F(transaction.opcode); F(transaction.order); F(transaction.requester); F(transaction.has_token);
  F(transaction.has_function); F(transaction.poison); F(transaction.no_taack);
  F(transaction.ordered_completion); F(transaction.solicited); F(transaction.retry);
  F(transaction.wants_context); F(transaction.grants_context); F(transaction.exclusive);
  F(transaction.to_group); F(transaction.function); F(transaction.element); F(transaction.hint);
  F(transaction.response.status); F(transaction.response.info); F(transaction.tassn);
  F(transaction.requester_id); F(transaction.target_id); F(transaction.token_id);
  F(transaction.token_value); F(transaction.length); F(transaction.offset_kib);
  F(transaction.address); F(transaction.extra); F(transaction.notify_address);
  F(transaction.extra_token_value); F(transaction.notify_token_id); F(transaction.message_length);
  F(transaction.management);
#undef F
  // clang-format on
}

Framing framing_of(const std::string& name) {
  if (name == "native") return Framing::native;
  if (name == "udp") return Framing::udp;
  if (name == "bare") return Framing::bare;
  throw nb::value_error("the framing must be native, udp or bare");
}

nb::bytes encode_control_block(std::uint8_t kind,
                               const std::array<std::uint8_t, virtual_lanes>& grains,
                               std::uint16_t number, nb::handle guid) {
  std::vector<std::byte> bytes;
  const ControlBlock block{.kind = static_cast<ControlBlock::Kind>(kind),
                           .pointer = number,
                           .acked_flits = number,
                           .grains = grains,
                           .port = number,
                           .guid = to_eid(guid),
                           .lanes = all_lanes,
                           .retry_depth = number,
                           .credit_grains = 1};
  block.encode(bytes);
  return nb::bytes(bytes.data(), bytes.size());
}

nb::bytes encode_packet(const nb::dict& fields, const std::string& framing) {
  Packet packet;
  std::size_t used = fields.contains("payload") ? 1 : 0;
  const auto payload = used != 0 ? nb::cast<nb::bytes>(fields["payload"]) : nb::bytes("");
  packet.payload = Payload::of(view_of(payload));
  for_each_field(packet, [&]<typename T>(const char* name, T& field) {
    if (!fields.contains(name)) return;
    field = static_cast<T>(nb::cast<std::uint64_t>(fields[name]));
    ++used;
  });
  if (used != fields.size()) throw nb::key_error("a packet has no such field");
  std::vector<std::byte> frame(encoded_size(packet, framing_of(framing)));
  return nb::bytes(frame.data(), encode(packet, framing_of(framing), frame.data()));
}

nb::dict decode_packet(const nb::bytes& frame, const std::string& framing, Address source,
                       Address destination) {
  Packet packet;
  packet.network.source = source;
  packet.network.destination = destination;
  // A copy of the exact size, so that a sanitizer sees any read past its end.
  const ByteView view = view_of(frame);
  const std::vector<std::byte> copy(view.begin(), view.end());
  const DecodeResult result = decode(copy, framing_of(framing), packet);
  if (result != DecodeResult::ok) {
    throw nb::value_error(result == DecodeResult::bad_icrc ? "bad ICRC" : "malformed packet");
  }
  nb::dict fields;
  for_each_field(packet, [&](const char* name, auto& field) {
    fields[name] = static_cast<std::uint64_t>(field);
  });
  fields["payload"] = nb::bytes(packet.payload.data, packet.payload.size);
  return fields;
}

// The refusal's name, or the (address, length) of each piece of memory.
nb::object translate(Ummu& self, std::uint64_t entity, std::uint32_t token_id,
                     std::optional<std::uint32_t> token_value, std::uint64_t address,
                     std::uint64_t length, std::uint8_t right, bool exclusive) {
  static constexpr std::array names = {"none",  "entity",      "stages", "token_id",   "exclusive",
                                       "range", "token_value", "right",  "translation"};
  nb::list pieces;
  const Refusal refusal = self.for_each_piece(
      {{0, entity}, token_id, token_value, address, length, Rights{right}, exclusive},
      [&](ByteSpan piece, std::uint64_t) {
        pieces.append(nb::make_tuple(reinterpret_cast<std::uintptr_t>(piece.data()), piece.size()));
      });
  if (refusal == Refusal::none) return pieces;
  return nb::str(names.at(static_cast<std::size_t>(refusal)));
}

void bind_ummu(nb::module_& m) {
  nb::class_<Ummu>(m, "Ummu")
      .def(nb::init<>())
      .def(
          "set_entity",
          [](Ummu& self, std::uint64_t entity, std::uint8_t stages, bool checks_mapt) {
            TectEntry& entry = self.tect[{0, entity}];
            entry.stages = Stages{stages};
            entry.checks_mapt = checks_mapt;
          },
          "entity"_a, "stages"_a, "checks_mapt"_a = true)
      .def(
          "set_token",
          [](Ummu& self, std::uint64_t entity, std::uint32_t token_id, bool checks_mapt,
             bool exclusive) {
            TctEntry& entry = self.tect.at({0, entity}).tct[token_id];
            entry.checks_mapt = checks_mapt;
            entry.exclusive = exclusive;
          },
          "entity"_a, "token_id"_a, "checks_mapt"_a = true, "exclusive"_a = false)
      .def(
          "map",
          [](Ummu& self, std::uint64_t entity, std::optional<std::uint32_t> token_id,
             std::uint64_t base, std::uint64_t size, std::uint64_t output, std::uint8_t rights) {
            TectEntry& entry = self.tect.at({0, entity});
            Matt& matt = token_id ? entry.tct.at(*token_id).matt : entry.second_stage;
            return matt.insert(base, size, {output, rights});
          },
          "entity"_a, "token_id"_a.none(), "base"_a, "size"_a, "output"_a, "rights"_a = 7)
      .def(
          "permit",
          [](Ummu& self, std::uint64_t entity, std::uint32_t token_id, std::uint64_t base,
             std::uint64_t size, std::uint8_t rights, std::uint32_t primary, std::uint32_t backup,
             bool checks_token, bool exclusive) {
            return self.tect.at({0, entity})
                .tct.at(token_id)
                .mapt.insert(base, size, {rights, exclusive, checks_token, primary, backup});
          },
          "entity"_a, "token_id"_a, "base"_a, "size"_a, "rights"_a, "primary"_a, "backup"_a,
          "checks_token"_a = true, "exclusive"_a = false)
      .def("translate", translate, "entity"_a, "token_id"_a, "token_value"_a.none(), "address"_a,
           "length"_a, "right"_a, "exclusive"_a = false);
}

}  // namespace

void bind_protocol(nb::module_& m) {
  m.def("encode_packet", encode_packet, "fields"_a, "framing"_a = "native");
  m.def("decode_packet", decode_packet, "frame"_a, "framing"_a = "native", "source"_a = 0,
        "destination"_a = 0);
  m.def("plength", plength);
  m.def("flits_of", flits_of);
  m.def("encode_control_block", encode_control_block);
  m.def("is_control_block",
        [](const nb::bytes& bytes) { return ControlBlock::decode(view_of(bytes)).has_value(); });
  m.def("crc32", [](const nb::bytes& bytes, std::size_t skip, std::uint32_t crc) {
    return crc32(crc, view_of(bytes).subspan(std::min(skip, bytes.size())));
  });
  m.def("crc30", [](const nb::bytes& bytes, std::size_t bits) {
    return crc30(view_of(bytes), std::min(bits, 8 * bytes.size()));
  });
  bind_ummu(m);
}

}  // namespace softub::python
