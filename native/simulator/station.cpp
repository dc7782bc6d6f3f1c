#include "simulator/station.hpp"

#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

constexpr std::uint64_t all_memory = std::uint64_t{1} << 62;

std::uint32_t header_size(const Packet& packet, const FrameSizes& sizes) {
  const Opcode op = packet.transaction.opcode;
  if (packet.transport.mode == Transport::bypass) {
    if (is_response(op)) return sizes.memory_response;
    return sizes.memory_request + (op == Opcode::read ? sizes.load_payload : 0);
  }
  if (!packet.transport.carries_data()) return sizes.tpack;
  return op == Opcode::taack ? sizes.taack : sizes.data;
}

template <typename Kind>
void expect_arrival(const Kind& station, const Packet* packet) {
  prefetch<sizeof(Kind)>(&station);
  if (packet != nullptr) prefetch<sizeof(Packet)>(packet);
}

}  // namespace

Station::Station(Network& network, Node& node, Role role, std::uint32_t mtu,
                 const StationModel& model, Owner& owner)
    : network_(network),
      node_(node),

      model_(model),
      owner_(owner),
      cna_(node.cna + static_cast<Address>(role)),
      endpoint_({0, cna_}, model.profile, *this, Random(network.options.seed).next() + cna_),
      limits_{mtu, model.window, model.min_rto.value_or(network.min_rto()),
              network.line_rate(node)},
      timer_(network.add_timer([this] {
        endpoint_.tick(network_.now());
        settle();
      })) {
  TectEntry& memory = endpoint_.ummu.tect[endpoint_.eid];
  memory.stages = Stages::second;
  memory.second_stage.insert(0, all_memory, {});
  network.attach(node, entity_of(cna_), *this);
}

Station::~Station() {
  network_.remove_timer(timer_);
  network_.detach(node_, entity_of(cna_));
}

Response Station::take_receive(const TransactionHeader& /*header*/,
                               std::optional<std::uint32_t> /*token*/, const Arrival& /*arrival*/,
                               Receive& receive) {
  receive.local = Buffers(nullptr, max_send_size);
  return {};
}

void Station::deliver(FramePtr frame, Instant now) {
  endpoint_.receive(Route::any_port, frame->packet, now);
  node_.release(*frame);
  settle();
}

void Station::reroute() {
  endpoint_.reroute();
  network_.arm(timer_, network_.now());
}

void Station::settle() {
  flush();
  while (!completed_.empty()) owner_.on_complete(*completed_.pop_front());
}

void Station::arm_timer() {
  if (!model_.is_timed()) return;
  if (const Deadline due = endpoint_.deadline()) network_.arm(timer_, *due);
}

FramePtr Station::next_frame(std::uint16_t port, std::uint8_t vl) {
  FramePtr frame = network_.pool.make(Frame::Kind::packet);
  if (!endpoint_.pull(port, network_.now(), frame->packet, vl)) return {};
  frame->keep_payload();
  measure(*frame);
  return frame;
}

void Station::measure(Frame& frame) const {
  if (model_.frame_sizes) {
    frame.size = header_size(frame.packet, *model_.frame_sizes) + frame.packet.payload.size;
  } else {
    frame.measure(encoded_size(frame.packet, Framing::native));
  }
  frame.flits = (frame.size + model_.cell_size - 1) / model_.cell_size * cell_flits;
}

UrmaStation::UrmaStation(Network& network, Node& node, const StationModel& model, Owner& owner)
    : Station(network, node, Role::urma, model.mtu, model, owner), begun_(node.inner_port() + 1) {
  for (int port = 0; port <= node.inner_port(); ++port) endpoint_.add_port(cna_, 1);
}

std::shared_ptr<Peer> UrmaStation::peer(Station& far, std::uint8_t service_level) {
  const int count = std::clamp<int>(node_.inner_port(), 1, model_.channels);
  return endpoint_.peer(far.endpoint().eid, Transport::rtp,
                        spread_routes(count, far.cna(), service_level));
}

std::pair<Peer*, Peer*> UrmaStation::join(UrmaStation& far, const ChannelGroup& group) {
  std::vector<Route> routes;
  routes.reserve(group.ports.size());
  for (const auto& [own, other] : group.ports) {
    routes.push_back({.port = own, .address = far.cna_, .sl = group.priority, .far_port = other});
  }
  const std::shared_ptr<Peer> near = endpoint_.peer(far.endpoint_.eid, Transport::rtp, routes);
  endpoint_.activate(*near, network_.now());
  return {near.get(), far.endpoint_.accepted(endpoint_.eid, near->group)};
}

std::uint16_t UrmaStation::egress(const Route& route) {
  return node_.egress(cna_, route.address, route.lbf, !endpoint_.profile.detours);
}

Endpoint* UrmaStation::instant_setup(const Route& route, Route& back) {
  back = route;
  back.address = cna_;
  if (route.port != Route::any_port) std::swap(back.port, back.far_port);
  return &owner_.station_at(route.address).endpoint();
}

void UrmaStation::expect(std::uint16_t port, const Packet* packet, int step) {
  step == 0 ? expect_arrival(*this, packet) : endpoint_.expect(port, packet, step);
}

void UrmaStation::flush() {
  while (const auto port = endpoint_.take_woken_port()) network_.on_waiting(node_, *port);
  arm_timer();
}

FramePtr UrmaStation::pull(std::uint16_t port, std::uint8_t vl, Instant /*now*/) {
  // The first turn is picked among the node's input ports and then these channels.
  const std::uint32_t channels = endpoint_.waiting_channels(port, vl);
  if (endpoint_.profile.fixed_turns && channels != 0 && (begun_[port] & lane_bit(vl)) == 0) {
    begun_[port] |= lane_bit(vl);
    const std::uint32_t inputs = node_.inner_port();
    endpoint_.skip_turns(port, vl,
                         std::max((node_.index + port) % (inputs + channels), inputs) - inputs);
  }
  FramePtr frame = next_frame(port, vl);
  flush();
  return frame;
}

MemoryStation::MemoryStation(Network& network, Node& node, const StationModel& model, Owner& owner)
    : Station(network, node, Role::memory, max_mtu, model, owner) {
  endpoint_.add_port(cna_, 1);
}

std::shared_ptr<Peer> MemoryStation::peer(Station& far, std::uint8_t service_level) {
  return endpoint_.peer(far.endpoint().eid, Transport::bypass,
                        spread_routes(1, far.cna(), service_level));
}

void MemoryStation::deliver(FramePtr frame, Instant now) {
  last_request_count_ = frame->packet.network.spray_count;
  Station::deliver(std::move(frame), now);
}

void MemoryStation::expect(std::uint16_t /*port*/, const Packet* packet, int step) {
  if (step == 0) expect_arrival(*this, packet);
}

void MemoryStation::flush() {
  while (const LaneSet lanes = endpoint_.waiting_lanes(0)) {
    FramePtr frame = next_frame(0, std::countr_zero(lanes));
    if (!frame) continue;
    Packet& packet = frame->packet;
    packet.link.per_packet = model_.memory_spray;
    packet.link.shortest_only = !model_.memory_detours;
    if (model_.memory_spray) {
      // A response takes its request's way of choosing.
      const bool answers = is_response(packet.transaction.opcode);
      packet.network.spray_count = answers ? last_request_count_ : ++requests_sprayed_;
    }
    node_.submit(0, std::move(frame), network_.now());
  }
  arm_timer();
}

}  // namespace softub
