// A channel may have a reliable byte stream beside its datagrams. The two share one run of PSNs, so
// what a lost stream had not delivered is resent in datagrams, and still arrives once, in order.
#pragma once

#include <memory>

#include "protocol/packet/codec.hpp"
#include "protocol/transport/operation.hpp"

namespace softub {

// Its carrier sets the flags, and then wakes the channel.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // The channel has work that would suit it, and it is not open.
  virtual void on_bulk(Instant now) = 0;
  // Nothing that it carries has been acknowledged for long, so it must be given up.
  virtual void on_stall(Instant now) = 0;

  bool open = false;
  // It takes nothing more for now.
  bool full = false;
  // What it was given may never arrive. The sender clears this.
  bool lost = false;
  // The last data came by it, so their answers go by it. The channel sets this.
  bool heard = false;
};

class StreamSource {
 public:
  virtual ~StreamSource() = default;
  // `opens` says whether this end opened the channel.
  virtual std::shared_ptr<ByteStream> attach(const Route& route, const Terms& terms,
                                             bool opens) = 0;
};

// Makes an operation's header that of its packet at `offset`.
inline void narrow(TransactionHeader& header, std::uint32_t offset, bool last) {
  header.address += offset;
  header.offset_kib = (header.offset_kib + offset / 1024) & psn_mask;
  if (!last && is_write(header.opcode)) header.opcode = Opcode::write;
  if (!last && is_send(header.opcode)) header.opcode = Opcode::send;
}

// Whether it has as many packets as it says.
inline bool is_whole_train(const Packet& train, std::uint32_t mtu) {
  const std::uint32_t size = train.payload.size;
  return train.has_transaction() && (size + mtu - 1) / mtu == train.network.streamed;
}

inline Packet packet_of(const Packet& train, std::uint32_t index, std::uint32_t mtu) {
  const bool final = index + 1 == train.network.streamed;
  Packet packet = train;
  packet.network.streamed = 1;
  packet.transport.psn = (train.transport.psn + index) & psn_mask;
  packet.transport.last = final && train.transport.last;
  packet.transport.wants_ack = final && train.transport.wants_ack;
  const std::uint32_t offset = index * mtu;
  narrow(packet.transaction, offset, packet.transport.last);
  packet.payload = {train.payload.data + offset, std::min(mtu, train.payload.size - offset)};
  return packet;
}

}  // namespace softub
