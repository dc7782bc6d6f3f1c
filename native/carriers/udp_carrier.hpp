#pragma once

#include <map>
#include <vector>

#include "carriers/faults.hpp"
#include "carriers/udp_runs.hpp"
#include "protocol/endpoint.hpp"

namespace softub {

// One port of an endpoint, as UB over Ethernet on a UDP socket. Faults act on what it sends.
class UdpCarrier {
 public:
  UdpCarrier(UdpSocket socket, Endpoint& endpoint, const Faults& faults);

  // Each returns whether it moved a packet.
  bool receive(Instant now);
  bool transmit(Instant now);

  // When a packet that a fault delayed is due to leave.
  Deadline deadline() const { return held_.empty() ? Deadline{} : held_.begin()->first; }
  RouteLimits limits(Address peer) const;
  UdpSocket& socket() { return socket_; }
  std::uint16_t port() const { return port_; }

 private:
  struct Held {
    Address to = 0;
    Bytes frame;
  };

  void deliver(Address from, ByteView frame, Instant now);
  void send(const Packet& packet, Instant now);

  UdpSocket socket_;
  Endpoint& endpoint_;
  std::uint16_t port_;
  std::optional<FaultInjector> faults_;
  std::multimap<Instant, Held> held_;
  std::size_t held_bytes_ = 0;

  Bytes incoming_{1 << 16};
  RunWriter runs_{socket_, endpoint_.counters.send_errors};
};

}  // namespace softub
