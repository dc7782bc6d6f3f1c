#pragma once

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
  // As in ns-3-UB: input ports take turns instead of sources, and a turn of DWRR takes one round;
  // paths are chosen by its hash.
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
class alignas(cache_line) Node {
 public:
  struct alignas(cache_line) Port {
    // What a packet touches comes first: when it is queued here, and when it is sent or received.
    static constexpr std::size_t queue_size = 3 * cache_line;
    static constexpr std::size_t hot_size = queue_size + Link::hot_size;
    static constexpr std::uint8_t unused = 0xFF;

    // For how long some lane has had work and no credit.
    Duration time_stalled(Instant now) const {
      return stalled_before + (stalled != 0 ? now - stall_began : Duration{});
    }
    std::uint64_t bytes_queued(std::uint8_t vl) const {
      return vl == first_vl ? first_lane.bytes() : vl < lanes.size() ? lanes[vl].bytes() : 0;
    }

    // Allocated and paid for, and next on the wire.
    FrameQueue egress;
    LaneSet queued = 0;
    // The lanes that have work and no credit, and those of them that had none at `stalled_at`.
    LaneSet stalled = 0;
    LaneSet long_stalled = 0;
    // The link's state, as last acted on.
    bool up = false;
    // Most ports only ever use one lane, so the first to be used is kept at hand.
    std::uint8_t first_vl = unused;
    LaneQueue first_lane;
    std::uint32_t epoch = 0;
    PortCounters counters;
    std::optional<Link> link;

    std::vector<LaneQueue> lanes;
    LaneScheduler scheduler;
    Marker marker;
    Instant stalled_at;
    Duration queue_timeout{};
    Instant stall_began;
    Duration stalled_before{};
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
      : index(number), guid(own_guid), shared_(shared), ports_(ports + 1), ports_down_(ports + 1) {}

  std::uint16_t inner_port() const { return ports_.size() - 1; }
  Port& port(std::uint16_t number) { return ports_[number]; }
  Link& add_link(std::uint16_t number, const LinkOptions& options, double bits_per_second,
                 Duration delay);
  // Brings the link up in no time. The far end must do the same.
  void assume_up(std::uint16_t number, const Link::End& far);
  // Call after anything that may have brought the port's link up or down.
  void check_link(std::uint16_t number, Instant now) {
    const Port& port = ports_[number];
    if (port.epoch != port.link->epoch() || port.up != port.link->up()) follow_link(number, now);
  }

  void set_routes(RouteTable table, Instant now);
  Registration& registration(std::uint8_t entity);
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

  // Whether a round of the port's allocator will find nothing, unless on_waiting() is called first.
  bool is_idle(std::uint16_t number) const {
    const Port& port = ports_[number];
    return port.egress.empty() && (waiting_lanes(number) | port.stalled) == 0;
  }
  // One round of the port's allocator, which moves a packet or a DWRR turn to its egress queue.
  bool allocate(std::uint16_t number, Instant now);
  // The next frame for the port's wire.
  FramePtr transmit(std::uint16_t number, Instant now);
  void tick(std::uint16_t number, Instant now);
  bool has_timers(std::uint16_t number) const {
    return ports_[number].long_stalled != 0 || ports_[number].link->has_timers();
  }
  Deadline deadline(std::uint16_t number) const;
  // These fetch the memory that routing a frame, or a port's next round, will need. They take steps
  // from 0, each of which reads what the one before has fetched. The first may name a port.
  std::optional<std::uint16_t> expect(const Frame& frame, int step);
  void expect_round(Port& port, int step);

  const std::uint32_t index;
  const Guid guid;
  Address cna = 0;

 private:
  // Egress ports, of which the first `shortest` are on a shortest path.
  struct Candidates {
    std::span<const std::uint16_t> ports;
    std::size_t shortest = 0;
  };

  // Where packets go: node_routing.cpp.
  void forward(FramePtr frame, Instant now);
  void follow_path(FramePtr frame);
  Candidates gather_candidates(const Ways& ways, bool shortest_only, std::uint16_t in_port);
  std::optional<std::uint16_t> select(Frame& frame);
  std::size_t least_loaded(std::span<const std::uint16_t> ports, std::size_t first,
                           std::uint8_t vl) const;
  void accept(FramePtr frame, Instant now);
  bool admits(const Registration& target, const Packet& packet);
  bool resolve_ip(Packet& packet) const;
  bool admits_ip(const Registration& target, const Packet& packet);
  void drop(FramePtr frame, std::uint64_t& counter);

  // When they go: node.cpp.
  void follow_link(std::uint16_t number, Instant now);
  LaneSet waiting_lanes(std::uint16_t number) const;
  LaneQueue& lane_of(std::uint16_t number, std::uint8_t vl);
  void enqueue(std::uint16_t number, FramePtr frame);
  bool allocate_turn(std::uint16_t number, LaneSet eligible, Instant now);
  void admit(Port& port, std::uint8_t vl, FramePtr frame, Instant now);
  FramePtr take(std::uint16_t number, std::uint8_t vl, Instant now);
  FramePtr pull_local(std::uint16_t number, std::uint8_t vl, Instant now);
  FrameQueue drain(std::uint16_t number, LaneSet lanes);
  Deadline deadlock_deadline(const Port& port) const;
  void note_stalls(std::uint16_t number, LaneSet stalled, Instant now);

  Shared& shared_;
  std::vector<Port> ports_;
  std::uint16_t ports_down_;
  std::uint8_t next_attached_ = 0;
  bool has_routes_ = false;
  std::vector<Entity*> attached_;
  // By Entity number.
  std::vector<Registration> entities_;
  RouteTable routes_;
  Deadline routes_replaced_;
  PortList candidates_;

 public:
  NodeCounters counters;
  Address last_unroutable = 0;
};

}  // namespace softub
