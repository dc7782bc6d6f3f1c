// How a Jetty turns finished requests into completions, in order.
#include <algorithm>

#include "device/queues/jetty.hpp"

namespace softub {

Work*& Jetty::newest_for(const Work& work) {
  const Eid key = options_.one_order || !work.target ? Eid{} : work.target->eid;
  const auto found = std::ranges::find(newest_, key, &std::pair<Eid, Work*>::first);
  return (found != newest_.end() ? *found : newest_.emplace_back(key, nullptr)).second;
}

void Jetty::finish(Work& work) {
  if (work.status != Status::success && options_.suspend_on_error && state_ == State::ready) {
    enter(State::suspended);
  }
  if (work.queue != nullptr && no_packets_pending() && !backlog_.empty())
    device_.tasks().schedule(*this);

  if (work.late == Duration::zero()) {
    release(work);
    return;
  }
  const Instant due = device_.driver().now() + work.late;
  work.due = due;
  late_.push_back(&work);
  device_.tasks().park(*this, due);
}

void Jetty::release_late(bool all) {
  const Instant now = device_.driver().now();
  for (Work* work : std::exchange(late_, {})) {
    if (all || is_due(work->due, now)) {
      release(*work);
    } else {
      late_.push_back(work);
      device_.tasks().park(*this, work->due.value_or(now));
    }
  }
}

void Jetty::release(Work& work) {
  work.finished = true;
  for (Work* next = &work; next != nullptr && next->finished && !next->has_predecessor;) {
    Work& done = *std::exchange(next, next->successor);
    const bool failed = done.status != Status::success;
    if (failed) ++device_.endpoint().counters.requests_failed;
    if (done.status == Status::peer_lost && done.loss != Loss::none && done.target)
      device_.note_loss(done.target->eid, done.loss);
    Completion completion = retire(done);
    if (done.signalled || failed) {
      completion.slots += std::exchange(unsignalled_, 0);
      completions_->push(completion);
    } else {
      ++unsignalled_;
      if (options_.unreported != nullptr) options_.unreported->push_back(completion.tag);
    }
  }
  send_marker_if_due();
}

// Takes a request that has no predecessor out of its order, and readies it for reuse.
Completion Jetty::retire(Work& work) {
  if (work.successor != nullptr) {
    work.successor->has_predecessor = false;
  } else {
    std::erase_if(newest_, [&](const auto& entry) { return entry.second == &work; });
  }
  work.target.reset();
  if (!work.own.empty()) work.own = {};
  work.jetty = nullptr;
  spare_.push_back(&work);
  return {
      .tag = work.tag,
      .length = work.status == Status::success ? work.length : 0,
      .status = work.status,
      .loss = work.loss,
      .opcode = work.header.opcode,
      .local_id = options_.id,
      .user = options_.user,
      .jetty = this,
      .slots = 1,
  };
}

void Jetty::send_marker_if_due() {
  if (!owes_marker_) return;
  const bool in_mid_copy = copying_ || (!backlog_.empty() && backlog_.front()->issued != 0);
  if (in_mid_copy || works_.size() - spare_.size() > backlog_.size()) return;
  owes_marker_ = false;
  completions_->push({
      .status = state_ == State::error ? Status::flush_done : Status::suspend_done,
      .local_id = options_.id,
      .user = options_.user,
      .jetty = this,
      .slots = std::exchange(unsignalled_, 0),
  });
}

std::size_t Jetty::flush(std::span<Completion> out) {
  if (state_ < State::suspended || owes_marker_) return 0;
  std::size_t count = 0;
  for (; count < out.size() && !backlog_.empty(); ++count) {
    Work& work = *backlog_.pop_front();
    work.status = Status::unhandled;
    out[count] = retire(work);
    --slots_used_;
  }
  return count;
}

}  // namespace softub
