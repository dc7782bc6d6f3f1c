// How time moves in a network: its timers, and each frame's way from an allocator over a cable.
#include <algorithm>
#include <cmath>

#include "carriers/cables/network.hpp"

namespace softub {

Network::TimerId Network::add_timer(std::function<void()> action) {
  if (spare_timers_.empty()) {
    spare_timers_.push_back(timers_.size());
    timers_.emplace_back();
  }
  const TimerId id = spare_timers_.back();
  spare_timers_.pop_back();
  timers_[id].action = std::move(action);
  return id;
}

void Network::remove_timer(TimerId id) {
  timers_[id] = {};
  spare_timers_.push_back(id);
}

void Network::arm(TimerId id, Instant time) {
  Deadline& due = timers_[id].due;
  if (due && *due <= std::max(time, now_)) return;
  due = std::max(time, now_);
  events_.push({{*due, ++serial_}, nullptr, nullptr, id, Event::timer});
}

void Network::report_at(Instant time) {
  Deadline& due = timers_[report_timer_].due;
  if (due != time) due.reset();
  arm(report_timer_, time);
}

void Network::schedule(Duration delay, Event::Kind kind, Wire& wire, FramePtr frame) {
  events_.push({{now_ + delay, ++serial_}, &wire, frame.release(), 0, kind}, delay);
}

// Memory is fetched in steps as an event comes nearer, each step reading what the last has fetched.
void Network::look_ahead(const Fifo<Event>& coming) {
  constexpr int entity_steps = 4;
  constexpr std::uint32_t ports_at = entity_steps + 3;
  constexpr std::uint32_t wires_at = ports_at + 4;
  constexpr std::uint32_t events_at = wires_at + 8;
  if (coming.size() <= ports_at) return;
  if (coming.size() > events_at) prefetch(&coming[events_at]);
  if (coming.size() > wires_at) {
    prefetch<Wire::hot_size>(coming[wires_at].wire);
    if (const Frame* frame = coming[wires_at].frame) prefetch<Frame::switched_size>(frame);
  }
  const Wire& farthest = *coming[ports_at].wire;
  prefetch<Node::Port::hot_size>(farthest.state);
  prefetch<3 * cache_line>(farthest.node);
  if (farthest.entity != nullptr) prefetch(farthest.entity);

  for (int step = 0; step < entity_steps; ++step) {
    const Event& event = coming[entity_steps - step];
    const Wire& wire = *event.wire;
    if (wire.entity != nullptr) {
      wire.entity->expect(wire.port, event.frame != nullptr ? &event.frame->packet : nullptr, step);
    }
  }
  Wire& first = *coming[4].wire;
  Wire& second = *coming[2].wire;
  if (coming[4].frame != nullptr) {
    first.node->expect(*coming[4].frame, 0);
  } else if (first.state->queued != 0 || !first.state->egress.empty()) {
    first.node->expect_round(*first.state, 0);
  }
  if (coming[2].frame == nullptr) {
    if (second.state->queued != 0) second.node->expect_round(*second.state, 1);
  } else if (const auto out = second.node->expect(*coming[2].frame, 1)) {
    prefetch<Node::Port::queue_size>(&second.node->port(*out));
    prefetch(&second - second.port + *out);
  }
  const Wire& last = *coming[0].wire;
  if (coming[0].frame == nullptr && last.state->queued != 0)
    last.node->expect_round(*last.state, 2);
}

Deadline Network::next_event() const {
  if (!ready_.empty()) return now_;
  return events_.empty() ? Deadline{} : events_.next().time;
}

bool Network::step(Instant limit) {
  if (news_ && listener && has_reports() && !listening_) {
    const auto done = [](bool* flag) { *flag = false; };
    const std::unique_ptr<bool, decltype(done)> scope(&listening_, done);
    listening_ = true;
    news_ = false;
    listener();
    return true;
  }
  if (run_next(limit)) return true;
  now_ = std::max(now_, limit);
  serial_run_ = serial_;
  return false;
}

[[gnu::flatten]] bool Network::run_next(Instant limit) {
  if (ready_.empty()) {
    if (events_.empty() || limit < events_.next().time) return false;
    const Event event = events_.pop([](const Fifo<Event>& coming) {
      // What a round needs was touched as it was asked for.
      if (coming.front().kind != Event::round) look_ahead(coming);
    });
    now_ = event.time;
    serial_run_ = event.serial;
    run(event);
  }
  while (!ready_.empty()) serve(*ready_.pop_front());
  return true;
}

void Network::run(const Event& event) {
  if (event.kind == Event::timer) {
    Timer& timer = timers_[event.timer_id];
    if (timer.due != event.time) return;
    timer.due.reset();
    timer.action();
    return;
  }

  Wire& wire = *event.wire;
  Node& node = *wire.node;
  if (event.kind == Event::arrival) {
    node.receive(wire.port, FramePtr(event.frame), now_);
  } else if (event.kind == Event::departure) {
    wire.sink(*FramePtr(event.frame));
  } else if (event.kind == Event::round) {
    // The choice is made at the end of a round, so a packet that arrives during it can win it.
    node.allocate(wire.port, now_);
    serve(wire);
    wire.round = Wire::Round::none;
    if (std::exchange(wire.wants_round, false)) request_round(wire);
  } else if (event.kind == Event::sent) {
    wire.sending = false;
    on_waiting(node, wire.port);
    serve(wire);
  } else if (event.kind == Event::sighting) {
    capture(wire, CaptureFile::inbound, *FramePtr(event.frame));
  } else if (wire.timer == event.time) {
    wire.timer.reset();
    node.tick(wire.port, now_);
    make_ready(wire);
  }
}

void Network::on_waiting(Node& node, std::uint16_t port) {
  if (node.port(port).egress.empty()) request_round(wire(node, port));
}

void Network::on_sendable(Node& node, std::uint16_t port) { make_ready(wire(node, port)); }

void Network::request_round(Wire& wire) {
  if (wire.node == nullptr) return;
  if (wire.allocation_time == Duration::zero()) {
    // Then the choice can wait until the wire is free.
    if (!wire.sending) make_ready(wire);
  } else if (wire.round == Wire::Round::running) {
    wire.wants_round = true;
  } else if (wire.round == Wire::Round::idle && wire.round_ends > Turn{now_, serial_run_}) {
    wire.round = Wire::Round::running;
    wire.wants_round = true;
    events_.push({wire.round_ends, &wire, nullptr, 0, Event::round});
  } else if (!wire.node->is_idle(wire.port)) {
    wire.round = Wire::Round::running;
    schedule(wire.allocation_time, Event::round, wire);
  } else {
    wire.round = Wire::Round::idle;
    wire.round_ends = {now_ + wire.allocation_time, ++serial_};
  }
}

void Network::make_ready(Wire& wire) {
  if (!std::exchange(wire.ready, true)) ready_.push_back(&wire);
}

void Network::serve(Wire& wire) {
  Node& node = *wire.node;
  const FrameQueue& egress = wire.state->egress;
  wire.ready = false;
  if (!std::exchange(wire.busy, true)) busy_.push_back(&wire);
  if (!wire.sending) {
    const bool instant = wire.allocation_time == Duration::zero();
    if (instant && egress.empty()) node.allocate(wire.port, now_);
    const bool had_packets = !egress.empty();
    if (FramePtr frame = node.transmit(wire.port, now_)) send(wire, std::move(frame));
    if (had_packets && egress.empty()) request_round(wire);
  }
  if (!node.has_timers(wire.port)) return;
  const Deadline deadline = node.deadline(wire.port);
  if (!deadline || (wire.timer && *wire.timer <= std::max(*deadline, now_))) return;
  wire.timer = std::max(*deadline, now_);
  events_.push({{*wire.timer, ++serial_}, &wire, nullptr, 0, Event::port_timer});
}

void Network::send(Wire& wire, FramePtr frame) {
  if (wire.cable.error_rate > 0) spoil(*frame, wire.cable.error_rate);
  wire.sending = true;
  const Duration sending = wire.cable.time_to_send(frame->size);
  schedule(sending + options.interframe_gap, Event::sent, wire);
  wire.usage = {wire.usage.bytes + frame->size, wire.usage.frames + 1,
                wire.usage.frames == 0 ? now_ : wire.usage.first, now_ + sending};
  const Duration journey = sending + wire.cable.delay + std::exchange(frame->extra_delay, {});
  if (observed_) observe(wire, *frame, journey);
  const std::uint8_t copies = std::exchange(frame->copies, 1);
  const Event::Kind kind = wire.far != nullptr ? Event::arrival : Event::departure;
  Wire& end = wire.far != nullptr ? *wire.far : wire;
  if (copies > 1) schedule(journey, kind, end, pool.copy(*frame));
  if (copies > 0) schedule(journey, kind, end, std::move(frame));
}

// A control block is real bytes, so its CRC is left to find the wrong bit.
[[gnu::noinline]] void Network::spoil(Frame& frame, double error_rate) {
  if (frame.kind == Frame::Kind::training) return;
  const bool is_block = frame.kind == Frame::Kind::control;
  const auto bits = static_cast<std::uint32_t>(8 * (is_block ? frame.bytes.size() : frame.size));
  if (!shared_.random.chance(-std::expm1(bits * std::log1p(-error_rate)))) return;
  if (is_block) {
    const std::uint32_t bit = shared_.random.below(bits);
    frame.bytes[bit / 8] ^= std::byte{1} << (bit % 8);
  } else {
    frame.damaged = true;
  }
}

}  // namespace softub
