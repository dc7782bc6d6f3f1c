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

}  // namespace

Station::Station(Network& network, Node& node, Role role, const StationModel& model, Owner& owner)
    : network_(network),
      node_(node),
      role_(role),
      model_(model),
      owner_(owner),
      cna_(node.cna + static_cast<Address>(role)),
      limits_{role == Role::urma ? model.mtu : max_mtu, model.window,
              model.patience.value_or(network.patience()), network.line_rate(node)},
      endpoint_({0, cna_}, model.profile, *this, Random(network.options.seed).next() + cna_),
      timer_(network.add_timer([this] {
        endpoint_.tick(network_.now());
        settle();
      })) {
  const int ports = role == Role::urma ? node.inner_port() + 1 : 1;
  for (int port = 0; port < ports; ++port) endpoint_.add_port(cna_, 1);
  begun_.resize(ports);
  TectEntry& memory = endpoint_.ummu.tect[endpoint_.eid];
  memory.stages = Stages::second;
  memory.second_stage.insert(0, all_memory, {});
  network.attach(node, entity_of(cna_), *this);
}

Station::~Station() {
  network_.remove_timer(timer_);
  network_.detach(node_, entity_of(cna_));
}

std::shared_ptr<Peer> Station::peer(const Station& far, std::uint8_t service_level) {
  const bool urma = role_ == Role::urma;
  const int count = urma ? std::clamp<int>(node_.inner_port(), 1, model_.channels) : 1;
  std::vector<Route> routes(count, {Route::any_port, far.cna_, service_level});
  for (int i = 0; i < count; ++i) routes[i].lbf = i;
  return endpoint_.peer(far.endpoint_.eid, urma ? Transport::rtp : Transport::bypass, routes);
}

std::pair<Peer*, Peer*> Station::join(Station& far, const ChannelGroup& group) {
  std::vector<Route> routes;
  routes.reserve(group.ports.size());
  for (const auto& [own, other] : group.ports) {
    routes.push_back({.port = own, .address = far.cna_, .sl = group.priority, .far_port = other});
  }
  const std::shared_ptr<Peer> near = endpoint_.peer(far.endpoint_.eid, Transport::rtp, routes);
  endpoint_.activate(*near, network_.now());
  return {near.get(), far.endpoint_.accepted(endpoint_.eid, near->group)};
}

std::uint16_t Station::egress(const Route& route) {
  if (role_ == Role::memory) return 0;
  return node_.egress(cna_, route.address, route.lbf, !endpoint_.profile.detours);
}

Endpoint* Station::instant_setup(const Route& route, Route& back) {
  back = route;
  back.address = cna_;
  if (route.port != Route::any_port) std::swap(back.port, back.far_port);
  return &owner_.station_at(route.address).endpoint_;
}

Response Station::take_receive(const TransactionHeader& /*header*/,
                               std::optional<std::uint32_t> /*token*/, Receive& receive) {
  receive.local = Buffers(nullptr, max_send_size);
  return {};
}

void Station::deliver(FramePtr frame, Instant now) {
  last_request_count_ = frame->packet.network.spray_count;
  endpoint_.receive(Route::any_port, frame->packet, now);
  node_.release(*frame);
  settle();
}

void Station::reroute() {
  endpoint_.reroute();
  network_.arm(timer_, network_.now());
}

void Station::expect(std::uint16_t port, const Packet* packet, int step) {
  if (step == 0) {
    prefetch<sizeof(Station)>(this);
    if (packet != nullptr) prefetch<sizeof(Packet)>(packet);
  } else if (role_ == Role::urma) {
    endpoint_.expect(port, packet, step);
  }
}

void Station::settle() {
  flush();
  while (!completed_.empty()) owner_.on_complete(*completed_.pop_front());
}

void Station::flush() {
  while (const LaneSet lanes = role_ == Role::memory ? endpoint_.waiting_lanes(0) : 0) {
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
  while (const auto port = endpoint_.take_woken_port()) {
    if (role_ == Role::urma) network_.on_waiting(node_, *port);
  }
  if (const Deadline due = model_.is_timed() ? endpoint_.deadline() : Deadline{})
    network_.arm(timer_, *due);
}

LaneSet Station::waiting_lanes(std::uint16_t port) const {
  return role_ == Role::urma ? endpoint_.waiting_lanes(port) : 0;
}

std::uint32_t Station::waiting_channels(std::uint16_t port, std::uint8_t vl) {
  return role_ == Role::urma ? endpoint_.waiting_channels(port, vl) : 0;
}

FramePtr Station::pull(std::uint16_t port, std::uint8_t vl, Instant /*now*/) {
  if (role_ != Role::urma) return {};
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

}  // namespace softub
