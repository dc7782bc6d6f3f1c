// How an endpoint opens and closes channels. The end that needs a peer sends a hello for each
// route until it gets a welcome, and closes the channels when they have long been idle.
#include <algorithm>

#include "protocol/endpoint.hpp"

namespace softub {
namespace {

constexpr Duration max_silence = 24h * 7;

SetupMessage refusal(const SetupMessage& hello, Loss reason) {
  return {.kind = SetupMessage::close, .reason = reason, .receiver_tpn = hello.sender_tpn};
}

}  // namespace

void Endpoint::activate(Peer& peer, Instant now) {
  if (peer.state == Peer::State::closing || peer.given_up) return;
  // After a long stop, the other end may have forgotten channels that look fine from here.
  if (peer.state == Peer::State::open && peer.transport == Transport::rtp &&
      now - peer.quiet_since >= profile.idle_timeout) {
    close(peer, Loss::idle, now);
  }
  if (peer.state == Peer::State::closed) open(peer, now);
  if (peer.state == Peer::State::open) peer.next_probe = now + profile.retry_interval() / 2;
  peer.quiet_since = now;
  for (const auto& path : peer.paths) {
    if (path->channel) path->channel->sender.renew_stamp(now);
  }
}

void Endpoint::enrol(Peer& peer, Peer::State state, Instant now) {
  peer.state = state;
  peer.serial = next_serial_++;
  peer.quiet_since = now;
  active_.emplace(peer.serial, peer.shared_from_this());
}

void Endpoint::open(Peer& peer, Instant now) {
  const bool reliable = peer.transport == Transport::rtp;
  enrol(peer, reliable ? Peer::State::connecting : Peer::State::open, now);
  peer.group = random_.next();
  peer.hellos = 0;
  bool instant = false;
  for (const Route& route : peer.routes) {
    Path& path = add_path(peer, route);
    Route back;
    if (!reliable) {
      Terms terms = agree(path.offer, path.offer, host.limits(route), now);
      terms.mode = peer.transport;
      path.channel.emplace(terms, profile, counters, path);
    } else if (Endpoint* far = host.instant_setup(route, back)) {
      instant = true;
      const SetupMessage reply = far->answer_hello(back, {true, 0, eid, peer.eid}, path.offer, now);
      if (reply.kind == SetupMessage::welcome) on_welcome(path, reply, now);
    }
  }
  if (peer.state != Peer::State::connecting) return;
  if (instant || paths_.size() <= max_channels_with_own) {
    send_hellos(peer, now);
  } else {
    // The request that needs the peer is not in a lane yet, so it is for tick() to fail.
    peer.next_probe = now;
  }
}

// TPNs are random, so that a packet meant for an earlier channel, or for an earlier process at
// this address, finds nothing.
Path& Endpoint::add_path(Peer& peer, const Route& route) {
  Path& path = *peer.paths.emplace_back(std::make_unique<Path>(peer, route));
  path.port = port_for(route);
  path.rank = ++ranks_;
  std::uint32_t tpn = 0;
  while (tpn == 0 || find_path(tpn) != nullptr) tpn = random_.next() & psn_mask;
  paths_.set(tpn, &path);

  const RouteLimits limits = host.limits(route);
  const Duration silence = profile.idle_timeout + 2 * profile.timeout;
  const Duration lifetime =
      peer.transport == Transport::rtp ? profile.stamp_lifetime() : Duration{};
  path.offer = {
      .sender_tpn = tpn,
      .psn = static_cast<std::uint32_t>(profile.first_psn.value_or(random_.next()) & psn_mask),
      .recovery = profile.recovery,
      .fast_retransmit = profile.fast_retransmit && !profile.spray,
      .congestion = profile.congestion,
      .streams = limits.streams != nullptr && peer.transport == Transport::rtp,
      .mtu = peer.transport == Transport::rtp ? std::min(limits.mtu, limits.max_channel_mtu)
                                              : limits.mtu,
      .reorder_window = profile.reorder_window,
      .window = limits.window,
      .silence_ms = static_cast<std::uint32_t>(silence / 1ms),
      .group = peer.group,
      .stamp_lifetime_us = static_cast<std::uint32_t>(lifetime / 1us),
  };
  return path;
}

void Endpoint::send_hellos(Peer& peer, Instant now) {
  for (const auto& path : peer.paths) {
    if (path->channel) continue;
    if (peer.hellos != 0) fail_over(*path);
    notify(path->route, peer.eid, path->offer);
  }
  const Duration wait = host.limits(peer.routes.front()).min_rto * (1 << std::min(peer.hellos, 8U));
  peer.next_probe = now + std::min(wait, profile.retry_interval() / 2);
  ++peer.hellos;
}

void Endpoint::on_setup(const Route& from, const EntityHeader& entity, const SetupMessage& message,
                        Instant now) {
  if (message.kind == SetupMessage::hello) {
    notify(from, entity.source, answer_hello(from, entity, message, now));
    return;
  }
  Path* path = find_path(message.receiver_tpn);
  if (path == nullptr || path->route.address != from.address ||
      (path->channel && path->channel->terms.remote_tpn != message.sender_tpn)) {
    if (message.kind != SetupMessage::close) ++counters.unexpected;
  } else if (message.version != setup_version) {
    close(path->peer, Loss::version, now);
  } else if (message.kind == SetupMessage::close) {
    // What the other end executed before it closed has succeeded, even if its acks were lost.
    if (message.acknowledges && path->channel) path->channel->sender.acknowledge(message.psn, now);
    close(path->peer, message.reason, now);
  } else if (!path->channel) {
    on_welcome(*path, message, now);
  }
}

Peer* Endpoint::accepted(Eid remote, std::uint64_t group) const {
  const auto known = accepted_.find({remote, group});
  return known != accepted_.end() ? known->second : nullptr;
}

SetupMessage Endpoint::answer_hello(const Route& from, const EntityHeader& entity,
                                    const SetupMessage& hello, Instant now) {
  if (hello.version != setup_version) return refusal(hello, Loss::version);
  if (entity.destination != eid) return refusal(hello, Loss::unknown_device);

  Peer* peer = accepted(entity.source, hello.group);
  if (peer != nullptr) {
    for (const auto& path : peer->paths) {
      if (path->channel->terms.remote_tpn == hello.sender_tpn) return path->offer;
    }
  }
  if (paths_.size() >= max_channels || (peer != nullptr && peer->paths.size() >= max_group_size)) {
    return refusal(hello, Loss::full);
  }
  if (peer == nullptr) {
    const auto fresh =
        std::make_shared<Peer>(*this, entity.source, Transport::rtp, std::vector{from});
    peer = fresh.get();
    peer->group = hello.group;
    peer->accepted_silence = 1ms * std::min<std::int64_t>(hello.silence_ms, max_silence / 1ms);
    enrol(*peer, Peer::State::open, now);
    accepted_.emplace(std::pair(peer->eid, peer->group), peer);
    host.on_new_channel(peer->eid, from.address);
  }

  Path& path = add_path(*peer, from);
  path.offer.kind = SetupMessage::welcome;
  path.offer.receiver_tpn = hello.sender_tpn;
  path.offer.stamp_lifetime_us = hello.stamp_lifetime_us;
  open_channel(path, hello, now);
  schedule(*peer);
  return path.offer;
}

void Endpoint::open_channel(Path& path, const SetupMessage& theirs, Instant now) {
  const RouteLimits limits = host.limits(path.route);
  const Terms terms = agree(path.offer, theirs, limits, now);
  const bool opens = path.offer.kind == SetupMessage::hello;
  path.channel.emplace(terms, profile, counters, path,
                       terms.streams ? limits.streams->attach(path.route, terms, opens) : nullptr);
  ++counters.channels_opened;
}

void Endpoint::on_welcome(Path& path, const SetupMessage& welcome, Instant now) {
  open_channel(path, welcome, now);
  Peer& peer = path.peer;
  peer.quiet_since = now;
  const auto is_open = [](const auto& other) { return other->channel.has_value(); };
  if (std::ssize(peer.routes) != std::count_if(peer.paths.begin(), peer.paths.end(), is_open))
    return;
  peer.state = Peer::State::open;
  peer.next_probe = now + profile.retry_interval() / 2;
  peer.wake_paths();
}

void Endpoint::say_goodbye(Peer& peer, Loss reason, bool acknowledges) {
  for (const auto& path : peer.paths) {
    if (!path->channel || peer.transport != Transport::rtp) continue;
    const Channel& channel = *path->channel;
    const SetupMessage goodbye{.kind = SetupMessage::close,
                               .reason = reason,
                               .sender_tpn = channel.terms.local_tpn,
                               .receiver_tpn = channel.terms.remote_tpn,
                               .psn = channel.receiver.expected(),
                               .acknowledges = acknowledges};
    // Nothing answers a goodbye, so it is repeated instead.
    constexpr int copies = 3;
    for (int i = 0; i < copies; ++i) notify(path->route, peer.eid, goodbye);
  }
}

// Unlike a peer that has closed, this one may yet execute what is on its way.
void Endpoint::give_up(Peer& peer, Loss loss, Instant now) {
  Deadline until;
  for (const auto& path : peer.paths) {
    if (path->channel) until = latest(until, path->channel->sender.in_doubt_until());
  }
  if (!until || *until <= now) return close(peer, loss, now);
  peer.given_up = {loss, *until};
  schedule(peer);
}

void Endpoint::close(Peer& peer, Loss loss, Instant now) {
  const std::shared_ptr<Peer> keep = peer.shared_from_this();
  peer.state = Peer::State::closing;
  peer.given_up.reset();
  if (peer.busy_lanes != 0) ++counters.peers_lost;
  // Each failure can release requests that its queue was holding back for this same peer.
  for (auto requests = peer.drain_lanes(); !requests.empty(); requests = peer.drain_lanes()) {
    for (Request* request : requests) {
      if (request->status == Status::success) request->status = Status::peer_lost;
      request->loss = loss;
      request->queue->complete(*request, now);
    }
  }

  for (const auto& path : peer.paths) {
    path->inbound.execution.abandon(*this);
    unlist(*path);
    if (path->channel && peer.transport == Transport::rtp) ++counters.channels_closed;
    paths_.erase(path->offer.sender_tpn);
  }
  peer.paths.clear();
  peer.responder.clear();
  peer.bypass_tags.clear();
  if (peer.scheduled) timers_.erase({*peer.scheduled, peer.serial});
  peer.scheduled.reset();
  if (std::exchange(peer.unscheduled, false)) std::erase(unscheduled_, &peer);
  if (peer.accepted_silence) accepted_.erase({peer.eid, peer.group});
  active_.erase(peer.serial);
  peer.state = Peer::State::closed;
}

std::vector<std::shared_ptr<Peer>> Endpoint::peers_on(const Route& route) const {
  std::vector<std::shared_ptr<Peer>> affected;
  for (const auto& [serial, peer] : active_) {
    const auto is_it = [&](const Route& r) {
      return r.port == route.port && r.address == route.address;
    };
    if (std::ranges::any_of(peer->routes, is_it)) affected.push_back(peer);
  }
  return affected;
}

void Endpoint::lose_route(const Route& route, Loss loss, Instant now) {
  for (const auto& peer : peers_on(route)) close(*peer, loss, now);
}

void Endpoint::refuse_route(const Route& route, Loss loss, Instant now) {
  for (const auto& peer : peers_on(route)) {
    if (peer->state == Peer::State::connecting) close(*peer, loss, now);
  }
}

void Endpoint::give_up_all(Loss loss, Instant now) {
  for (const auto& [serial, peer] : std::map(active_)) give_up(*peer, loss, now);
}

// Some that were accepted did not take effect after all, so no ack or answer may leave for any.
void Endpoint::disown_requests(Instant now) {
  std::vector<std::shared_ptr<Peer>> askers;
  for (const auto& [serial, peer] : active_) {
    if (peer->accepted_silence || peer->transport != Transport::rtp) {
      askers.push_back(peer->shared_from_this());
    }
  }
  for (const std::shared_ptr<Peer>& peer : askers) {
    say_goodbye(*peer, Loss::unknown_channel, false);
    close(*peer, Loss::unknown_channel, now);
  }
}

void Endpoint::close_all(Instant now) {
  while (!active_.empty()) {
    Peer& peer = *active_.begin()->second;
    say_goodbye(peer, Loss::closed);
    close(peer, Loss::closed, now);
  }
}

}  // namespace softub
