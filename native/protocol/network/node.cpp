#include "protocol/network/node.hpp"

namespace softub {

Link& Node::add_link(std::uint16_t number, const LinkOptions& options, double bits_per_second,
                     Duration delay) {
  Port& port = ports_[number];
  const std::chrono::duration<double> drain(8.0 * options.buffer / bits_per_second);
  port.queue_timeout =
      shared_.options.queue_timeout + 4 * (delay + std::chrono::ceil<Duration>(drain));
  port.marker = Marker(shared_.options.congestion, options.mtu, bits_per_second);
  return port.link.emplace(shared_.pool, options, port.counters, Link::End{guid, number},
                           shared_.random.next());
}

void Node::assume_up(std::uint16_t number, const Link::End& far) {
  ports_[number].link->assume_up(far);
  if (!std::exchange(ports_[number].up, true)) --ports_down_;
}

[[gnu::noinline]] void Node::follow_link(std::uint16_t number, Instant now) {
  Port& port = ports_[number];
  const bool lost = std::exchange(port.epoch, port.link->epoch()) != port.link->epoch() && port.up;
  if (!lost && port.up == port.link->up()) return;
  ports_down_ += (port.up ? 1 : 0) - (lost ? 0 : 1);
  port.up = !lost;
  if (number != inner_port()) shared_.host.on_link(*this, number, port.up);
  for (Entity* entity : attached_) entity->reroute();
  if (port.up) {
    shared_.host.on_waiting(*this, number);
    return;
  }

  note_stalls(number, 0, now);
  while (!port.egress.empty()) drop(port.egress.pop(), port.counters.dropped);
  for (FrameQueue stranded = drain(number, all_lanes); !stranded.empty();) {
    FramePtr frame = stranded.pop();
    if (frame->kind == Frame::Kind::management) {
      drop(std::move(frame), port.counters.dropped);
      continue;
    }
    ++port.counters.rerouted;
    frame->packet.link.vl = frame->in_vl;
    forward(std::move(frame), now);
  }
}

void Node::set_routes(RouteTable table, Instant now) {
  routes_ = std::move(table);
  if (std::exchange(has_routes_, true)) routes_replaced_ = now;
  for (std::uint16_t number = 0; number < inner_port(); ++number) {
    if (ports_[number].long_stalled != 0) shared_.host.on_sendable(*this, number);
  }
  for (Entity* entity : attached_) entity->reroute();
}

Node::Registration& Node::registration(std::uint8_t entity) {
  if (entities_.size() <= entity) entities_.resize(entity + 1);
  return entities_[entity];
}

void Node::attach(std::uint8_t entity, Entity* device) {
  Registration& slot = registration(entity);
  std::erase(attached_, slot.entity);
  if (device != nullptr) attached_.push_back(device);
  slot.entity = device;
  ++slot.epoch;
}

void Node::receive(std::uint16_t number, FramePtr frame, Instant now) {
  Port& port = ports_[number];
  const LaneSet was_open = port.link->open_lanes();
  const bool is_packet = frame->needs_credit();
  // In ns-3-UB any credit starts a round, which shifts the rounds after it.
  const bool stirs = shared_.options.turns_by_port && (!is_packet || frame->packet.link.credit);
  frame = port.link->receive(std::move(frame), now);
  check_link(number, now);
  if (stirs || (port.link->open_lanes() & ~was_open) != 0) shared_.host.on_waiting(*this, number);
  if (!is_packet || !port.egress.empty() || port.link->has_control()) {
    shared_.host.on_sendable(*this, number);
  }
  if (!frame) return;
  frame->in_port = number;
  forward(std::move(frame), now);
}

void Node::submit(std::uint8_t entity, FramePtr frame, Instant now) {
  frame->in_entity = entity;
  frame->in_vl = frame->packet.link.vl;
  frame->epoch = entity != 0 ? registration(entity).epoch : 0;
  forward(std::move(frame), now);
}

void Node::release(Frame& frame) {
  if (const std::uint16_t number = std::exchange(frame.in_port, Frame::local);
      number != Frame::local) {
    Link& link = *ports_[number].link;
    link.release(frame);
    if (link.has_control()) shared_.host.on_sendable(*this, number);
  } else if (const std::uint8_t entity = std::exchange(frame.in_entity, 0); entity != 0) {
    const Registration& slot = entities_[entity];
    if (slot.epoch == frame.epoch) slot.entity->on_freed(frame);
  }
}

LaneQueue& Node::lane_of(std::uint16_t number, std::uint8_t vl) {
  Port& port = ports_[number];
  if (vl == port.first_vl) return port.first_lane;
  if (vl < port.lanes.size()) return port.lanes[vl];
  // Each port starts its turns at another input.
  const std::uint32_t first =
      shared_.options.turns_by_port ? (index + number) % std::max<int>(inner_port(), 1) : 0;
  if (port.first_vl == Port::unused) {
    port.first_vl = vl;
    return port.first_lane = LaneQueue(first);
  }
  while (port.lanes.size() <= vl) port.lanes.emplace_back(first);
  return port.lanes[vl];
}

// Turns go by the packet's source and not by its last link, so that the senders behind one link
// get as much each as a sender next door.
void Node::enqueue(std::uint16_t number, FramePtr frame) {
  Port& port = ports_[number];
  const std::uint8_t vl = frame->packet.link.vl;
  port.queued |= lane_bit(vl);
  PortCounters& totals = port.counters;
  totals.queued_bytes += frame->size;
  totals.peak_queued_bytes = std::max(totals.peak_queued_bytes, totals.queued_bytes);
  const std::uint32_t way_in = frame->in_port != Frame::local ? frame->in_port : number;
  const auto source = static_cast<std::uint32_t>(
      shared_.options.turns_by_port ? way_in : frame->packet.network.source);
  lane_of(number, vl).push(source, std::move(frame));
  shared_.host.on_waiting(*this, number);
}

[[gnu::noinline]] FrameQueue Node::drain(std::uint16_t number, LaneSet lanes) {
  Port& port = ports_[number];
  FrameQueue frames;
  for (std::uint32_t vl = 0; vl < virtual_lanes; ++vl) {
    if ((lanes & port.queued & lane_bit(vl)) == 0) continue;
    port.counters.queued_bytes -= port.bytes_queued(vl);
    lane_of(number, vl).drain_into(frames);
  }
  port.queued &= ~lanes;
  return frames;
}

LaneSet Node::waiting_lanes(std::uint16_t number) const {
  LaneSet waiting = ports_[number].queued;
  for (const Entity* entity : attached_) waiting |= entity->waiting_lanes(number);
  return waiting;
}

bool Node::allocate(std::uint16_t number, Instant now) {
  Port& port = ports_[number];
  if (!port.up) return false;
  const LaneSet waiting = waiting_lanes(number);
  const LaneSet open = port.link->open_lanes();
  note_stalls(number, waiting & ~open, now);

  const Scheduling& rules = shared_.options.scheduling;
  if (rules.weighted && rules.layers == 1 && shared_.options.turns_by_port) {
    return allocate_turn(number, waiting & open, now);
  }
  for (LaneSet eligible = waiting & open; eligible != 0;) {
    const std::uint8_t vl = port.scheduler.pick(eligible, rules);
    FramePtr frame = take(number, vl, now);
    if (!frame) {
      eligible &= ~lane_bit(vl);
      continue;
    }
    admit(port, vl, std::move(frame), now);
    return true;
  }
  return false;
}

// As in ns-3-UB, a round is one lane's whole turn, however many packets that is.
[[gnu::noinline]] bool Node::allocate_turn(std::uint16_t number, LaneSet eligible, Instant now) {
  Port& port = ports_[number];
  while (eligible != 0) {
    const std::uint8_t vl = port.scheduler.begin_turn(eligible, shared_.options.scheduling);
    if (!port.scheduler.has_turn()) {
      shared_.host.on_waiting(*this, number);
      return false;
    }
    bool moved = false;
    while (port.scheduler.has_turn() && (port.link->open_lanes() & lane_bit(vl)) != 0) {
      FramePtr frame = take(number, vl, now);
      if (!frame) break;
      admit(port, vl, std::move(frame), now);
      moved = true;
    }
    if (moved) return true;
    eligible &= ~lane_bit(vl);
  }
  return false;
}

void Node::admit(Port& port, std::uint8_t vl, FramePtr frame, Instant now) {
  port.scheduler.charge(frame->size, shared_.options.scheduling);
  port.link->pay(*frame);
  if (shared_.options.congestion != Congestion::none &&
      port.marker.pass(*frame, port.bytes_queued(vl), is_controller(port.link->neighbour().guid),
                       shared_.random, now)) {
    ++port.counters.marked;
  }
  release(*frame);
  port.egress.push(std::move(frame));
}

// A round is each source with a packet queued, and then each of the node's own channels.
FramePtr Node::take(std::uint16_t number, std::uint8_t vl, Instant now) {
  Port& port = ports_[number];
  LaneQueue& lane = lane_of(number, vl);
  for (int rounds = 0; rounds < 3; ++rounds) {
    if (lane.local_turns != 0) {
      --lane.local_turns;
      if (FramePtr frame = pull_local(number, vl, now)) return frame;
      lane.local_turns = 0;
    }
    if (FramePtr frame = lane.pop_in_turn()) {
      port.counters.queued_bytes -= frame->size;
      if (lane.empty()) port.queued &= ~lane_bit(vl);
      return frame;
    }
    for (Entity* entity : attached_) lane.local_turns += entity->waiting_channels(number, vl);
    if (lane.empty() && lane.local_turns == 0) break;
  }
  return {};
}

FramePtr Node::pull_local(std::uint16_t number, std::uint8_t vl, Instant now) {
  for (std::size_t tried = 0; tried < attached_.size(); ++tried) {
    if (next_attached_ >= attached_.size()) next_attached_ = 0;
    FramePtr frame = attached_[next_attached_++]->pull(number, vl, now);
    if (!frame) continue;
    LinkHeader& header = frame->packet.link;
    if (const RouteTable::Entry* route =
            header.shortest_only ? nullptr : routes_.find(frame->packet.network.destination)) {
      header.shortest_only = std::ranges::count(routes_.ways(*route).shortest, number) == 0;
    }
    return frame;
  }
  return {};
}

void Node::note_stalls(std::uint16_t number, LaneSet stalled, Instant now) {
  Port& port = ports_[number];
  if ((stalled | port.stalled) == 0) return;
  port.counters.credit_stalls += std::popcount<LaneSet>(stalled & ~port.stalled);
  port.stalled_before = port.time_stalled(now);
  port.stall_began = now;
  port.stalled = stalled;
  port.long_stalled &= stalled;
  if (stalled == 0 || port.long_stalled != 0) return;
  port.long_stalled = stalled;
  port.stalled_at = now;
  shared_.host.on_sendable(*this, number);
}

FramePtr Node::transmit(std::uint16_t number, Instant now) {
  Port& port = ports_[number];
  FramePtr frame = port.link->pull(port.egress, now);
  check_link(number, now);
  return frame;
}

[[gnu::noinline]] void Node::tick(std::uint16_t number, Instant now) {
  Port& port = ports_[number];
  port.link->tick(now);
  check_link(number, now);
  if (!is_due(deadlock_deadline(port), now)) return;
  for (FrameQueue stuck = drain(number, std::exchange(port.long_stalled, 0)); !stuck.empty();) {
    drop(stuck.pop(), port.counters.dropped);
  }
  shared_.host.on_waiting(*this, number);
}

// At any other time a stall is backpressure, however long a more urgent class makes it last.
Deadline Node::deadlock_deadline(const Port& port) const {
  if (port.long_stalled == 0 || !routes_replaced_) return {};
  if (port.stalled_at - *routes_replaced_ > port.queue_timeout) return {};
  return std::max(port.stalled_at, *routes_replaced_) + port.queue_timeout;
}

void Node::expect_round(Port& port, int step) {
  if (step == 0) {
    if (!port.egress.empty()) prefetch<Frame::switched_size>(port.egress.front());
    port.first_lane.expect();
  } else if (const Frame* next = port.first_lane.likely_next()) {
    if (step == 1) {
      prefetch<Frame::switched_size>(next);
    } else if (next->in_port != Frame::local) {
      prefetch<Link::hot_size>(&ports_[next->in_port].link);
    }
  }
}

Deadline Node::deadline(std::uint16_t number) const {
  const Port& port = ports_[number];
  return earliest(port.link->deadline(), deadlock_deadline(port));
}

}  // namespace softub
