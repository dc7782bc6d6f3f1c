#include "device/queues/jetty.hpp"

#include <algorithm>

#include "device/direct/lease.hpp"
#include "protocol/base/prefetch.hpp"
#include "protocol/network/address.hpp"
#include "protocol/packet/lines.hpp"

namespace softub {
namespace {

// A shorter copy costs less than letting go of the lock for it.
constexpr std::uint64_t copy_unlocked_above = 16 << 10;

// Only RTP keeps packets in order when their path changes, so without it this end keeps the order.
Mode reliable_mode(const Jetty::Options& options) {
  if (options.mode == Mode::uno) return Mode::rol;
  return options.mode == Mode::rol && options.transport != Transport::rtp ? Mode::roi
                                                                          : options.mode;
}

}  // namespace

Jetty::Jetty(Device& device, const Options& options, std::shared_ptr<CompletionQueue> completions)
    : device_(device),
      options_(options),
      identity_{options.id, options.user, options.events},
      completions_(std::move(completions)),
      queue_(device.endpoint(), options.id, reliable_mode(options), options.rnr_retries),
      datagrams_(device.endpoint(), options.id, Mode::uno, 0) {
  const bool needs_lossless =
      options.transport == Transport::ctp || options.transport == Transport::bypass;
  if (needs_lossless && !device.driver().is_lossless()) {
    throw Error(Error::invalid,
                "CTP and TP bypass need lossless links, which only a managed fabric has");
  }
  queue_.rnr_timeout = options.rnr_timeout;
  device.add_jetty(options.id, *this);
}

Work* Jetty::prepare(bool will_try_again) {
  if (slots_used_ >= options_.depth) {
    device_.endpoint().counters.queue_full += will_try_again ? 0 : 1;
    return nullptr;
  }
  if (spare_.empty()) spare_.push_back(works_.emplace_back(std::make_unique<Work>()).get());
  Work* work = spare_.back();
  std::destroy_at(work);
  return ::new (work) Work;
}

void Jetty::post(Work& work) {
  spare_.pop_back();
  // A deep queue does not fit in the nearest cache.
  if (!spare_.empty()) prefetch<sizeof(Work)>(spare_.back());
  ++slots_used_;
  ++device_.endpoint().counters.requests;
  device_.endpoint().counters.bytes_requested += work.length;
  ++posted_;
  work.jetty = this;
  if (Work* before = std::exchange(newest_for(work), &work)) {
    before->successor = &work;
    work.has_predecessor = true;
  }
  if (options_.injectable) device_.injector().on_post(*this, work);
  if (state_ == State::reset) work.status = Status::flushed;
  backlog_.push_back(&work);
}

void Jetty::ring(Guard& guard) {
  // Behind requests in flight, a new one can share a system call with the next few.
  const bool urgent = queue_.idle() || options_.mode == Mode::uno;
  advance(guard);
  if (!no_packets_pending() || !backlog_.empty() || !late_.empty())
    device_.driver().doorbell(urgent);
}

std::optional<Duration> Jetty::silence(Instant now) const {
  if (queue_.peers.empty()) return {};
  return queue_.peers.front()->silence(now);
}

void Jetty::advance(Guard& guard) {
  if (!late_.empty()) release_late(false);
  for (std::uint64_t copied = 0;
       !backlog_.empty() && !copying_ && interrupters_ == 0 && !closed_;) {
    // This thread also has packets to serve, and its caller a deadline.
    if (copied >= Lease::chunk) {
      device_.tasks().schedule(*this);
      return;
    }
    Work& work = *backlog_.front();
    if (state_ >= State::suspended && work.issued == 0) return;
    const Step step = start(guard, work);
    if (step == Step::later) return;
    backlog_.pop_front();
    if (step == Step::packets) {
      send_packets(work);
    } else {
      copied += work.issued;
      finish(work);
    }
  }
}

Jetty::Step Jetty::start(Guard& guard, Work& work) {
  if (work.after_streams && waits_for_streams(work)) return Step::later;
  if (work.status != Status::success || !work.target) return Step::done;
  Target& target = *work.target;
  Driver& driver = device_.driver();
  const auto lose = [&](Loss loss) {
    work.status = Status::peer_lost;
    work.loss = loss;
    return Step::done;
  };

  if (!device_.endpoint().plugged) return lose(Loss::port_down);
  if (work.after_all && !no_packets_pending()) return Step::later;
  if (!driver.resolve(target)) {
    // All that wait for this peer share one deadline, instead of taking the timeout in turn.
    const Instant now = driver.now();
    const Instant due = work.due.value_or(now + device_.endpoint().profile.timeout);
    for (std::uint32_t i = backlog_.size(); i > 0; --i) {
      Work& waiting = *backlog_[i - 1];
      if (!waiting.target || waiting.target->eid != target.eid) continue;
      if (waiting.due) break;
      waiting.due = due;
    }
    if (is_due(work.due, now)) return lose(Loss::silent);
    device_.on_silence(target.eid, device_.endpoint().profile.timeout - (due - now));
    device_.tasks().park(*this, std::min(due, now + silence_notice_after));
    return Step::later;
  }
  if (target.loss != Loss::none) return lose(target.loss);

  work.status = check_fit(work);
  if (work.status != Status::success) return Step::done;
  if (is_datagram(work) || !target.lease || !target.lease->serves(work)) {
    return Step::packets;
  }
  // It would overtake the packets before it. The last of those schedules this Jetty again.
  if (!no_packets_pending()) return Step::later;
  return copy_directly(guard, work);
}

// Nothing announces the end of a stream's work, so it looks again at intervals.
bool Jetty::waits_for_streams(Work& work) {
  try {
    if (!work.after_streams->has_passed()) {
      device_.tasks().park(*this, device_.driver().now() + StreamOrder::poll_interval);
      return true;
    }
  } catch (const AcceleratorError&) {
    work.status = Status::local_access;
  }
  work.after_streams.reset();
  return false;
}

Jetty::Step Jetty::copy_directly(Guard& guard, Work& work) {
  Lease& lease = *work.target->lease;
  const bool unlock =
      work.length - work.issued > copy_unlocked_above || lease.is_accelerated(work.local.front());
  copying_ = true;
  if (unlock) guard.unlock();
  const Lease::Outcome outcome = lease.advance(work);
  if (unlock) guard.lock();
  copying_ = false;

  switch (outcome) {
    case Lease::Outcome::done:
      return Step::done;
    case Lease::Outcome::more:
      if (!closed_) device_.tasks().schedule(*this);
      return Step::later;
    case Lease::Outcome::bad_memory:
      work.status = Status::access_denied;
      return Step::done;
    default:
      // The Home, or the loss of it, decides what becomes of the rest.
      return Step::packets;
  }
}

Status Jetty::check_fit(const Work& work) const {
  const Target& target = *work.target;
  const Opcode op = work.header.opcode;
  if (options_.transport == Transport::bypass) {
    const Address cnas = target.routes.front().address | device_.endpoint().address(0);
    if (!(op == Opcode::write || is_masked(op) || fetches(op)) || work.header.element != 0 ||
        cnas > max_short_cna) {
      return Status::unsupported_opcode;
    }
    const bool astride = is_masked(op) && work.header.address % line_size != 0;
    return astride ? Status::local_length : Status::success;
  }
  const bool one_packet =
      is_datagram(work) || (options_.transport == Transport::ctp && is_send(op));
  return one_packet && work.length > target.mtu ? Status::local_length : Status::success;
}

void Jetty::send_packets(Work& work) {
  Endpoint& endpoint = device_.endpoint();
  const bool managed = endpoint.profile.managed;
  const bool made_reliable = options_.mode == Mode::uno && work.reliable;
  // UTP has no form with CNAs, and CTP without TAACKs does the same.
  const Transport transport = made_reliable ? Transport::rtp
                              : managed && options_.transport == Transport::utp
                                  ? Transport::ctp
                                  : options_.transport;
  const bool has_classes = managed || work.target->path == PathKind::wire;
  Peer* peer = work.peer = &work.target->peer(
      endpoint, transport, has_classes ? options_.service_level : 0, options_.compact);
  // The time matters only to a peer that had no work, and reading it is a tenth of a post.
  const Instant now = peer->busy_lanes != 0 ? peer->quiet_since : device_.driver().now();
  (is_datagram(work) ? datagrams_ : queue_).post(work, now);
}

}  // namespace softub
