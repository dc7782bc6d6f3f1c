#pragma once

#include <map>
#include <set>

#include "protocol/link/link.hpp"
#include "protocol/network/directory.hpp"
#include "protocol/network/egress.hpp"
#include "protocol/network/entity.hpp"
#include "protocol/network/marker.hpp"
#include "protocol/network/route_table.hpp"

namespace softub {

struct NodeOptions {
  Scheduling scheduling;
  // Packets that may be sprayed take the shortest queue, instead of each port in turn.
  bool adaptive = false;
  // As in ns-3-UB: input ports take turns instead of sources, and paths are chosen by its hash.
  bool turns_by_port = false;
  bool murmur = false;
  Congestion congestion = Congestion::none;
  // Tables are checked one set at a time, so an old set and a new one can deadlock. A lane that
  // stalls about when its node's table is replaced therefore loses its queue after this long.
  Duration queue_timeout = 10ms;
};

class Node;

// What a node needs from whatever moves its frames and its time.
class NodeHost {
 public:
  virtual ~NodeHost() = default;
  // There may be a packet to allocate() on this port.
  virtual void on_waiting(Node& node, std::uint16_t port) = 0;
  // The port may have something to transmit(), or an earlier deadline.
  virtual void on_sendable(Node& node, std::uint16_t port) = 0;
  virtual void on_link(Node& node, std::uint16_t port, bool up) = 0;
  // `packet` runs from the network header on.
  virtual void on_management(Node& node, std::uint16_t in_port, ByteView packet) = 0;
};

// A switch, or a controller, which also relays. It stores and forwards, and has no clock.
//
// After its real ports comes the inner port, which leads back into the node. It takes what one of
// its Entities sends to another, or to where no route leads.
class Node {
 public:
  struct Port {
    // For how long some lane has had work and no credit.
    Duration time_stalled(Instant now) const {
      return stalled_before + (stalled != 0 ? now - stall_began : Duration{});
    }

    std::optional<Link> link;
    PortCounters counters;
    std::vector<LaneQueue> lanes;
    LaneSet queued = 0;
    LaneScheduler scheduler;
    Marker marker;
    // Allocated and paid for, and next on the wire.
    FrameQueue egress;
    // The lanes that have work and no credit, and those of them that had none at `stalled_at`.
    LaneSet stalled = 0;
    LaneSet long_stalled = 0;
    Instant stalled_at;
    Duration queue_timeout{};
    Instant stall_began;
    Duration stalled_before{};
    // The link's state, as last acted on.
    bool up = false;
    std::uint32_t epoch = 0;
  };
  // What the UBFM has written for an Entity.
  struct Registration {
    Eid eid;
    std::uint32_t upi = 0;
    // Who may send it requests. Without a list, all of its partition may.
    std::optional<std::set<Eid>> allowed;
    Entity* entity = nullptr;
    std::uint32_t epoch = 0;
  };
  struct Shared {
    NodeOptions options;
    NodeHost& host;
    FramePool& pool;
    Directory& directory;
    Random random;
    // Decides which flows share a path.
    std::uint64_t salt = random.next();
  };

  Node(Shared& shared, std::uint32_t number, Guid own_guid, std::uint16_t ports)
      : index(number), guid(own_guid), shared_(shared), ports_(ports + 1) {}

  std::uint16_t inner_port() const { return ports_.size() - 1; }
  Port& port(std::uint16_t number) { return ports_[number]; }
  Link& add_link(std::uint16_t number, const LinkOptions& options, double bits_per_second,
                 Duration delay);
  // Call after anything that may have brought the port's link up or down.
  void check_link(std::uint16_t number, Instant now);

  void set_routes(RouteTable table, Instant now);
  Registration& registration(std::uint8_t entity) { return entities_[entity]; }
  // Null detaches it.
  void attach(std::uint8_t entity, Entity* device);

  // From the wire.
  void receive(std::uint16_t number, FramePtr frame, Instant now);
  // From an Entity, or with `entity` 0 from the node's management.
  void submit(std::uint8_t entity, FramePtr frame, Instant now);
  // The frame has left the buffer that it came into.
  void release(Frame& frame);
  // The port for a channel of one of its Entities. Successive LBFs go round the ports.
  std::uint16_t egress(Address source, Address destination, std::uint8_t lbf, bool shortest_only);

  // One round of the port's allocator, which moves at most one packet to its egress queue.
  bool allocate(std::uint16_t number, Instant now);
  // The next frame for the port's wire.
  FramePtr transmit(std::uint16_t number, Instant now);
  void tick(std::uint16_t number, Instant now);
  Deadline deadline(std::uint16_t number) const;

  const std::uint32_t index;
  const Guid guid;
  Address cna = 0;
  NodeCounters counters;
  Address last_unroutable = 0;

 private:
  // Where packets go: node_routing.cpp.
  void forward(FramePtr frame, Instant now);
  void follow_path(FramePtr frame);
  std::size_t gather_candidates(const Ways& ways, bool shortest_only, std::uint16_t in_port);
  std::optional<std::uint16_t> select(Frame& frame);
  std::size_t least_loaded(std::size_t first, std::uint8_t vl) const;
  void accept(FramePtr frame, Instant now);
  bool admits(const Registration& target, const Packet& packet);
  void drop(FramePtr frame, std::uint64_t& counter);

  // When they go: node.cpp.
  LaneQueue& lane_of(std::uint16_t number, std::uint8_t vl);
  void enqueue(std::uint16_t number, FramePtr frame);
  FramePtr take(std::uint16_t number, std::uint8_t vl, Instant now);
  FramePtr pull_local(std::uint16_t number, std::uint8_t vl, Instant now);
  FrameQueue drain(Port& port, LaneSet lanes);
  Deadline deadlock_deadline(const Port& port) const;
  void note_stalls(std::uint16_t number, LaneSet stalled, Instant now);

  Shared& shared_;
  std::vector<Port> ports_;
  RouteTable routes_;
  bool has_routes_ = false;
  Deadline routes_replaced_;
  std::map<std::uint8_t, Registration> entities_;
  std::vector<Entity*> attached_;
  std::size_t next_attached_ = 0;
  PortList candidates_;
};

}  // namespace softub
