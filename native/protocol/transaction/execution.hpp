#pragma once

#include <optional>

#include "protocol/host.hpp"

namespace softub {

inline constexpr Response aborted{Response::error, Response::aborted};
inline constexpr Response unsupported{Response::error, Response::unsupported};
inline constexpr Response accelerator_failed{Response::error, Response::accelerator};

// One incoming segment, as the Home carries it out packet by packet. After a failure its
// remaining packets change nothing.
class Execution {
 public:
  void begin(Eid source, std::uint32_t source_id);
  void run(Context& context, const Packet& packet, bool placed, bool last);
  // Gives back any receive that an unfinished Send holds.
  void abandon(Context& context);
  // The same, and fails that Send.
  void drop_receive(Context& context);
  std::optional<Receive>& receive() { return receive_; }

  std::uint32_t source_id() const { return arrival_.source_id; }

  Response response;
  // The old value of an atomic, or the bytes of a short read.
  Bytes result;

 private:
  void write(Context& context, const Packet& packet, bool placed, bool last);
  void reduce(Context& context, const Packet& packet);
  void write_masked(Context& context, const Packet& packet);
  void read(Context& context, const Packet& packet);
  void atomic(Context& context, const Packet& packet);
  void send(Context& context, const Packet& packet, bool last);

  // False if a cache has the memory, or had it and was lost.
  bool is_admitted(Context& context, const Packet& packet, bool last);
  bool allowed(Context& context, const Access& access);
  // The memory for an atomic. If it is empty, the request has failed.
  ByteSpan atomic_cell(Context& context, const Access& access);
  bool take_receive(Context& context, const TransactionHeader& header, std::uint32_t token);
  void deliver(Context& context, const TransactionHeader& header);

  std::optional<Receive> receive_;
  Arrival arrival_;
  // All the memory of the segment.
  Span span_;
  bool first_ = true;
};

// Whether the packet would change memory that its sender is barred from.
bool is_barred(const Context& context, Eid source, const Packet& packet);

// Stores a Write packet's payload, if the UMMU allows it.
Response write_payload(Context& context, const Packet& packet, bool last);

// The first `length` bytes of the memory that a read names, if the UMMU allows it.
std::optional<Buffers> find_memory(Context& context, const TransactionHeader& header,
                                   std::uint32_t length);

}  // namespace softub
