// Where a node sends each packet.
#include "protocol/network/murmur.hpp"
#include "protocol/network/node.hpp"
#include "protocol/packet/bits.hpp"
#include "protocol/transport/setup.hpp"

namespace softub {
namespace {

// In a management packet, counted from its LPH.
constexpr std::size_t next_protocol_at = lph_size + 7;
constexpr std::size_t scan_header_at = lph_size + 12;

bool is_source_routed(const Frame& frame) {
  return frame.kind == Frame::Kind::management &&
         (std::to_integer<unsigned>(frame.bytes[next_protocol_at]) & 7) == 1;
}

std::uint64_t flow_hash(Address source, Address destination, std::uint64_t salt) {
  return Random(Random(source << 32 ^ destination).next() + salt).next() >> 1;
}

// With no early exit, so that it is vectorised.
bool has(const PortList& ports, std::uint16_t port) {
  std::uint16_t found = 0;
  for (const std::uint16_t each : ports) found |= each == port ? 1 : 0;
  return found != 0;
}

// A division takes as long as the rest of the choice, and most counts are powers of two.
std::size_t remainder(std::size_t value, std::size_t count) {
  return (count & (count - 1)) == 0 ? value & (count - 1) : value % count;
}

// Access lists say who may start something. Answers always come back.
bool is_request(const Packet& packet) {
  const TransactionHeader& header = packet.transaction;
  if (!packet.has_transaction() || header.is_answer()) return false;
  if (!is_setup(packet)) return true;
  const auto message = SetupMessage::decode(packet.payload.view());
  return !message || message->kind == SetupMessage::hello;
}

}  // namespace

void Node::forward(FramePtr frame, Instant now) {
  if (is_source_routed(*frame)) {
    follow_path(std::move(frame));
    return;
  }
  if (frame->packet.transport.mode == Transport::none && !resolve_ip(frame->packet)) {
    drop(std::move(frame), counters.no_ip_route);
    return;
  }
  if (cna != 0 && node_cna(frame->packet.network.destination) == cna) {
    accept(std::move(frame), now);
    return;
  }
  const std::optional<std::uint16_t> out = select(*frame);
  if (!out) {
    last_unroutable = frame->packet.network.destination;
    drop(std::move(frame), counters.no_route);
    return;
  }
  prefetch<Port::hot_size>(&ports_[*out]);
  std::uint8_t& vl = frame->packet.link.vl;
  const bool steps = routes_.steps(frame->in_port, *out);
  if (steps) ++vl;
  if (steps && (vl % shared_.options.scheduling.layers == 0 || vl == virtual_lanes)) {
    drop(std::move(frame), counters.out_of_layers);
    return;
  }
  enqueue(*out, std::move(frame));
}

[[gnu::noinline]] void Node::follow_path(FramePtr frame) {
  const ByteSpan bytes = frame->bytes;
  std::uint32_t type = 0;
  std::uint32_t hops = 0;
  std::uint32_t step = 0;
  BitReader header(bytes.subspan(std::min(scan_header_at, bytes.size())));
  header.word<4>([&](auto& f) {
    f(12, 4, type);
    f(16, 8, hops);
    f(24, 8, step);
  });
  const std::uint32_t entry_bits = 4U << type;
  header.require(type <= 2 && std::size_t{hops} * entry_bits <= 8 * header.rest().size());
  if (header.ok() && frame->in_port != Frame::local) {
    bytes[scan_header_at + 3] = static_cast<std::byte>(++step);
  }
  if (header.ok() && step == hops) {
    shared_.host.on_management(*this, frame->in_port, bytes.subspan(lph_size));
    release(*frame);
    return;
  }

  std::uint32_t out = inner_port();
  if (header.ok() && step < hops) {
    out = 0;
    for (std::uint32_t bit = step * entry_bits; bit < (step + 1) * entry_bits; bit += 4) {
      out = out << 4 | (std::to_integer<unsigned>(header.rest()[bit / 8]) >> (4 - bit % 8) & 0xF);
    }
  }
  if (out < inner_port() && ports_[out].up) {
    // It may take a turn that the tables forbid, so it must hold no credit while it waits.
    release(*frame);
    enqueue(out, std::move(frame));
  } else {
    drop(std::move(frame), counters.no_route);
  }
}

Node::Candidates Node::gather_candidates(const Ways& ways, bool shortest_only,
                                         std::uint16_t in_port) {
  if (ports_down_ == 0 && (shortest_only || ways.other.empty()) && !ways.shortest.empty() &&
      !has(ways.shortest, in_port)) {
    return {ways.shortest, ways.shortest.size()};
  }
  candidates_.clear();
  const auto add = [&](const PortList& ports) {
    for (const std::uint16_t number : ports) {
      if (number != in_port && ports_[number].up) candidates_.push_back(number);
    }
  };
  add(ways.shortest);
  const std::size_t shortest = candidates_.size();
  if (!shortest_only) add(ways.other);
  if (candidates_.empty()) add(ways.backup);
  if (candidates_.empty() && has(ways.backup, in_port) && ports_[in_port].up) {
    candidates_.push_back(in_port);
  }
  return {candidates_, shortest};
}

std::uint16_t Node::egress(Address source, Address destination, std::uint8_t lbf,
                           bool shortest_only) {
  const auto* route = node_cna(destination) != cna ? routes_.find(destination) : nullptr;
  if (route == nullptr) return inner_port();
  const auto [ports, shortest] =
      gather_candidates(routes_.ways(*route), shortest_only, Frame::local);
  if (ports.empty()) return inner_port();
  // Shortest paths first, starting at a different one for each pair of devices.
  const std::size_t turn = lbf % ports.size();
  const std::size_t spread = turn + flow_hash(source, destination, shared_.salt);
  return ports[turn < shortest ? spread % shortest : shortest + spread % (ports.size() - shortest)];
}

std::optional<std::uint16_t> Node::select(Frame& frame) {
  LinkHeader& link = frame.packet.link;
  const NetworkHeader& network = frame.packet.network;
  const NodeOptions& options = shared_.options;
  const bool at_origin = frame.in_port == Frame::local;
  RouteTable::Entry* route = routes_.find(
      options.murmur && at_origin ? node_cna(network.destination) : network.destination);
  if (route == nullptr) return {};
  if (route->only && *route->only != frame.in_port && ports_down_ == 0) return route->only;
  const auto [ports, shortest] =
      gather_candidates(routes_.ways(*route), link.shortest_only, frame.in_port);
  if (ports.empty()) return {};

  std::size_t choice = 0;
  if (ports.size() == 1) {
    choice = 0;
  } else if (options.murmur) {
    choice = options.adaptive ? least_loaded(ports, 0, link.vl)
                              : murmur_choice(frame.packet, cna, at_origin);
  } else if (!link.per_packet && at_origin) {
    const std::uint16_t out =
        egress(network.source, network.destination, network.lbf, link.shortest_only);
    choice = std::ranges::find(ports, out) - ports.begin();
  } else if (!link.per_packet) {
    // Added, not hashed, so that the channels of a TPG stay apart and a failover always moves.
    choice = flow_hash(network.source, network.destination, shared_.salt + cna) + network.lbf;
  } else {
    choice = remainder(route->turn++, ports.size());
    if (options.adaptive) choice = least_loaded(ports, choice, link.vl);
  }
  choice = remainder(choice, ports.size());
  // One detour at most, so that no packet circles.
  if (choice >= shortest) link.shortest_only = true;
  return ports[choice];
}

// A tie goes to candidate `first`.
std::size_t Node::least_loaded(std::span<const std::uint16_t> ports, std::size_t first,
                               std::uint8_t vl) const {
  const auto load = [&](std::size_t i) {
    const Port& port = ports_[ports[i]];
    return port.bytes_queued(vl) + (port.egress.empty() ? 0 : port.egress.front()->size);
  };
  for (std::size_t i = 0; i < ports.size(); ++i) first = load(i) < load(first) ? i : first;
  return first;
}

std::optional<std::uint16_t> Node::expect(const Frame& frame, int step) {
  const Address destination = frame.packet.network.destination;
  if (node_cna(destination) == cna) {
    if (step == 0) prefetch<2 * sizeof(Registration)>(entities_.data());
  } else if (step == 0) {
    routes_.expect(destination);
  } else if (const RouteTable::Entry* route = routes_.find(destination)) {
    if (!route->only) prefetch(routes_.ways(*route).shortest.data());
    return route->only;
  }
  return {};
}

void Node::accept(FramePtr frame, Instant now) {
  if (frame->kind == Frame::Kind::management) {
    shared_.host.on_management(*this, frame->in_port, ByteView(frame->bytes).subspan(lph_size));
    release(*frame);
    return;
  }
  const std::uint8_t number = entity_of(frame->packet.network.destination);
  if (number >= entities_.size() || entities_[number].entity == nullptr) {
    drop(std::move(frame), counters.no_entity);
  } else if (admits(entities_[number], frame->packet)) {
    entities_[number].entity->deliver(std::move(frame), now);
  } else {
    release(*frame);
  }
}

bool Node::admits(const Registration& target, const Packet& packet) {
  if (packet.transport.mode == Transport::none) return admits_ip(target, packet);
  // An ack names no Entity, and means something only to a channel that was let through.
  const bool bypass = packet.transport.mode == Transport::bypass;
  if (!bypass && !packet.transport.carries_data()) return true;
  EntityHeader sender = bypass ? shared_.directory.sender(packet.network.source) : packet.entity;
  // Access lists hold whole EIDs.
  if (packet.link.cfg == Cfg::cna16) {
    sender.source = shared_.directory.sender(packet.network.source).source;
  }
  if (sender.upi != target.upi) {
    ++counters.wrong_partition;
    return false;
  }
  if (!target.allowed || target.allowed->contains(sender.source) || !is_request(packet))
    return true;
  ++counters.not_allowed;
  return false;
}

// The nodes of a part share one directory, so what the first finds serves the others.
[[gnu::noinline]] bool Node::resolve_ip(Packet& packet) const {
  if (packet.network.destination != 0) return true;
  const IpPacket ip(packet.payload.view());
  packet.network.source = shared_.directory.ip.find(ip.source());
  packet.network.destination = shared_.directory.ip.find(ip.destination());
  return packet.network.destination != 0;
}

[[gnu::noinline]] bool Node::admits_ip(const Registration& target, const Packet& packet) {
  const auto& directory = shared_.directory;
  if (!npi::admits(packet.network.npi, directory.ip.npi_of(packet.network.destination))) {
    ++counters.wrong_npi;
    return false;
  }
  if (!target.allowed || target.allowed->contains(directory.sender(packet.network.source).source)) {
    return true;
  }
  ++counters.not_allowed;
  return false;
}

void Node::drop(FramePtr frame, std::uint64_t& counter) {
  ++counter;
  release(*frame);
}

}  // namespace softub
