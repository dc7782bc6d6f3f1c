// Building a network, and what passes between it and its management.
#include "carriers/cables/network.hpp"

#include <algorithm>

#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

constexpr std::size_t max_reports = 65536;
constexpr std::uint32_t retry_depth = 32768;
constexpr Cable inner_cable{.bits_per_second = 3.2e12, .delay = {}};

}  // namespace

Network::Network(const Options& settings)
    : options(settings),
      shared_{settings.node, *this, pool, directory, Random(settings.seed)},
      now_(settings.start),
      report_timer_(add_timer([this] { report({Report::timer}); })) {}

Network::~Network() = default;

Node& Network::add_node(Guid guid, std::uint16_t ports, std::optional<Duration> allocation_time) {
  Node& added = nodes_.emplace_back(shared_, nodes_.size(), guid, ports);
  wires_.emplace_back(ports + 1,
                      Wire{.allocation_time = allocation_time.value_or(options.allocation_time)});
  Wire& inner = lay(added, added.inner_port(), inner_cable, options.link);
  inner.far = &inner;
  added.assume_up(inner.port, {guid, inner.port});
  return added;
}

Network::Wire& Network::lay(Node& node, std::uint16_t port, const Cable& cable,
                            const LinkOptions& link) {
  node.add_link(port, link, cable.bits_per_second, cable.delay);
  worst_ = {std::min(worst_.bits_per_second, cable.bits_per_second),
            std::max(worst_.delay, cable.delay)};
  Wire& laid = wire(node, port);
  laid = {.node = &node,
          .state = &node.port(port),
          .port = port,
          .allocation_time = laid.allocation_time,
          .cable = cable};
  return laid;
}

void Network::connect(Node& a, std::uint16_t a_port, Node& b, std::uint16_t b_port,
                      const Cable& cable, bool trained) {
  LinkOptions link = options.link;
  link.retry_depth = cable.error_rate > 0 ? retry_depth : 0;
  // A request and its answer may each wait behind a packet and a retry set.
  link.retry_timeout = 1us + 2 * (cable.delay + cable.time_to_send(2 * max_frame_size));
  Wire& near = lay(a, a_port, cable, link);
  Wire& far = lay(b, b_port, cable, link);
  near.far = &far;
  far.far = &near;
  if (!trained) {
    plug(a, a_port, true);
    return;
  }
  a.assume_up(a_port, {b.guid, b_port});
  b.assume_up(b_port, {a.guid, a_port});
}

void Network::connect(Node& node, std::uint16_t port, const Cable& cable, const LinkOptions& link,
                      Sink sink) {
  lay(node, port, cable, link).sink = std::move(sink);
  plug(node, port, true);
}

void Network::receive(Node& node, std::uint16_t port, FramePtr frame) {
  if (frame) {
    if (observed_) capture(wire(node, port), CaptureFile::inbound, *frame);
    node.receive(port, std::move(frame), now_);
  } else {
    node.port(port).link->on_damage();
    on_sendable(node, port);
  }
}

void Network::plug(Node& node, std::uint16_t port, bool plugged) {
  Wire& near = wire(node, port);
  for (Wire* end : {&near, near.far}) {
    if (end == nullptr || end->node == nullptr) continue;
    Link& link = *end->node->port(end->port).link;
    plugged ? link.start(now_) : link.stop();
    end->node->check_link(end->port, now_);
    make_ready(*end);
  }
}

void Network::change_cable(Node& node, std::uint16_t port, double bits_per_second,
                           double error_rate) {
  Cable& cable = wire(node, port).cable;
  cable = {bits_per_second, cable.delay, error_rate};
}

std::vector<Network::PortId> Network::take_busy_ports() {
  std::vector<PortId> ports;
  std::erase_if(busy_, [&](Wire* each) {
    const Node::Port& port = *each->state;
    if (each->far != each) ports.push_back({each->node->index, each->port});
    each->busy = port.queued != 0 || port.stalled != 0;
    return !each->busy;
  });
  return ports;
}

double Network::line_rate(const Node& node) const {
  double slowest = inner_cable.bits_per_second;
  for (const Wire& each : wires_[node.index]) {
    if (each.node != nullptr) slowest = std::min(slowest, each.cable.bits_per_second);
  }
  return slowest;
}

// Credits hold packets up instead of dropping them, so an ack can be late by several windows, and
// on a long link each buffer's worth takes a round trip.
Duration Network::min_rto() const {
  constexpr std::uint32_t backlog = 16 << 20;
  constexpr std::uint32_t most_hops = 16;
  const std::uint32_t refills = (2 << 20) / options.link.buffer;
  return worst_.time_to_send(backlog) + 2 * (most_hops + refills) * worst_.delay;
}

bool Network::send_management(Node& node, ByteView packet) {
  FramePtr frame = pool.make(Frame::Kind::management);
  frame->bytes.resize(lph_size);
  frame->bytes.insert(frame->bytes.end(), packet.begin(), packet.end());
  if (!decode_management(frame->bytes, frame->packet)) return false;
  frame->packet.link = {.cfg = Cfg::cna16};
  frame->measure(frame->bytes.size());
  node.submit(0, std::move(frame), now_);
  return true;
}

void Network::set_directory(Eid eid, Address cna, std::uint32_t upi) {
  const Address before = directory.set(eid, cna, upi);
  if (before == cna) return;
  for (const auto& [place, entity] : entities_) entity->on_move(eid, before, cna, now_);
}

void Network::attach(Node& node, std::uint8_t number, Entity& entity) {
  node.attach(number, &entity);
  entities_[{node.index, number}] = &entity;
  for (Wire& each : wires_[node.index]) {
    if (each.entity == nullptr) each.entity = &entity;
  }
}

void Network::detach(Node& node, std::uint8_t number) {
  node.attach(number, nullptr);
  entities_.erase({node.index, number});
  for (Wire& each : wires_[node.index]) each.entity = nullptr;
  report({Report::detached, node.index, number});
}

void Network::report(Report news) {
  reports_.push_back(std::move(news));
  news_ = true;
}

void Network::on_link(Node& node, std::uint16_t port, bool up) {
  if (reports_.size() >= 2 * max_reports) return;
  report({up ? Report::link_up : Report::link_down, node.index, port});
}

void Network::on_management(Node& node, std::uint16_t in_port, ByteView packet) {
  if (reports_.size() >= max_reports) return;
  report({Report::management, node.index, in_port, {packet.begin(), packet.end()}});
}

}  // namespace softub
