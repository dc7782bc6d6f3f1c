#pragma once

#include "carriers/cables/network.hpp"
#include "device/fabric/attachment.hpp"
#include "os/system.hpp"

namespace softub {

// A live device, seen from its node. Nothing that it writes is trusted.
class RingEntity final : Entity {
 public:
  // Welcomes the device at the other end of `socket`.
  RingEntity(Network& network, Node& node, Fd socket, const FabricTerms& terms);
  ~RingEntity() override;
  RingEntity(const RingEntity&) = delete;
  RingEntity& operator=(const RingEntity&) = delete;

  int fd() const { return socket_.get(); }
  // False once the device has gone.
  bool serve_socket();
  // Each returns whether it moved a packet.
  bool receive();
  bool flush(Instant now);
  // Whether something waits for the device to make room.
  bool blocked() const { return !held_.empty() || !outbox_.empty(); }
  bool fall_asleep() { return reader_.fall_asleep(); }
  void wake_up() { reader_.wake_up(); }

 private:
  void deliver(FramePtr frame, Instant now) override;
  void on_move(Eid eid, Address from, Address to, Instant now) override;
  void on_freed(const Frame& frame) override;
  bool is_genuine(const Frame& frame) const;
  bool is_genuine_ip(const Packet& packet) const;
  bool write(Frame& frame);
  AttachmentMessage::Kind judge(Address peer);
  void tell(const AttachmentMessage& message);

  Network& network_;
  Node& node_;
  Fd socket_;
  const FabricTerms terms_;
  SharedMemory shared_{"softub-attachment", sizeof(AttachmentMemory)};
  AttachmentMemory& memory_ = *reinterpret_cast<AttachmentMemory*>(shared_.mapping.data());
  RingReader<AttachmentMemory::Ring> reader_{memory_.to_node};
  RingWriter<AttachmentMemory::Ring> writer_{memory_.to_device};
  std::array<std::uint32_t, virtual_lanes> taken_{};
  std::array<std::uint32_t, virtual_lanes> freed_{};
  // What the ring has had no room for, and since when it has had none.
  FrameQueue held_;
  Deadline full_since_;
  bool unpublished_ = false;
  Fifo<AttachmentMessage> outbox_;
};

}  // namespace softub
