#include "device/jetty.hpp"

#include <algorithm>

#include "device/direct/lease.hpp"

namespace softub {
namespace {

// A shorter copy costs less than letting go of the lock for it.
constexpr std::uint64_t copy_unlocked_above = 16 << 10;

}  // namespace

Jetty::Jetty(Device& device, const Options& options, std::shared_ptr<CompletionQueue> completions)
    : device_(device),
      options_(options),
      completions_(std::move(completions)),
      queue_(device.endpoint(), options.id, options.mode, options.rnr_retries) {
  if (!device.driver().carries(options.transport)) {
    throw Error(Error::invalid, "CTP needs lossless links, which the flat fabric does not have");
  }
  queue_.rnr_patience = options.rnr_patience;
  device.add_jetty(options.id, *this);
}

Work* Jetty::prepare() {
  if (slots_used_ >= options_.depth) return nullptr;
  if (spare_.empty()) spare_.push_back(works_.emplace_back(std::make_unique<Work>()).get());
  Work* work = spare_.back();
  std::destroy_at(work);
  return ::new (work) Work;
}

void Jetty::post(Work& work) {
  spare_.pop_back();
  ++slots_used_;
  ++device_.endpoint().counters.requests;
  work.jetty = this;
  if (Work* before = std::exchange(newest_for(work), &work)) {
    before->successor = &work;
    work.has_predecessor = true;
  }
  backlog_.push_back(&work);
}

Work*& Jetty::newest_for(const Work& work) {
  const Eid key = options_.one_order || !work.target ? Eid{} : work.target->eid;
  const auto found = std::ranges::find(newest_, key, &std::pair<Eid, Work*>::first);
  return (found != newest_.end() ? *found : newest_.emplace_back(key, nullptr)).second;
}

void Jetty::ring(Guard& guard) {
  // Behind requests in flight, a new one can share a system call with the next few.
  const bool urgent = queue_.idle();
  advance(guard);
  if (!queue_.idle() || !backlog_.empty()) device_.driver().doorbell(urgent);
}

void Jetty::advance(Guard& guard) {
  while (!backlog_.empty() && !copying_ && !closed_) {
    Work& work = *backlog_.front();
    const Step step = start(guard, work);
    if (step == Step::later) return;
    backlog_.pop_front();
    if (step == Step::packets) {
      send_packets(work);
    } else {
      finish(work);
    }
  }
}

Jetty::Step Jetty::start(Guard& guard, Work& work) {
  if (work.status != Status::success || !work.target) return Step::done;
  Target& target = *work.target;
  Driver& driver = device_.driver();
  const auto lose = [&](Loss loss) {
    work.status = Status::peer_lost;
    work.loss = loss;
    return Step::done;
  };

  if (!driver.resolve(target)) {
    // All that wait now share one deadline, instead of taking the timeout one after another.
    const Instant now = driver.now();
    for (std::uint32_t i = backlog_.size(); i > 0 && !backlog_[i - 1]->give_up_at; --i) {
      backlog_[i - 1]->give_up_at = now + device_.endpoint().profile.timeout;
    }
    if (is_due(work.give_up_at, now)) return lose(Loss::silent);
    device_.park(*this, work.give_up_at.value_or(now));
    return Step::later;
  }
  if (target.loss != Loss::none) return lose(target.loss);

  const bool one_packet = options_.mode == Mode::uno ||
                          (options_.transport == Transport::ctp && is_send(work.header.opcode));
  if (one_packet && work.length > target.mtu) {
    work.status = Status::local_length;
    return Step::done;
  }
  if (options_.mode == Mode::uno || !target.lease || !target.lease->serves(work)) {
    return Step::packets;
  }
  // It would overtake the packets before it. The last of those schedules this Jetty again.
  if (!queue_.idle()) return Step::later;
  return copy_directly(guard, work);
}

Jetty::Step Jetty::copy_directly(Guard& guard, Work& work) {
  Lease& lease = *work.target->lease;
  const bool unlock = work.length - work.issued > copy_unlocked_above;
  copying_ = true;
  if (unlock) guard.unlock();
  const Lease::Outcome outcome = lease.advance(work);
  if (unlock) guard.lock();
  copying_ = false;

  switch (outcome) {
    case Lease::Outcome::done:
      return Step::done;
    case Lease::Outcome::more:
      device_.schedule(*this);
      return Step::later;
    case Lease::Outcome::bad_memory:
      work.status = Status::access_denied;
      return Step::done;
    default:
      // The Home, or the loss of it, decides what becomes of the rest.
      return Step::packets;
  }
}

void Jetty::send_packets(Work& work) {
  Target& target = *work.target;
  std::shared_ptr<Peer>& peer = target.peers[static_cast<int>(options_.transport)];
  if (!peer) peer = device_.endpoint().peer(target.eid, options_.transport, target.routes);
  work.peer = peer.get();
  queue_.post(work, device_.driver().now());
}

void Jetty::finish(Work& work) {
  work.finished = true;
  if (work.queue != nullptr && queue_.idle() && !backlog_.empty()) device_.schedule(*this);
  if (work.has_predecessor) return;

  for (Work* next = &work; next != nullptr && next->finished;) {
    Work& done = *std::exchange(next, next->successor);
    if (next != nullptr) {
      next->has_predecessor = false;
    } else {
      std::erase_if(newest_, [&](const auto& entry) { return entry.second == &done; });
    }
    report(done);
  }
}

void Jetty::report(Work& work) {
  const bool failed = work.status != Status::success;
  if (failed) ++device_.endpoint().counters.requests_failed;
  if (work.signalled || failed) {
    completions_->push({
        .tag = work.tag,
        .length = failed ? 0 : work.length,
        .status = work.status,
        .loss = work.loss,
        .opcode = work.header.opcode,
        .local_id = options_.id,
        .user = options_.user,
        .jetty = this,
        .slots = 1 + std::exchange(unsignalled_, 0),
    });
  } else {
    ++unsignalled_;
  }
  work.target.reset();
  spare_.push_back(&work);
}

void Jetty::close(Guard& guard) {
  closed_ = true;
  // One chunk of a copy, so a millisecond at most.
  while (copying_) {
    guard.unlock();
    sched_yield();
    guard.lock();
  }
  if (!device_.remove_jetty(*this)) return;
  backlog_.clear();
  queue_.abort();
  completions_->purge(options_.id, false);
  newest_.clear();
  spare_.clear();
  works_.clear();
  device_.driver().notify();
}

}  // namespace softub
