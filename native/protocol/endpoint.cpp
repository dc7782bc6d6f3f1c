#include "protocol/endpoint.hpp"

#include <algorithm>

namespace softub {

namespace {

// These have no idle timeout, since either end may be counting on what the other remembers.
bool is_permanent(const Peer& peer) {
  return peer.transport == Transport::ctp || peer.transport == Transport::bypass;
}

// The end that opened the channels may have all its answers, and only its acks have been lost. It
// would not hear a goodbye, and its next request would fail long after the network was mended.
bool may_rest(const Peer& peer) {
  return peer.accepted_silence && std::ranges::none_of(peer.paths, [](const auto& path) {
           return path->channel->sender.was_resumed_in_vain();
         });
}

// This end did not run for that long, and so may not have asked or heard.
void excuse(Peer& peer, Duration absence, Instant now) {
  if (peer.busy_lanes != 0) peer.quiet_since = std::min(now, peer.quiet_since + absence);
  for (const auto& path : peer.paths) {
    if (path->channel) path->channel->sender.excuse(absence, now);
  }
}

}  // namespace

std::shared_ptr<Peer> Endpoint::peer(Eid remote, Transport transport,
                                     const std::vector<Route>& routes) {
  if (named_.size() >= next_sweep_) {
    std::erase_if(named_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 64 + 2 * named_.size();
  }
  // Without channel numbers a packet must find its peer by its sender alone, and with TP bypass by
  // the sender's address.
  Route key = routes.front();
  if (transport == Transport::ctp || transport == Transport::bypass) {
    key = {.address = key.address, .sl = key.sl, .compact = key.compact};
  }
  if (key.compact) remote = short_eid(remote);
  auto& slot = named_[{transport == Transport::bypass ? Eid{} : remote, transport, key}];
  std::shared_ptr<Peer> peer = slot.lock();
  if (!peer) slot = peer = std::make_shared<Peer>(*this, remote, transport, routes);
  return peer;
}

void Endpoint::receive(std::uint16_t port, const Packet& packet, Instant now) {
  if (!plugged) return;
  counters.packets_received += packet.count();
  counters.bytes_received += packet.has_transaction() ? packet.payload.size : 0;
  Route from{port, packet.network.source, packet.network.sl, packet.network.lbf};
  from.compact = packet.link.cfg == Cfg::cna16;
  if (packet.transport.mode == Transport::rtp) {
    receive_reliable(from, packet, now);
  } else {
    receive_datagram(from, packet, now);
  }
}

void Endpoint::receive_reliable(const Route& from, const Packet& packet, Instant now) {
  const TransportHeader& header = packet.transport;
  Path* path = find_path(header.destination_tpn);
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
  if (path->peer.given_up) return;
  path->peer.quiet_since = now;
  if (std::exchange(path->peer.resting, false)) {
    for (const auto& each : path->peer.paths) each->channel->sender.resume(now);
  }
  // The end that opened the channel has failed over, so the way back may be broken too.
  if (std::exchange(path->heard_lbf, from.lbf) != from.lbf && path->peer.accepted_silence) {
    steer(*path, from.lbf);
  }
  path->channel->receive(packet, now);
  wake(*path);
  schedule(path->peer);
}

void Endpoint::receive_datagram(const Route& from, const Packet& packet, Instant now) {
  const TransactionHeader& header = packet.transaction;
  if (is_setup(packet)) {
    if (const auto message = SetupMessage::decode(packet.payload.view())) {
      on_setup(from, packet.entity, *message, now);
    } else {
      ++counters.malformed;
    }
    return;
  }

  const Transport mode = packet.transport.mode;
  const auto has_channel = [&] {
    return peer(packet.entity.source, mode, {from})->state != Peer::State::closed;
  };
  const bool answerable = mode != Transport::utp && (paths_.size() < max_channels || has_channel());
  const Eid own = from.compact ? short_eid(eid) : eid;
  const bool for_me =
      mode == Transport::bypass || (packet.entity.present && packet.entity.destination == own);
  const bool makes_sense =
      answerable ? !packet.transport.fake : packet.has_transaction() && !fetches(header.opcode);
  if (!for_me || !makes_sense) {
    ++counters.unexpected;
  } else if (answerable) {
    if (from.compact && packet.has_transaction() && take_mail(packet, now)) return;
    const std::shared_ptr<Peer> source = peer(packet.entity.source, mode, {from});
    if (source->state == Peer::State::closed) open(*source, now);
    source->quiet_since = now;
    deliver(*source, from.port, packet, now);
  } else {
    Execution execution;
    execution.begin(packet.entity.source, header.requester_id);
    execution.run(*this, packet, false, true);
  }
}

void Endpoint::deliver(Peer& source, std::uint16_t port, const Packet& packet, Instant now) {
  // A CNP names no channel, and is about all that go to its sender.
  if (!packet.transport.carries_data()) {
    for (const auto& path : source.paths) path->channel->receive(packet, now);
    return;
  }
  const auto same_port =
      std::ranges::find(source.paths, port, [](const auto& p) { return p->route.port; });
  Path& path = same_port != source.paths.end() ? **same_port : *source.paths.front();
  path.channel->receive(packet, now);
  if (path.channel->congestion) wake(path);
}

Deadline Endpoint::deadline_of(Peer& peer) const {
  if (peer.given_up) return peer.given_up->until;
  if (peer.resting) return peer.quiet_since + *peer.accepted_silence;
  Deadline deadline = peer.lane_deadline();
  for (const auto& path : peer.paths) {
    if (path->channel) deadline = earliest(deadline, path->channel->deadline());
  }
  if (peer.busy_lanes != 0 || peer.state == Peer::State::connecting) {
    deadline = earliest(deadline, peer.quiet_since + profile.timeout);
    deadline = earliest(deadline, peer.next_probe);
  } else if (!is_permanent(peer)) {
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
    const Duration late = now - timers_.begin()->first.first;
    if (late > profile.retry_interval()) excuse(peer, late, now);
    timers_.erase(timers_.begin());
    peer.scheduled.reset();
    tick(peer, now);
  }
}

void Endpoint::tick(Peer& peer, Instant now) {
  if (peer.given_up) {
    give_up(peer, peer.given_up->loss, now);
    return;
  }
  // See open().
  if (peer.state == Peer::State::connecting && peer.hellos == 0) {
    close(peer, Loss::full, now);
    return;
  }
  const Duration quiet = now - peer.quiet_since;
  const bool needed = peer.busy_lanes != 0 || peer.state == Peer::State::connecting;
  // Without resends, a lost request stays lost however much else the peer answers.
  const bool stuck =
      is_permanent(peer)
          ? is_due(peer.next_probe, now) && peer.has_stuck_lane(profile.timeout, now)
          : std::ranges::any_of(peer.paths, [&](const auto& path) {
              return path->channel && path->channel->sender.waited(now) >= profile.timeout;
            });
  if (stuck && quiet >= profile.timeout / 2 && may_rest(peer)) {
    peer.resting = true;
  } else if (stuck || (needed && quiet >= profile.timeout)) {
    say_goodbye(peer, Loss::silent);
    give_up(peer, Loss::silent, now);
    return;
  }
  if (!needed && !is_permanent(peer) &&
      quiet >= peer.accepted_silence.value_or(profile.idle_timeout)) {
    say_goodbye(peer, Loss::idle);
    close(peer, Loss::idle, now);
    return;
  }
  if (peer.resting) {
    schedule(peer);
    return;
  }

  if (needed) host.on_silence(peer.eid, quiet);
  if (peer.state == Peer::State::connecting) {
    if (is_due(peer.next_probe, now)) send_hellos(peer, now);
  } else if (needed && is_due(peer.next_probe, now)) {
    // An answer may rightly take long, but a live peer acks a fake packet at once.
    if (peer.transport == Transport::rtp && quiet >= profile.retry_interval() / 2) {
      peer.paths.front()->channel->sender.probe();
    }
    peer.next_probe = now + profile.retry_interval() / 2;
  }
  for (const auto& path : peer.paths) {
    const std::uint64_t timeouts = counters.timeouts;
    if (path->channel) path->channel->tick(now);
    if (counters.timeouts != timeouts) fail_over(*path);
  }
  peer.tick_lanes(now);
  peer.wake_paths();
  schedule(peer);
}

void Endpoint::drop_receives(const std::function<bool(Receive&)>& unwanted) {
  for (const auto& [serial, peer] : active_) {
    for (const auto& path : peer->paths) {
      Execution& execution = path->inbound.execution;
      if (execution.receive() && unwanted(*execution.receive())) execution.drop_receive(*this);
    }
  }
}

bool Endpoint::owes_replies() const {
  return std::ranges::any_of(accepted_, [](const auto& entry) {
    return !entry.second->resting && std::ranges::any_of(entry.second->paths, [](const auto& path) {
      return !path->replies.empty() || !path->channel->sender.idle();
    });
  });
}

}  // namespace softub
