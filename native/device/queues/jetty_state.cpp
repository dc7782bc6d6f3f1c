// A Jetty's states, and the ways in which its requests are cut short.
#include "device/queues/jetty.hpp"

namespace softub {
namespace {

using State = Jetty::State;

bool may_move(State from, State to) {
  switch (to) {
    case State::reset:
      return from != State::suspended;
    case State::ready:
      return from != State::error;
    case State::suspended:
      return from == State::ready;
    case State::error:
      return from != State::reset;
  }
  return false;
}

}  // namespace

bool Jetty::set_state(Guard& guard, State state) {
  wait_for_copy(guard);
  if (state == state_) return true;
  if (closed_ || !may_move(state_, state)) return false;
  enter(state);
  if (state == State::reset || state == State::error) abort_packets(guard);
  if (closed_) return true;
  if (state == State::reset) {
    forget_everything();
  } else if (state == State::error) {
    if (!backlog_.empty() && backlog_.front()->issued != 0) {
      backlog_.front()->status = Status::flushed;
      finish(*backlog_.pop_front());
    }
    release_late(true);
  }
  send_marker_if_due();
  advance(guard);
  device_.driver().doorbell(true);
  return true;
}

void Jetty::enter(State state) {
  state_ = state;
  owes_marker_ = state >= State::suspended;
  if (Inbox* inbox = device_.inboxes().find(options_.id)) {
    inbox->open = state == State::ready || state == State::suspended;
  }
}

void Jetty::withdraw(Guard& guard, ByteSpan memory) {
  if (works_.size() == spare_.size()) return;
  wait_for_copy(guard);
  bool in_flight = false;
  for (const auto& work : works_) {
    if (work->jetty == nullptr || work->finished || !overlaps(work->local, memory)) continue;
    work->status = Status::local_access;
    in_flight = in_flight || work->queue != nullptr;
  }
  // Packets cannot be taken back one request at a time.
  if (!in_flight) return;
  abort_packets(guard);
  if (closed_) return;
  device_.tasks().schedule(*this);
  device_.driver().doorbell(true);
}

std::vector<Work*> Jetty::unfinished() const {
  std::vector<Work*> found;
  for (const auto& work : works_) {
    if (work->jetty != nullptr && !work->finished) found.push_back(work.get());
  }
  return found;
}

// One chunk of a copy, so a millisecond at most.
void Jetty::wait_for_copy(Guard& guard) {
  if (!copying_) return;
  ++interrupters_;
  while (copying_) {
    guard.unlock();
    sched_yield();
    guard.lock();
  }
  --interrupters_;
  if (closed_) return;
  device_.tasks().schedule(*this);
  device_.driver().hand_over();
}

void Jetty::cancel_packets() {
  queue_.cancel(fence_);
  datagrams_.cancel(fence_);
}

void Jetty::flush_packets() {
  queue_.flush();
  datagrams_.flush();
}

void Jetty::abort_packets(Guard& guard) {
  cancel_packets();
  ++interrupters_;
  fence(guard);
  --interrupters_;
  flush_packets();
}

void Jetty::fence(Guard& guard) {
  // A copy, since another thread may wait for the same, or cancel more.
  const Fence awaited = fence_;
  device_.wait(guard, awaited);
  if (fence_.deadline() == awaited.deadline()) fence_ = {};
}

void Jetty::forget_everything() {
  backlog_.clear();
  cancel_packets();
  flush_packets();
  completions_->purge(options_.id, false);
  late_.clear();
  newest_.clear();
  spare_.clear();
  works_.clear();
  slots_used_ = unsignalled_ = 0;
}

void Jetty::close(Guard& guard) {
  closed_ = true;
  wait_for_copy(guard);
  if (device_.find_jetty(id()) != this) return;
  state_ = State::reset;
  owes_marker_ = false;
  forget_everything();
  device_.remove_jetty(*this);
  // Requests that were cancelled leave fake packets to send.
  if (!device_.closed()) device_.driver().doorbell(true);
  device_.driver().notify();
}

}  // namespace softub
