#pragma once

#include "protocol/link/frame.hpp"
#include "protocol/link/lanes.hpp"

namespace softub {

// A device, as the node that it sits in sees it. It either hands the node its packets with
// Node::submit(), or has the node's ports pull them.
class Entity {
 public:
  virtual ~Entity() = default;

  // It must give the frame to Node::release() once it has taken the packet.
  virtual void deliver(FramePtr frame, Instant now) = 0;
  // The directory has changed. Either CNA is 0 for nowhere.
  virtual void on_move(Eid eid, Address from, Address to, Instant now) = 0;

  // A packet that it submitted has left the node's buffer.
  virtual void on_freed(const Frame& /*frame*/) {}

  virtual LaneSet waiting_lanes(std::uint16_t /*port*/) const { return 0; }
  virtual std::uint32_t waiting_channels(std::uint16_t /*port*/, std::uint8_t /*vl*/) { return 0; }
  virtual FramePtr pull(std::uint16_t /*port*/, std::uint8_t /*vl*/, Instant /*now*/) { return {}; }
  // Node::egress() may now give other answers.
  virtual void reroute() {}

  // The port will soon deliver this packet or, with none, pull. See Endpoint::expect().
  virtual void expect(std::uint16_t /*port*/, const Packet* /*packet*/, int /*step*/) {}
};

}  // namespace softub
