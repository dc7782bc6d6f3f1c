// Which of an endpoint's packets leaves next, and by which port.
#include "protocol/base/prefetch.hpp"
#include "protocol/endpoint.hpp"

namespace softub {
namespace {

constexpr std::uint32_t max_notices = 4096;

}  // namespace

std::uint16_t Endpoint::add_port(Address address, std::uint32_t burst) {
  Port& port = ports_.emplace_back();
  port.address = address;
  port.burst = burst;
  return ports_.size() - 1;
}

std::uint16_t Endpoint::port_for(const Route& route) {
  return route.port == Route::any_port ? host.egress(route) : route.port;
}

// For work that is about to join it.
Endpoint::Queue& Endpoint::queue_for(std::uint16_t number, std::uint8_t service_level) {
  Port& port = ports_[number];
  const std::uint8_t vl = profile.managed ? lane_of(service_level, profile.layers) : 0;
  if (!port.first_vl) port.first_vl = vl;
  if (vl != port.first_vl && port.others.empty()) port.others.resize(virtual_lanes);
  port.waiting |= lane_bit(vl);
  if (!std::exchange(port.woken, true)) woken_.push_back(number);
  return port.queue(vl);
}

std::optional<std::uint16_t> Endpoint::take_woken_port() {
  if (woken_.empty()) return {};
  ports_[woken_.front()].woken = false;
  return woken_.pop_front();
}

std::uint32_t Endpoint::waiting_channels(std::uint16_t port, std::uint8_t vl) {
  if ((ports_[port].waiting & lane_bit(vl)) == 0) return 0;
  const Queue& queue = ports_[port].queue(vl);
  return queue.paths.size() + queue.notices.size();
}

void Endpoint::wake(Path& path) {
  if (path.listed || !path.channel) return;
  path.listed = true;
  Queue& queue = queue_for(path.port, path.route.sl);
  Fifo<Path*>& paths = queue.paths;
  paths.push_back(&path);
  if (!profile.fixed_turns) return;
  const auto wait = [&](const Path* each) { return each->rank - queue.last_rank - 1; };
  for (std::uint32_t i = paths.size() - 1; i > 0 && wait(&path) < wait(paths[i - 1]); --i) {
    std::swap(paths[i], paths[i - 1]);
  }
}

void Endpoint::rank_last(Peer& peer) {
  for (const auto& path : peer.paths) {
    const bool listed = path->listed;
    unlist(*path);
    path->rank = ++ranks_;
    if (listed) wake(*path);
  }
}

void Endpoint::skip_turns(std::uint16_t port, std::uint8_t vl, std::uint32_t count) {
  Queue& queue = ports_[port].queue(vl);
  for (; count != 0; --count)
    queue.last_rank = queue.paths.push_back(queue.paths.pop_front())->rank;
}

void Endpoint::unlist(Path& path) {
  if (!std::exchange(path.listed, false)) return;
  queue_for(path.port, path.route.sl).paths.erase_if([&](const Path* p) { return p == &path; });
}

void Endpoint::notify(const Route& route, Eid remote, const SetupMessage& message) {
  Fifo<Notice>& notices = queue_for(port_for(route), route.sl).notices;
  if (notices.size() < max_notices) notices.push_back({route, remote, message});
}

void Endpoint::steer(Path& path, std::uint8_t lbf) {
  path.route.lbf = lbf;
  const std::uint16_t port = port_for(path.route);
  if (port == path.port) return;
  unlist(path);
  path.port = port;
  wake(path);
}

// Another LBF hashes to other ports, here and at each switch on the way.
void Endpoint::fail_over(Path& path) {
  if (path.route.port != Route::any_port) return;
  ++counters.failovers;
  steer(path, path.route.lbf + 1);
}

void Endpoint::reroute() {
  for (const auto& [serial, peer] : active_) {
    for (const auto& path : peer->paths) {
      const std::uint16_t before = path->port;
      steer(*path, path->route.lbf);
      if (path->port != before && peer->busy_lanes != 0) ++counters.failovers;
    }
  }
}

void Endpoint::expect(std::uint16_t port, const Packet* packet, int step) {
  if (step == 1) {
    prefetch<2 * cache_line>(&ports_[port]);
    if (packet != nullptr) prefetch(paths_.home(packet->transport.destination_tpn));
    return;
  }
  const Fifo<Path*>& waiting = ports_[port].first.paths;
  const Path* path = packet != nullptr ? find_path(packet->transport.destination_tpn)
                     : waiting.empty() ? nullptr
                                       : waiting.front();
  if (path == nullptr) return;
  if (step == 2) {
    prefetch<sizeof(Path)>(path);
  } else {
    path->expect();
  }
}

bool Endpoint::pull(std::uint16_t number, Instant now, Packet& packet, std::uint8_t vl) {
  Port& port = ports_[number];
  if ((port.waiting & lane_bit(vl)) == 0) return false;
  Queue& queue = port.queue(vl);
  const bool has_notice = !queue.notices.empty();
  if (has_notice) pull_notice(queue, packet);
  const bool pulled = has_notice || pull_channel(port, queue, now, packet);
  if (queue.paths.empty() && queue.notices.empty()) port.waiting &= ~lane_bit(vl);
  if (!pulled) return false;

  packet.link.vl = vl;
  packet.network.source = port.address;
  counters.packets_sent += packet.count();
  counters.bytes_sent += packet.has_transaction() ? packet.payload.size : 0;
  return true;
}

bool Endpoint::pull_channel(Port& port, Queue& queue, Instant now, Packet& packet) {
  while (!queue.paths.empty()) {
    Path& path = *queue.paths.front();
    const bool pulled = !path.peer.given_up && path.channel->pull(now, packet);
    queue.sent_in_burst += packet.count();
    if (!pulled || queue.sent_in_burst >= port.burst) {
      queue.sent_in_burst = 0;
      queue.paths.pop_front();
      path.listed = pulled;
      if (pulled) queue.paths.push_back(&path);
    }
    if (!pulled) continue;
    queue.last_rank = path.rank;
    if (packet.transport.last) path.fill_up(profile.segments_held);
    stamp(packet, path.route, path.peer.eid);
    if (packet.link.per_packet) {
      packet.network.far_port = path.route.far_port;
      packet.network.spray_count = ++path.packets_sprayed;
    }
    schedule(path.peer);
    return true;
  }
  return false;
}

void Endpoint::pull_notice(Queue& queue, Packet& packet) {
  const Notice notice = queue.notices.pop_front();
  notice_bytes_ = notice.message.encode();
  packet.transport.mode = profile.managed ? Transport::ctp : Transport::utp;
  packet.transport.opcode = profile.managed ? TpOpcode::data : TpOpcode::utp_data;
  packet.transaction.opcode = Opcode::send;
  packet.transaction.no_taack = profile.managed;
  packet.transaction.target_id = setup_jetty;
  packet.payload = Payload::of(notice_bytes_);
  stamp(packet, notice.route, notice.eid);
}

void Endpoint::stamp(Packet& packet, const Route& route, Eid remote) const {
  const Transport mode = packet.transport.mode;
  packet.network.destination = route.address;
  packet.network.sl = route.sl;
  if (!profile.managed && mode == Transport::rtp) return;

  const bool rtp_data = mode == Transport::rtp && packet.transport.carries_data();
  if (rtp_data || mode == Transport::ctp || mode == Transport::utp) {
    packet.entity = {true, profile.upi, eid, remote};
  }
  packet.link.cfg = mode == Transport::bypass ? Cfg::bypass
                    : mode == Transport::utp  ? Cfg::ipv4
                                              : Cfg::cna24;
  if (route.compact) {
    packet.link.cfg = Cfg::cna16;
    packet.entity = {true, profile.upi, short_eid(eid), short_eid(remote)};
  }
  // Only RTP can put packets back in order.
  packet.link.per_packet = rtp_data && profile.spray;
  packet.link.shortest_only = !(rtp_data && profile.detours);
  packet.network.lbf = route.lbf;
}

}  // namespace softub
