// A packet as a parsed value. codec.hpp turns it into bytes and back.
#pragma once

#include <compare>
#include <cstdint>

#include "protocol/base/bytes.hpp"

namespace softub {

struct Eid {
  std::uint64_t high = 0;
  std::uint64_t low = 0;
  friend auto operator<=>(const Eid&, const Eid&) = default;
};

// The 20 bits of it that CFG 6 carries.
constexpr Eid short_eid(Eid eid) { return {0, eid.low & 0xF'FFFF}; }

// A CNA, or above a UDP port an IPv4 address or the hash of an IPv6 address.
using Address = std::uint64_t;

constexpr Address ip_address(std::uint32_t host, std::uint16_t port) {
  return Address{host} << 16 | port;
}
constexpr std::uint32_t host_of(Address address) { return address >> 16; }
constexpr std::uint16_t port_of(Address address) { return address & 0xFFFF; }
constexpr Address with_port(Address address, std::uint16_t port) {
  return address >> 16 << 16 | port;
}
// Every such hash has these bits, so host_of() gives an IPv4 address that no device has.
inline constexpr Address ipv6_marks = Address{1} << 63 | ip_address(0xF000'0000, 0);
// What the ICRC and a key exchange take an address to be.
constexpr Address as_ipv4(Address address) { return address & 0xFFFF'FFFF'FFFF; }
constexpr bool is_ipv6(Address address) { return (address & ipv6_marks) == ipv6_marks; }

// LPH.CFG: which headers follow the link header.
enum class Cfg : std::uint8_t { ipv4 = 3, ipv6 = 4, cna16 = 6, cna24 = 7, bypass = 9 };

// Ordinary IP traffic has none, and the IP packet is its payload.
enum class Transport : std::uint8_t { rtp, ctp, utp, bypass, none };

struct LinkHeader {
  Cfg cfg = Cfg::ipv4;
  std::uint8_t vl = 0;
  bool shortest_only = true;
  bool per_packet = false;
  bool credit = false;
  std::uint8_t credit_vl = 0;
  bool ack = false;
};

struct NetworkHeader {
  Address source = 0;
  Address destination = 0;
  std::uint32_t npi = 0;
  std::uint16_t cci = 0;
  std::uint8_t lbf = 0;
  std::uint8_t sl = 0;
  bool management = false;
  // 0 in a datagram. On a stream, the number of packets that this one stands for.
  std::uint8_t streamed = 0;
  // These do not travel as bytes. They stand for the UDP ports by which ns-3-UB sprays.
  std::uint16_t far_port = 0;
  std::uint16_t spray_count = 0;
};

enum class TpOpcode : std::uint8_t {
  utp_data = 0,
  data = 1,
  ack = 2,
  ack_cc = 3,
  sack = 5,
  sack_cc = 6,
  cnp = 8,
};

// RSPST and RSPINFO together, as transport and transaction responses carry them.
struct Response {
  enum Status : std::uint8_t { ok = 0, not_ready = 1, page_fault = 2, error = 3, accepted = 5 };
  // The last five are softub's own: see transport/stamp.hpp, CacheDirectory, Staging and Bars.
  enum Error : std::uint8_t {
    sequence = 0,
    unsupported = 1,
    aborted = 2,
    expired = 3,
    interrupted = 28,
    poisoned = 29,
    accelerator = 30,
    barred = 31
  };
  // The RSPINFO of a TPACK that stands for a TAACK.
  enum Outcome : std::uint8_t { recoverable = 0, unrecoverable = 1, executed = 2 };

  std::uint8_t status = ok;
  std::uint8_t info = 0;

  bool succeeded() const { return status == ok || status == accepted; }
  bool asks_for_resend() const { return status == not_ready || status == page_fault; }
  friend bool operator==(Response, Response) = default;
};

struct TransportHeader {
  Transport mode = Transport::rtp;
  TpOpcode opcode = TpOpcode::data;
  bool last = false;
  bool wants_ack = false;
  bool fake = false;
  // Reserved bits, which transport/stamp.hpp uses where both ends have agreed to.
  std::uint8_t stamp_scale = 0;
  std::uint8_t stamp_high = 0;
  Response response;
  std::uint32_t source_tpn = 0;
  std::uint32_t destination_tpn = 0;
  std::uint32_t psn = 0;
  std::uint32_t msn = 0;
  // The CETPH. Its meaning follows from the channel's congestion algorithm.
  std::uint64_t congestion = 0;
  // The SAETPH. Its bitmap is the packet's payload.
  std::uint32_t max_received_psn = 0;

  bool carries_data() const { return opcode == TpOpcode::data || opcode == TpOpcode::utp_data; }
  bool has_feedback() const {
    return opcode == TpOpcode::ack_cc || opcode == TpOpcode::sack_cc || opcode == TpOpcode::cnp;
  }
  bool has_bitmap() const { return opcode == TpOpcode::sack || opcode == TpOpcode::sack_cc; }
};

// UPIH and EIDH. Under CFG 6 they take their short forms.
struct EntityHeader {
  bool present = false;
  std::uint32_t upi = 0;
  Eid source;
  Eid destination;
};

enum class Opcode : std::uint8_t {
  send = 0x00,
  send_immediate = 0x01,
  write = 0x03,
  write_immediate = 0x04,
  write_notify = 0x05,
  read = 0x06,
  compare_swap = 0x07,
  swap = 0x08,
  atomic_store = 0x09,
  atomic_load = 0x0A,
  fetch_add = 0x0B,
  fetch_sub = 0x0C,
  fetch_and = 0x0D,
  fetch_or = 0x0E,
  fetch_xor = 0x0F,
  management = 0x10,
  taack = 0x11,
  read_response = 0x12,
  atomic_response = 0x13,
  write_masked = 0x14,
  prefetch = 0x15,
  writeback = 0x17,
  writeback_masked = 0x18,
  // A vendor opcode: a write, and then an atomic add to the word that its NTFETAH names.
  write_add = 0x19,
};

constexpr bool is_send(Opcode op) { return op <= Opcode::send_immediate; }
constexpr bool is_atomic(Opcode op) {
  return op >= Opcode::compare_swap && op <= Opcode::fetch_xor;
}
constexpr bool is_response(Opcode op) {
  return op >= Opcode::taack && op <= Opcode::atomic_response;
}
constexpr bool is_masked(Opcode op) {
  return op == Opcode::write_masked || op == Opcode::writeback_masked;
}
constexpr bool has_notify(Opcode op) {
  return op == Opcode::write_notify || op == Opcode::write_add;
}
constexpr bool is_write(Opcode op) {
  return (op >= Opcode::write && op <= Opcode::write_notify) || op == Opcode::writeback ||
         op == Opcode::write_add || is_masked(op);
}
constexpr bool has_immediate(Opcode op) {
  return op == Opcode::send_immediate || op == Opcode::write_immediate;
}
constexpr bool takes_receive(Opcode op) { return is_send(op) || op == Opcode::write_immediate; }
// Whether the answer brings data back, which is what a fence waits for.
constexpr bool fetches(Opcode op) { return op == Opcode::read || is_atomic(op); }

enum class Order : std::uint8_t { none = 0, relaxed = 1, strong = 2 };

// INI_RC_Type. The specification gives 0 and 1 the same meaning; softub uses 1 for a send queue in
// ROL mode, whose writes and sends are answered by the transport's ack.
enum class Requester : std::uint8_t { queue = 0, rol_queue = 1, context = 2 };

// BTAH or ATAH, and every extension header. The opcode says which fields travel.
struct TransactionHeader {
  Opcode opcode = Opcode::write;
  Order order = Order::none;
  Requester requester = Requester::queue;
  bool has_token = false;
  bool has_function = false;
  bool poison = false;
  bool no_taack = false;
  bool ordered_completion = false;
  bool solicited = false;
  bool retry = false;
  bool wants_context = false;
  bool grants_context = false;
  bool exclusive = false;
  bool to_group = false;
  std::uint8_t function = 0;
  // If not 0, the data are elements of this type, which `function` combines with those in place.
  std::uint8_t element = 0;
  std::uint8_t hint = 0;
  Response response;
  std::uint16_t tassn = 0;
  std::uint32_t requester_id = 0;
  std::uint32_t target_id = 0;
  std::uint32_t token_id = 0;
  std::uint32_t token_value = 0;
  std::uint32_t length = 0;
  std::uint32_t offset_kib = 0;
  std::uint64_t address = 0;
  // IMMETAH or NTFETAH: the 8 extra bytes and the token that guards where they go.
  std::uint64_t extra = 0;
  std::uint64_t notify_address = 0;
  std::uint32_t extra_token_value = 0;
  std::uint32_t notify_token_id = 0;
  std::uint32_t message_length = 0;
  // The MGMTETAH, less its length field.
  std::uint16_t management = 0;

  static constexpr std::uint16_t management_response = 0x100;
  bool is_answer() const {
    return opcode == Opcode::management ? (management & management_response) != 0
                                        : is_response(opcode);
  }
};

// An Atomic_load with this function, which the specification does not use, touches no memory. Its
// operands are a question for the device itself, and its old value is the answer. One with another
// width than `question_width` is for a store's shard.
inline constexpr std::uint8_t ask_function = 15;
inline constexpr std::uint32_t question_width = 32;
inline bool is_question(const TransactionHeader& header) {
  return header.opcode == Opcode::atomic_load && header.function == ask_function;
}

struct Packet {
  LinkHeader link;
  NetworkHeader network;
  TransportHeader transport;
  EntityHeader entity;
  TransactionHeader transaction;
  // A masked write's payload starts with its BEETAH, which is a ninth of the whole.
  Payload payload;

  bool has_transaction() const { return transport.carries_data() && !transport.fake; }
  std::uint32_t count() const { return network.streamed != 0 ? network.streamed : 1; }
  // Only RTP has operations of several packets.
  bool ends_operation() const { return transport.last || transport.mode != Transport::rtp; }
};

// A packet that outlives the buffer it was parsed from or the memory it referred to.
class StoredPacket {
 public:
  StoredPacket() = default;
  explicit StoredPacket(const Packet& packet) : packet_(packet), bytes_(packet.payload.view()) {}

  // The result refers to this object's bytes.
  Packet get() const {
    Packet packet = packet_;
    if (packet.payload.data != nullptr) packet.payload.data = bytes_.data();
    return packet;
  }

 private:
  Packet packet_;
  Bytes bytes_;
};

}  // namespace softub
