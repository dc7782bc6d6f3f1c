#include "protocol/endpoint.hpp"

#include <algorithm>

namespace softub {

std::uint16_t Endpoint::add_port(Address address, std::uint32_t burst) {
  Port& port = ports_.emplace_back();
  port.address = address;
  port.burst = burst;
  return ports_.size() - 1;
}

std::shared_ptr<Peer> Endpoint::peer(Eid remote, Transport transport,
                                     const std::vector<Route>& routes) {
  if (named_.size() >= next_sweep_) {
    std::erase_if(named_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 64 + 2 * named_.size();
  }
  // CTP has no channel numbers, so a packet must find its peer by EID alone.
  auto& slot = named_[{remote, transport, transport == Transport::ctp ? Route{} : routes.front()}];
  std::shared_ptr<Peer> peer = slot.lock();
  if (!peer) slot = peer = std::make_shared<Peer>(*this, remote, transport, routes);
  return peer;
}

void Endpoint::receive(std::uint16_t port, const Packet& packet, Instant now) {
  if (!plugged) return;
  ++counters.packets_received;
  counters.bytes_received += packet.has_transaction() ? packet.payload.size : 0;
  const Route from{port, packet.network.source};
  if (packet.transport.mode == Transport::rtp) {
    receive_reliable(from, packet, now);
  } else {
    receive_datagram(from, packet, now);
  }
}

void Endpoint::receive_reliable(const Route& from, const Packet& packet, Instant now) {
  const TransportHeader& header = packet.transport;
  const auto found = paths_.find(header.destination_tpn);
  Path* path = found != paths_.end() ? found->second : nullptr;
  if (path == nullptr || !path->channel || path->peer.transport != Transport::rtp ||
      path->channel->terms.remote_tpn != header.source_tpn || path->route.address != from.address) {
    ++counters.unexpected;
    if (!header.carries_data()) return;
    // Its sender would otherwise wait out the whole timeout.
    notify(from, {},
           {.kind = SetupMessage::close,
            .reason = Loss::unknown_channel,
            .sender_tpn = header.destination_tpn,
            .receiver_tpn = header.source_tpn});
    return;
  }
  path->peer.quiet_since = now;
  path->channel->receive(packet, now);
  wake(*path);
  schedule(path->peer);
}

void Endpoint::receive_datagram(const Route& from, const Packet& packet, Instant now) {
  const TransactionHeader& header = packet.transaction;
  const bool usable = packet.has_transaction() && packet.entity.present;
  if (usable && header.opcode == Opcode::send && header.target_id == setup_jetty) {
    if (const auto message = SetupMessage::decode(packet.payload.view())) {
      on_setup(from, packet.entity, *message, now);
    } else {
      ++counters.malformed;
    }
    return;
  }

  const bool answerable = packet.transport.mode == Transport::ctp && paths_.size() < max_channels;
  if (!usable || packet.entity.destination != eid || (fetches(header.opcode) && !answerable)) {
    ++counters.unexpected;
  } else if (answerable) {
    const std::shared_ptr<Peer> source = peer(packet.entity.source, Transport::ctp, {from});
    if (source->state == Peer::State::closed) open(*source, now);
    source->quiet_since = now;
    const auto same_port = std::find_if(source->paths.begin(), source->paths.end(),
                                        [&](const auto& p) { return p->route.port == from.port; });
    (same_port != source->paths.end() ? *same_port : source->paths[0])
        ->channel->receive(packet, now);
  } else {
    Execution execution;
    execution.begin(packet.entity.source, header.requester_id);
    execution.run(*this, packet, false, true);
  }
}

bool Endpoint::pull(std::uint16_t port_number, Instant now, Packet& packet) {
  Port& port = ports_[port_number];
  packet.network.source = port.address;
  if (!port.notices.empty()) {
    pull_notice(port, packet);
    return true;
  }

  while (!port.paths.empty()) {
    Path& path = *port.paths.front();
    const bool pulled = path.channel->pull(now, packet);
    if (!pulled || ++port.sent_in_burst >= port.burst) {
      port.sent_in_burst = 0;
      port.paths.pop_front();
      path.listed = pulled;
      if (pulled) port.paths.push_back(&path);
    }
    if (!pulled) continue;

    packet.network.destination = path.route.address;
    if (path.peer.transport != Transport::rtp) packet.entity = {true, 0, eid, path.peer.eid};
    ++counters.packets_sent;
    counters.bytes_sent += packet.has_transaction() ? packet.payload.size : 0;
    schedule(path.peer);
    return true;
  }
  return false;
}

void Endpoint::pull_notice(Port& port, Packet& packet) {
  const Notice notice = port.notices.pop_front();
  notice_bytes_ = notice.message.encode();
  packet.network.destination = notice.to;
  packet.transport.mode = Transport::utp;
  packet.transport.opcode = TpOpcode::utp_data;
  packet.entity = {true, 0, eid, notice.eid};
  packet.transaction.opcode = Opcode::send;
  packet.transaction.target_id = setup_jetty;
  packet.payload = Payload::of(notice_bytes_);
  ++counters.packets_sent;
  counters.bytes_sent += packet.payload.size;
}

void Endpoint::wake(Path& path) {
  if (path.listed || !path.channel) return;
  path.listed = true;
  ports_[path.route.port].paths.push_back(&path);
}

Deadline Endpoint::deadline_of(Peer& peer) const {
  Deadline deadline = peer.lane_deadline();
  for (const auto& path : peer.paths) {
    if (path->channel) deadline = earliest(deadline, path->channel->deadline());
  }
  const bool reliable = peer.transport == Transport::rtp;
  if (peer.busy_lanes != 0 || peer.state == Peer::State::connecting) {
    deadline = earliest(deadline, peer.quiet_since + profile.timeout);
    if (reliable) deadline = earliest(deadline, peer.next_probe);
  } else if (peer.transport != Transport::ctp) {
    const Duration silence = peer.accepted_silence.value_or(profile.idle_timeout);
    deadline = earliest(deadline, peer.quiet_since + silence);
  }
  return deadline;
}

void Endpoint::schedule(Peer& peer) {
  if (!std::exchange(peer.unscheduled, true)) unscheduled_.push_back(&peer);
}

Deadline Endpoint::deadline() {
  for (Peer* peer : unscheduled_) set_timer(*peer);
  unscheduled_.clear();
  return timers_.empty() ? Deadline{} : timers_.begin()->first.first;
}

void Endpoint::set_timer(Peer& peer) {
  peer.unscheduled = false;
  const Deadline deadline = deadline_of(peer);
  if (!deadline || (peer.scheduled && *peer.scheduled <= *deadline)) return;
  if (peer.scheduled) timers_.erase({*peer.scheduled, peer.serial});
  peer.scheduled = deadline;
  timers_.emplace(std::pair(*deadline, peer.serial), &peer);
}

void Endpoint::tick(Instant now) {
  while (is_due(deadline(), now)) {
    Peer& peer = *timers_.begin()->second;
    timers_.erase(timers_.begin());
    peer.scheduled.reset();
    tick(peer, now);
  }
}

void Endpoint::tick(Peer& peer, Instant now) {
  const Duration quiet = now - peer.quiet_since;
  const bool needed = peer.busy_lanes != 0 || peer.state == Peer::State::connecting;
  const bool stuck = std::any_of(peer.paths.begin(), peer.paths.end(), [&](const auto& path) {
    return path->channel && path->channel->sender.has_given_up(now);
  });
  if (stuck || (needed && quiet >= profile.timeout)) {
    say_goodbye(peer, Loss::silent);
    close(peer, Loss::silent, now);
    return;
  }
  if (!needed && peer.transport != Transport::ctp &&
      quiet >= peer.accepted_silence.value_or(profile.idle_timeout)) {
    say_goodbye(peer, Loss::idle);
    close(peer, Loss::idle, now);
    return;
  }

  if (peer.state == Peer::State::connecting) {
    if (is_due(peer.next_probe, now)) send_hellos(peer, now);
  } else if (needed && peer.transport == Transport::rtp && is_due(peer.next_probe, now)) {
    // An answer may rightly take long, but a live peer acks a fake packet at once.
    if (quiet >= profile.timeout / 8) peer.paths.front()->channel->sender.probe();
    peer.next_probe = now + profile.timeout / 8;
  }
  for (const auto& path : peer.paths) {
    if (path->channel) path->channel->tick(now);
  }
  peer.tick_lanes(now);
  peer.wake_paths();
  schedule(peer);
}

void Endpoint::drop_receives(const std::function<bool(Receive&)>& unwanted) {
  for (const auto& [tpn, path] : paths_) {
    Execution& execution = path->inbound.execution;
    if (execution.receive() && unwanted(*execution.receive())) execution.drop_receive(*this);
  }
}

bool Endpoint::owes_replies() const {
  return std::any_of(paths_.begin(), paths_.end(), [](const auto& entry) {
    const Path& path = *entry.second;
    return path.peer.accepted_silence && (!path.replies.empty() || !path.channel->sender.idle());
  });
}

}  // namespace softub
