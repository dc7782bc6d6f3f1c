// What Python takes from the C++ headers alone. It does not link libsoftub, so every part may load
// it. Numbers are plain ints, since an enum's member is slower to pass and to import.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "bindings/completion_opcodes.hpp"
#include "bindings/typed.hpp"
#include "device/config/size.hpp"
#include "device/fabric/attachment.hpp"
#include "device/queues/service_jetty.hpp"
#include "protocol/link/flits.hpp"
#include "protocol/network/address.hpp"
#include "protocol/packet/codec.hpp"
#include "protocol/packet/ip.hpp"
#include "protocol/transaction/atomics.hpp"
#include "protocol/transaction/reductions.hpp"

namespace softub::python {
namespace {

template <typename Enum>
using Members = std::initializer_list<std::pair<const char*, Enum>>;

// A class with an attribute for each member, for an enum whose members Python code names.
template <typename Enum>
void bind_class(nb::module_& m, const char* name, Members<Enum> members) {
  struct Tag {};
  const nb::class_<Tag> type(m, name);
  for (const auto& [member, value] : members) type.attr(member) = static_cast<int>(value);
}

// A function that gives the numbers by name, for an enum whose members users spell as text.
template <typename Enum>
void bind_names(nb::module_& m, const char* name, Members<Enum> members) {
  m.def(
      name, [members = std::vector(members)]()->Typed<"dict[str, int]", nb::dict> {
        nb::dict numbers;
        for (const auto& [member, value] : members) numbers[member] = static_cast<int>(value);
        return numbers;
      });
}

void bind_requests(nb::module_& m) {
  bind_class<Opcode>(m, "Opcode",
                     {{"SEND", Opcode::send},
                      {"SEND_IMMEDIATE", Opcode::send_immediate},
                      {"WRITE", Opcode::write},
                      {"WRITE_IMMEDIATE", Opcode::write_immediate},
                      {"WRITE_NOTIFY", Opcode::write_notify},
                      {"READ", Opcode::read},
                      {"COMPARE_SWAP", Opcode::compare_swap},
                      {"SWAP", Opcode::swap},
                      {"ATOMIC_STORE", Opcode::atomic_store},
                      {"ATOMIC_LOAD", Opcode::atomic_load},
                      {"FETCH_ADD", Opcode::fetch_add},
                      {"FETCH_SUB", Opcode::fetch_sub},
                      {"FETCH_AND", Opcode::fetch_and},
                      {"FETCH_OR", Opcode::fetch_or},
                      {"FETCH_XOR", Opcode::fetch_xor},
                      {"MANAGEMENT", Opcode::management},
                      {"WRITE_MASKED", Opcode::write_masked},
                      {"WRITE_ADD", Opcode::write_add}});
  bind_class<AtomicFunction>(m, "AtomicFunction",
                             {{"ADD", AtomicFunction::add},
                              {"CLEAR", AtomicFunction::clear},
                              {"XOR", AtomicFunction::exclusive_or},
                              {"SET", AtomicFunction::set},
                              {"MAX", AtomicFunction::signed_max},
                              {"MIN", AtomicFunction::signed_min},
                              {"UMAX", AtomicFunction::unsigned_max},
                              {"UMIN", AtomicFunction::unsigned_min}});
  bind_names<Order>(m, "orders",
                    {{"no", Order::none}, {"ro", Order::relaxed}, {"so", Order::strong}});
  bind_names<Mode>(
      m, "modes", {{"roi", Mode::roi}, {"rot", Mode::rot}, {"rol", Mode::rol}, {"uno", Mode::uno}});
  bind_names<Transport>(m, "transports",
                        {{"rtp", Transport::rtp},
                         {"ctp", Transport::ctp},
                         {"utp", Transport::utp},
                         {"bypass", Transport::bypass}});
  bind_names<Rights>(m, "rights", {{"r", may_read}, {"w", may_write}, {"a", may_atomic}});
  bind_names<Combine>(m, "reductions",
                      {{"sum", Combine::sum},
                       {"product", Combine::product},
                       {"min", Combine::min},
                       {"max", Combine::max},
                       {"and", Combine::bit_and},
                       {"or", Combine::bit_or},
                       {"xor", Combine::bit_xor}});
  bind_names<Element>(m, "elements",
                      {{"int8", Element::i8},
                       {"int16", Element::i16},
                       {"int32", Element::i32},
                       {"int64", Element::i64},
                       {"uint8", Element::u8},
                       {"uint16", Element::u16},
                       {"uint32", Element::u32},
                       {"uint64", Element::u64},
                       {"float16", Element::f16},
                       {"bfloat16", Element::bf16},
                       {"float32", Element::f32},
                       {"float64", Element::f64}});
}

void bind_holds(nb::module_& m) {
  using Request = Holds::Request;
  using Answer = Holds::Answer;
  bind_class<Request>(m, "HoldRequest",
                      {{"JUDGE", Request::judge},
                       {"BAR", Request::bar},
                       {"RELEASE", Request::release},
                       {"EXEMPT", Request::exempt},
                       {"ENROL", Request::enrol}});
  bind_class<Answer>(m, "HoldAnswer",
                     {{"NO_NEWS", Answer::no_news},
                      {"EXITED", Answer::exited},
                      {"RELEASED", Answer::released},
                      {"BARRED", Answer::barred}});
  m.attr("ASK_FUNCTION") = ask_function;
  m.attr("HEAL_REQUEST") = static_cast<int>(CoherenceQuestion::heal);
}

void bind_outcomes(nb::module_& m) {
  bind_class<Loss>(m, "Loss",
                   {{"NONE", Loss::none},
                    {"SILENT", Loss::silent},
                    {"UNREACHABLE", Loss::unreachable},
                    {"CLOSED", Loss::closed},
                    {"IDLE", Loss::idle},
                    {"UNKNOWN_CHANNEL", Loss::unknown_channel},
                    {"UNKNOWN_DEVICE", Loss::unknown_device},
                    {"VERSION", Loss::version},
                    {"FULL", Loss::full},
                    {"EXITED", Loss::exited},
                    {"NO_DIRECT_PATH", Loss::no_direct_path},
                    {"PORT_DOWN", Loss::port_down},
                    {"NOT_IN_FABRIC", Loss::not_in_fabric},
                    {"WRONG_PARTITION", Loss::wrong_partition},
                    {"NOT_ALLOWED", Loss::not_allowed},
                    {"FABRIC_GONE", Loss::fabric_gone},
                    {"WRONG_KEY", Loss::wrong_key},
                    {"KEY_REQUIRED", Loss::key_required},
                    {"KEYLESS", Loss::keyless},
                    {"OVERDUE", Loss::overdue},
                    {"OTHER_FAMILY", Loss::other_family},
                    {"UNKNOWN_HOST", Loss::unknown_host},
                    {"BARRED", Loss::barred}});
  bind_class<Response::Error>(
      m, "CompleterError",
      {{"UNSUPPORTED", Response::unsupported}, {"ABORTED", Response::aborted}});
  bind_names<Jetty::State>(m, "jetty_states",
                           {{"reset", Jetty::State::reset},
                            {"ready", Jetty::State::ready},
                            {"suspended", Jetty::State::suspended},
                            {"error", Jetty::State::error}});
  m.def("status_names", [] { return status_names; });
  m.def("event_names", [] { return event_names; });
  m.attr("RECEIVED") = received_flag;
  m.attr("MARKER") = marker_opcode;
}

void bind_constants(nb::module_& m) {
  m.attr("ATTACHMENT_VERSION") = attachment_version;
  m.attr("BLOCK_FLITS") = block_flits;
  m.attr("CELL_SIZE") = cell_size;
  m.attr("CNA_BITS") = cna_bits;
  m.attr("ENTITY_BITS") = entity_bits;
  m.attr("FLAT_PREFIX") = flat_prefix;
  m.attr("FLIT_SIZE") = flit_size;
  m.attr("LOW_PRIVILEGE") = npi::low_privilege;
  m.attr("MAX_DEPTH") = max_queue_depth;
  m.attr("MAX_MANAGEMENT_SIZE") = max_management_size;
  m.attr("MAX_SEND") = max_send_size;
  m.attr("MAX_SERVICE_MESSAGE") = ServiceJetty::max_size;
  m.attr("PING_JETTY") = ServiceJetty::ping;
  m.attr("TICKETS_JETTY") = ServiceJetty::tickets;
  m.attr("TOKEN_ID_LIMIT") = token_id_limit;
  m.attr("VIRTUAL_LANES") = virtual_lanes;
}

}  // namespace
}  // namespace softub::python

NB_MODULE(_headers, m) {
  using namespace softub::python;
  nb::set_leak_warnings(false);
  bind_requests(m);
  bind_holds(m);
  bind_outcomes(m);
  bind_constants(m);
  m.def("read_size", softub::SizeReader::read);
}
