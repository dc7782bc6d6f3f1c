#include "carriers/virtual_network.hpp"

#include <cmath>

#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

std::uint32_t modelled_size(const Packet& packet, const FrameSizes& sizes) {
  if (!packet.transport.carries_data()) return sizes.tpack;
  const bool taack = packet.transaction.opcode == Opcode::taack;
  return (taack ? sizes.taack : sizes.data) + packet.payload.size;
}

}  // namespace

Address VirtualNetwork::add_node(bool is_switch) {
  nodes_.emplace_back().is_switch = is_switch;
  return nodes_.size() - 1;
}

void VirtualNetwork::link(Address a, Address b, const VirtualLink& link) {
  const auto add_port = [&](Address node) -> Port& {
    std::vector<Port*>& own = nodes_.at(node).ports;
    Faults faults = link.faults;
    faults.seed = Random(faults.seed).next() + ports_.size();
    const auto number = static_cast<std::uint16_t>(own.size());
    ports_.push_back({node, number, nullptr, link, FaultInjector(faults, 2us)});
    return *own.emplace_back(&ports_.back());
  };
  Port& near = add_port(a);
  Port& far = add_port(b);
  near.far = &far;
  far.far = &near;
}

void VirtualNetwork::attach(Address address, Endpoint* endpoint, std::function<void()> after_work) {
  Node& node = nodes_.at(address);
  node.endpoint = endpoint;
  node.after_work = std::move(after_work);
  for (std::size_t i = 0; endpoint != nullptr && i < node.ports.size(); ++i) {
    endpoint->add_port(address, 1);
  }
}

void VirtualNetwork::kick(Address address) {
  Node& node = nodes_.at(address);
  if (node.endpoint == nullptr) return;
  node.after_work();
  for (Port* port : node.ports) {
    if (port->egress.empty() && node.endpoint->may_send(port->number)) request_round(*port);
  }
  arm_timer(address);
}

void VirtualNetwork::arm_timer(Address address) {
  Node& node = nodes_[address];
  const Deadline deadline = node.endpoint->deadline();
  if (!deadline || (node.timer && *node.timer <= *deadline)) return;
  node.timer = deadline;
  at(std::max(*deadline, now_), [this, address, deadline] {
    Node& due = nodes_[address];
    if (due.timer != deadline) return;
    due.timer.reset();
    if (due.endpoint != nullptr) due.endpoint->tick(now_);
    kick(address);
  });
}

void VirtualNetwork::inject(Address node, ByteView frame) {
  Endpoint* target = endpoint(node);
  if (target == nullptr) return;
  Packet packet;
  const DecodeResult result = decode(frame, Framing::native, packet);
  if (result == DecodeResult::ok) {
    target->receive(0, packet, now_);
    kick(node);
  } else {
    ++(result == DecodeResult::bad_icrc ? target->counters.icrc_errors
                                        : target->counters.malformed);
  }
}

bool VirtualNetwork::step(Instant limit) {
  if (events_.empty() || limit < events_.begin()->first) {
    now_ = std::max(now_, limit);
    return false;
  }
  const auto event = events_.extract(events_.begin());
  now_ = event.key();
  event.mapped()();
  return true;
}

void VirtualNetwork::at(Instant time, std::function<void()> event) {
  events_.emplace(time, std::move(event));
}

void VirtualNetwork::request_round(Port& port) {
  if (std::exchange(port.in_round, true)) {
    port.wants_another_round = true;
  } else {
    at(now_ + options.allocation_time, [this, &port] { end_round(port); });
  }
}

// The choice is made at the end of a round, so a packet that arrives during it can win it.
void VirtualNetwork::end_round(Port& port) {
  auto frame = nodes_[port.node].is_switch ? pull_from_inputs(port) : pull_from_device(port);
  if (frame) port.egress.push_back(std::move(*frame));
  send_next(port);
  port.in_round = false;
  if (std::exchange(port.wants_another_round, false)) request_round(port);
}

std::optional<VirtualNetwork::Frame> VirtualNetwork::pull_from_device(Port& port) {
  Endpoint* source = nodes_[port.node].endpoint;
  if (source == nullptr) return {};
  Packet packet;
  if (!source->pull(port.number, now_, packet)) {
    nodes_[port.node].after_work();
    return {};
  }
  packet.link.cfg = packet.transport.mode == Transport::ctp ? Cfg::cna24 : Cfg::ipv4;
  Frame frame;
  frame.size = options.frame_sizes ? modelled_size(packet, *options.frame_sizes)
                                   : encoded_size(packet, Framing::native);
  frame.destination = packet.network.destination;

  // Whoever watches the bytes gets the receiver to see only what the bytes say.
  std::vector<std::byte> bytes;
  if (tap) {
    bytes.resize(encoded_size(packet, Framing::native));
    encode(packet, Framing::native, bytes.data());
    packet = {};
    frame.damaged = decode(bytes, Framing::native, packet) != DecodeResult::ok;
  }
  frame.packet = StoredPacket(packet);
  const FaultInjector::Fate fate = port.faults.draw(source->counters);
  frame.copies = !tap || tap(port.node, bytes) ? fate.copies : 0;
  frame.damaged = frame.damaged || fate.corrupt;
  frame.extra_delay = fate.delay;
  arm_timer(port.node);
  return frame;
}

std::optional<VirtualNetwork::Frame> VirtualNetwork::pull_from_inputs(Port& port) {
  for (std::size_t tried = 0; tried < port.waiting.size(); ++tried) {
    Fifo<Frame>& input = port.waiting[port.next_input++ % port.waiting.size()];
    if (!input.empty()) return input.pop_front();
  }
  return {};
}

void VirtualNetwork::send_next(Port& port) {
  if (port.sending || port.egress.empty()) return;
  const auto frame = std::make_shared<Frame>(port.egress.pop_front());
  port.sending = true;
  const Instant sent =
      now_ + Duration(std::llround(frame->size * 8e12 / port.link.bits_per_second));
  at(sent, [this, &port] {
    port.sending = false;
    if (port.egress.empty()) request_round(port);
    send_next(port);
  });
  for (int copy = 0; copy < frame->copies; ++copy) {
    at(sent + port.link.delay + frame->extra_delay,
       [this, &port, frame] { arrive(*port.far, *frame); });
  }
  if (port.egress.empty()) request_round(port);
}

void VirtualNetwork::arrive(Port& port, const Frame& frame) {
  Node& node = nodes_[port.node];
  if (node.endpoint != nullptr && frame.damaged) {
    ++node.endpoint->counters.icrc_errors;
  } else if (node.endpoint != nullptr) {
    node.endpoint->receive(port.number, frame.packet.get(), now_);
    kick(port.node);
  }
  if (!node.is_switch) return;

  for (Port* out : node.ports) {
    if (out->far->node != frame.destination) continue;
    out->waiting.resize(node.ports.size());
    out->waiting[port.number].push_back(
        {StoredPacket(frame.packet.get()), frame.size, frame.destination, frame.damaged});
    if (out->egress.empty()) request_round(*out);
    return;
  }
}

}  // namespace softub
