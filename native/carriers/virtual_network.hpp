// Endpoints, links and switches in virtual time. Every port has an allocator whose rounds each
// move one packet into its egress queue, and every node stores and then forwards.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "carriers/faults.hpp"
#include "protocol/endpoint.hpp"

namespace softub {

// The bytes that headers add on a link, for models that do not use the real encoding.
struct FrameSizes {
  std::uint32_t data = 0;
  std::uint32_t taack = 0;
  std::uint32_t tpack = 0;
};

struct VirtualLink {
  double bits_per_second = 400e9;
  Duration delay = 20ns;
  Faults faults;
};

class VirtualNetwork {
 public:
  struct Options {
    Duration allocation_time = 10ns;
    std::optional<FrameSizes> frame_sizes;
    bool instant_setup = false;
    Instant start;
  };
  // Sees each frame that a device sends, LPH to ICRC, and returns whether to let it through.
  using Tap = std::function<bool(Address sender, ByteView frame)>;

  explicit VirtualNetwork(const Options& settings) : options(settings), now_(settings.start) {}

  // A node's number is its address. A switch reaches the nodes that it is linked to.
  Address add_node(bool is_switch);
  void link(Address a, Address b, const VirtualLink& link);
  // Gives the endpoint one port for each of the node's links. `after_work` runs whenever the
  // endpoint has taken a packet or a tick. A null endpoint unplugs the node.
  void attach(Address node, Endpoint* endpoint, std::function<void()> after_work);
  // Call after giving the node's endpoint work.
  void kick(Address node);
  // Hands a frame to a node as if it had arrived on its first port.
  void inject(Address node, ByteView frame);

  // Runs one event, unless there is none up to `limit`: then time moves on to `limit`.
  bool step(Instant limit);

  Instant now() const { return now_; }
  Endpoint* endpoint(Address node) const { return nodes_.at(node).endpoint; }
  std::size_t port_count(Address node) const { return nodes_.at(node).ports.size(); }

  const Options options;
  Tap tap;

 private:
  struct Frame {
    StoredPacket packet;
    std::uint32_t size = 0;
    Address destination = 0;
    bool damaged = false;
    Duration extra_delay{};
    int copies = 1;
  };
  struct Port {
    Address node = 0;
    std::uint16_t number = 0;
    Port* far = nullptr;
    VirtualLink link;
    FaultInjector faults;
    // In a switch, what waits for this port, by the port it came in on.
    std::vector<Fifo<Frame>> waiting;
    std::size_t next_input = 0;
    Fifo<Frame> egress;
    bool sending = false;
    bool in_round = false;
    bool wants_another_round = false;
  };
  struct Node {
    bool is_switch = false;
    std::vector<Port*> ports;
    Endpoint* endpoint = nullptr;
    std::function<void()> after_work;
    Deadline timer;
  };

  void at(Instant time, std::function<void()> event);
  void request_round(Port& port);
  void end_round(Port& port);
  std::optional<Frame> pull_from_device(Port& port);
  static std::optional<Frame> pull_from_inputs(Port& port);
  void send_next(Port& port);
  void arrive(Port& port, const Frame& frame);
  void arm_timer(Address node);

  Instant now_;
  std::deque<Node> nodes_;
  std::deque<Port> ports_;
  // Events of one instant run in the order they were scheduled.
  std::multimap<Instant, std::function<void()>> events_;
};

}  // namespace softub
