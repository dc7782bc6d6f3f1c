#include "bindings/executor.hpp"

#include <sys/syscall.h>

#include <algorithm>

#include "bindings/completion.hpp"
#include "bindings/gil.hpp"
#include "device/direct/dma_run.hpp"

namespace softub::python {

void raise_exception(const nb::object& error) {
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void refuse_overlap(const Plan& plan, const PlanImports& imports) {
  OverlapCheck check;
  for (const Plan::Piece& piece : plan.pieces) {
    const auto found = imports.find(piece.target);
    if (found == imports.end()) continue;
    const Remote& remote = *found->second.p;
    check.add({piece.local, piece.length}, remote.open_target()->eid,
              remote.address + piece.offset);
  }
  check.finish();
}

void Executor::finish() {
  hold_gil();
  std::vector<const PeerQueue*> unfenced;
  for (PeerQueue& queue : queues_) {
    queue.device.count_direct(queue.direct_requests, queue.direct_bytes);
    if (!queue.jetty) continue;
    Guard guard = queue.device.lock_anyway();
    if (!guard) continue;
    auto& spare = queue.device.spare_jetties();
    if (queue.in_flight == 0 && !queue.jetty->closed() && spare.size() < max_spare_jetties) {
      spare.push_back(std::move(queue.jetty));
    } else {
      queue.jetty->close(guard);
      if (queue.jetty->needs_fence()) unfenced.push_back(&queue);
    }
  }
  if (!unfenced.empty()) {
    const ReleaseGil unlocked;
    for (const PeerQueue* queue : unfenced) {
      Guard guard = queue->device.lock_anyway();
      queue->jetty->fence(guard);
    }
  }
  bindings_.clear();
  queues_.clear();
}

void Executor::add(const Plan& plan, const PlanImports& imports) {
  std::map<std::uint32_t, Binding*> bound;
  for (const auto& [target, import] : imports) {
    PeerQueue& queue = queue_for(*import.p);
    bound[target] =
        &bindings_.emplace_back(Binding{plan, steps_, target, import.h, *import.p, queue});
  }
  ++steps_;
  if (plan.after_streams) after_streams_.push_back(plan.after_streams.get());
  // Growing step by step would cost page faults, which take longer than short copies.
  if (steps_ == 1 && queues_.size() == 1) queues_.front().jobs.reserve(plan.pieces.size());

  Binding* binding = nullptr;
  // The job that ends with the piece before, if there is one.
  Job* job = nullptr;
  bool may_overlap = false;
  for (const Plan::Piece& given : plan.pieces) {
    if (binding == nullptr || binding->target != given.target) {
      const auto found = bound.find(given.target);
      binding = found != bound.end() ? found->second : nullptr;
      job = nullptr;
      if (binding == nullptr) continue;
    }
    check(*binding, given);
    const ByteSpan local(given.local, given.length * plan.parts());
    const Plan::Piece& piece =
        is_in_window(local) ? *lend(given, local, plan.opcode != Opcode::write) : given;
    may_overlap = may_overlap || binding->remote.may_hold(local);

    if (on_accelerator(piece.local) && binding->queue.prepared_tag != tag_of(piece.local)) {
      const Guard guard = binding->queue.device.lock();
      binding->queue.device.prepare_for(piece.local);
      binding->queue.prepared_tag = tag_of(piece.local);
    }

    const Lease* lease = binding->remote.lease.get();
    bytes_ += piece.length;
    if (piece.length >= long_copy || on_accelerator(piece.local)) {
      work_ += brief;
    } else if (lease == nullptr) {
      work_ += piece.length * (brief / brief_on_wire);
    } else {
      work_ += lease->is_accelerated(piece.local)
                   ? brief
                   : piece.length + (lease->mapped() ? mapped_overhead : syscall_overhead);
    }
    if (job != nullptr && std::to_address(job->pieces.end()) == &piece &&
        job->pieces.front().offset + job->length == piece.offset &&
        job->pieces.size() < max_gathered && job->length + piece.length <= max_gathered_bytes &&
        !is_atomic(plan.opcode) && tag_of(job->pieces.front().local) == tag_of(piece.local)) {
      job->pieces = {job->pieces.data(), job->pieces.size() + 1};
      job->length += piece.length;
    } else {
      job = &binding->queue.jobs.emplace_back(Job{binding, {&piece, 1}, piece.length});
    }
  }
  if (may_overlap && !is_atomic(plan.opcode)) refuse_overlap(plan, imports);
}

// Nothing may fault while it holds a device's lock.
const Plan::Piece* Executor::lend(const Plan::Piece& given, ByteSpan local, bool writable) {
  hold_gil();
  std::byte* lent = borrow_from_window(local, writable, loans_.emplace_back());
  if (lent == given.local) return &given;
  Plan::Piece& piece = lent_pieces_.emplace_back(given);
  piece.local = lent;
  given_pieces_[&piece] = given;
  return &piece;
}

Executor::PeerQueue& Executor::queue_for(const Remote& remote) {
  const Eid peer = remote.open_target()->eid;
  for (PeerQueue& queue : queues_) {
    if (&queue.device == remote.device.get() && queue.peer == peer) return queue;
  }
  return queues_.emplace_back(PeerQueue{*remote.device, peer, remote.device});
}

void Executor::check(const Binding& binding, const Plan::Piece& piece) {
  const Remote& remote = binding.remote;
  const Opcode opcode = binding.plan.opcode;
  if (is_atomic(opcode)) remote.check_supported(opcode, false, piece.local);
  if (is_atomic(opcode) && !binding.plan.is_question() &&
      !is_valid_atomic(remote.address + piece.offset, piece.length)) {
    throw nb::value_error("an atomic has 1, 2, 4, ... 64 bytes, and must be aligned to that");
  }
  const Rights right = is_atomic(opcode)        ? may_atomic
                       : opcode == Opcode::read ? may_read
                                                : may_write;
  if ((remote.rights & right) != 0 &&
      remote.covers(static_cast<std::int64_t>(piece.offset), piece.length)) {
    return;
  }
  if (const Guard guard = remote.device->lock()) ++remote.device->endpoint().counters.access_denied;
  const Completion refusal{.tag = 1, .status = Status::access_denied, .opcode = opcode};
  raise_exception(explain(binding, {refusal, piece.offset, piece.length}).attr("error"));
}

nb::object Executor::explain(const Binding& binding, const Fault& fault) {
  hold_gil();
  return to_python(fault.completion, {.remote = nb::borrow(binding.import),
                                      .offset = static_cast<std::int64_t>(fault.offset),
                                      .length = fault.length});
}

bool Executor::run(double& seconds) {
  const auto finished = [&] {
    return std::ranges::none_of(
        queues_, [](const PeerQueue& queue) { return queue.has_unstarted() || queue.in_flight; });
  };
  if (work_ < brief && after_streams_.empty()) {
    for (PeerQueue& queue : queues_) copy_some(queue);
  } else {
    with_gil_ = {};
  }

  if (finished()) return true;
  const auto now = [&device = queues_.front().device] {
    const Guard guard = device.lock();
    return device.driver().now();
  };
  // Counted down, because a deadline could lie beyond what an Instant can tell from the past.
  Seconds until_signals = between_signals;
  std::uint32_t rounds = 0;
  for (Instant before = now();;) {
    if (with_gil_ <= Duration::zero() && !unlocked_) unlocked_.emplace();
    std::erase_if(after_streams_, [](StreamOrder* order) { return order->has_passed(); });
    const bool may_start = after_streams_.empty();
    bool copying = false;
    for (PeerQueue& queue : queues_) {
      if (!may_start) break;
      if (queue.in_flight != 0) collect(queue);
      if (queue.in_flight == 0 && copy_some(queue)) {
        copying = copying || queue.has_unstarted();
      } else if (queue.has_unstarted()) {
        post_some(queue);
      }
    }
    if (finished()) return true;
    if (seconds <= 0) return false;
    if (!may_start) {
      pause_for_streams(++rounds);
    } else if (!copying) {
      const Seconds turn = unlocked_ ? until_signals : with_gil_;
      wait(std::chrono::ceil<Duration>(std::min({Seconds(seconds), turn, max_silence_ / 4})));
    }

    const Instant after = now();
    // Much more than it meant to wait means that this process was stopped, which no peer caused.
    const Duration passed = std::min(after - std::exchange(before, after), 20 * between_signals);
    for (PeerQueue& queue : queues_) watch(queue, passed);
    seconds -= Seconds(passed).count();
    with_gil_ -= std::min(with_gil_, passed);
    until_signals -= passed;
    if (until_signals > Duration::zero()) continue;
    until_signals = between_signals;
    // Only the main thread runs handlers, so no other waits for the GIL.
    if (syscall(SYS_gettid) == getpid()) run_signal_handlers();
  }
}

// Does about a chunk's worth with this thread. False if the next job needs the Jetty.
bool Executor::copy_some(PeerQueue& queue) {
  for (std::uint64_t work = 0; queue.has_unstarted() && work < Lease::chunk;) {
    if (skip_if_doomed(queue)) continue;
    const Job& job = queue.jobs[queue.next];
    if (!job.binding->remote.lease || queue.device.injector().active() ||
        !(job.is_accelerated() ? accelerate_run(queue, work) : copy_run(queue, work))) {
      queue.copied = 0;
      return false;
    }
  }
  return true;
}

// Does the next jobs that share a segment, or a chunk of a long one, and adds the cost to `work`.
bool Executor::copy_run(PeerQueue& queue, std::uint64_t& work) {
  const Job& first = queue.jobs[queue.next];
  const Binding& binding = *first.binding;
  const auto copy = [&] {
    return binding.remote.lease->copy_many(binding.plan.opcode == Opcode::write, copies_, bytes_);
  };
  std::size_t end = queue.next;
  std::uint64_t size = 0;
  copies_.clear();
  copies_.reserve(std::min(Lease::max_copies, queue.jobs.size()));
  if (is_atomic(binding.plan.opcode)) {
    if (!run_atomic(first)) return false;
    size = queue.jobs[end++].length;
  } else if (first.length > Lease::chunk) {
    const Plan::Piece& piece = first.pieces.front();
    const std::uint64_t length = std::min(Lease::chunk, piece.length - queue.copied);
    copies_.push_back(
        {piece.local + queue.copied, binding.remote.address + piece.offset + queue.copied, length});
    if (!copy()) return false;
    work += length;
    queue.copied += length;
    if (queue.copied < piece.length) return true;
    queue.copied = 0;
    size = queue.jobs[end++].length;
  } else {
    for (; end < queue.jobs.size(); ++end) {
      const Job& job = queue.jobs[end];
      if (job.binding != &binding || job.is_accelerated() || size + job.length > Lease::chunk ||
          copies_.size() + job.pieces.size() > Lease::max_copies) {
        break;
      }
      for (const Plan::Piece& piece : job.pieces) {
        copies_.push_back({piece.local, binding.remote.address + piece.offset, piece.length});
      }
      size += job.length;
    }
    if (!copy()) return false;
  }
  work += size + (end - queue.next) * mapped_overhead;
  queue.direct_requests += end - queue.next;
  queue.direct_bytes += size;
  queue.next = end;
  return true;
}

// The same for the next jobs that an accelerator can do together, whatever their segments.
bool Executor::accelerate_run(PeerQueue& queue, std::uint64_t& work) {
  const Opcode opcode = queue.jobs[queue.next].binding->plan.opcode;
  DmaRun run(opcode == Opcode::write);
  std::size_t end = queue.next;
  std::uint64_t copied = queue.copied;
  std::uint64_t size = 0;
  for (; end < queue.jobs.size() && end - queue.next < DmaRun::max_pieces; ++end) {
    const Job& job = queue.jobs[end];
    const Remote& remote = job.binding->remote;
    // Only a job of one piece is long enough to be cut.
    const std::uint64_t length = std::min(job.length - copied, DmaRun::max_bytes);
    const auto add = [&](const Plan::Piece& piece) {
      return run.add(*remote.lease, {piece.local + copied, remote.address + piece.offset + copied,
                                     std::min(piece.length, length)});
    };
    if (!job.is_accelerated() || job.binding->plan.opcode != opcode || job.binding->fault ||
        size + length > DmaRun::max_bytes || !std::ranges::all_of(job.pieces, add)) {
      break;
    }
    size += length;
    copied += length;
    if (copied < job.length) break;
    copied = 0;
  }
  if ((end == queue.next && size == 0) || !run.finish()) return false;
  work += Lease::chunk;
  queue.direct_requests += end - queue.next;
  queue.direct_bytes += size;
  queue.next = end;
  queue.copied = copied;
  return true;
}

bool Executor::run_atomic(const Job& job) {
  const Binding& binding = *job.binding;
  const Plan::Piece& piece = job.pieces.front();
  return !binding.plan.is_question() &&
         binding.remote.lease->atomic(binding.plan.opcode, AtomicFunction{binding.plan.function},
                                      binding.remote.address + piece.offset, piece.length,
                                      piece.local,
                                      piece.local + 2 * piece.length) == Lease::Outcome::done;
}

void Executor::post_some(PeerQueue& queue) const {
  Device& device = queue.device;
  const bool ordered = ordered_ && queue.jobs.size() > 1;
  Guard guard = device.lock();
  // ROL keeps to one channel. Where there are several, ROI spreads over them.
  const Mode mode = ordered || device.driver().channels() == 1 ? Mode::rol : Mode::roi;
  if (!queue.jetty) queue.jetty = take_jetty(device, mode);
  while (queue.has_unstarted() && queue.has_room()) {
    if (skip_if_doomed(queue)) continue;
    Job& job = queue.jobs[queue.next];
    job.in_flight = true;
    const Remote& remote = job.binding->remote;
    const Plan& plan = job.binding->plan;
    const Plan::Piece& first = job.pieces.front();
    Work& work = *queue.jetty->prepare();
    work.target = remote.target;
    work.header = {.opcode = plan.opcode,
                   .order = ordered ? Order::strong : Order::none,
                   .has_token = true,
                   .token_id = remote.id,
                   .token_value = remote.token_value,
                   .address = remote.address + first.offset};
    work.length = job.length;
    if (is_atomic(plan.opcode)) {
      work.header.function = plan.function;
      work.header.has_function = plan.opcode == Opcode::atomic_load;
      work.own = Bytes(ByteView(first.local, (plan.parts() - 1) * first.length));
      work.local = Buffers(first.local + work.own.size(), first.length);
      work.is_harmless = plan.is_harmless;
    } else {
      for (const Plan::Piece& piece : job.pieces) work.local.append(piece.local, piece.length);
    }
    work.tag = ++queue.next;
    ++queue.in_flight;
    queue.bytes_in_flight += job.length;
    queue.jetty->post(work);
  }
  queue.jetty->ring(guard);
}

std::shared_ptr<Jetty> Executor::take_jetty(Device& device, Mode mode) {
  auto& spare = device.spare_jetties();
  const auto found =
      std::ranges::find(spare, mode, [](const auto& jetty) { return jetty->options().mode; });
  if (found == spare.end()) {
    const Jetty::Options options{.id = device.fresh_id(), .depth = depth, .mode = mode};
    return make_fork_safe<Jetty>(device, options, make_fork_safe<CompletionQueue>(device, depth));
  }
  std::shared_ptr<Jetty> jetty = std::move(*found);
  spare.erase(found);
  return jetty;
}

void Executor::collect(PeerQueue& queue) {
  const Guard guard = queue.device.lock();
  for (Completion done; queue.jetty->completions().take({&done, 1}) != 0; --queue.in_flight) {
    Job& job = queue.jobs[done.tag - 1];
    job.in_flight = false;
    queue.silent_for = {};
    queue.bytes_in_flight -= job.length;
    if (done.status == Status::success) continue;
    const Fault fault{done, job.pieces.front().offset, job.length};
    if (done.status == Status::peer_lost && !queue.lost) queue.lost = fault;
    fail(job, fault);
  }
}

// Cancels the requests to a peer that has been silent for too long.
void Executor::watch(PeerQueue& queue, Duration passed) const {
  queue.silent_for += std::min(passed, 2 * between_signals);
  if (queue.in_flight == 0 || queue.silent_for < max_silence_) return;
  collect(queue);
  Guard guard = queue.device.lock();
  // A long request makes progress that no completion shows.
  const Instant now = queue.device.driver().now();
  queue.silent_for = std::min(queue.silent_for, queue.jetty->silence(now).value_or(never));
  if (queue.silent_for < max_silence_) return;

  queue.jetty->close(guard);
  queue.in_flight = 0;
  queue.lost = {{.tag = 1, .status = Status::peer_lost, .loss = Loss::overdue}};
  for (const Job& job : queue.jobs) {
    if (job.in_flight) fail(job, {queue.lost->completion, job.pieces.front().offset, job.length});
  }
}

// Nothing more is started on a target that has failed, or toward a peer that is lost, where each
// further request would wait through the same silence.
bool Executor::skip_if_doomed(PeerQueue& queue) {
  const Job& job = queue.jobs[queue.next];
  const std::optional<Fault>& cause = job.binding->fault ? job.binding->fault : queue.lost;
  if (!cause) return false;
  fail(job, {cause->completion, job.pieces.front().offset, job.length});
  ++queue.next;
  return true;
}

void Executor::fail(const Job& job, const Fault& fault) {
  Binding& binding = *job.binding;
  if (!binding.fault) {
    binding.fault = fault;
    // The fault may be that of another step's request to the same peer.
    binding.fault->completion.opcode = binding.plan.opcode;
  }
  for (const Plan::Piece& piece : job.pieces) binding.failed.push_back(&piece);
}

// Drives one device. The others have their own threads, but only this one can refill their queues.
void Executor::wait(Duration longest) {
  const auto busy = std::ranges::find_if(queues_, &PeerQueue::in_flight);
  if (busy == queues_.end()) return;
  Device& device = busy->device;
  for (const PeerQueue& queue : queues_) {
    if (&queue.device != &device && queue.has_unstarted()) {
      longest = std::min<Duration>(longest, 200us);
    }
  }
  const auto is_ready = [&](const PeerQueue& queue) {
    return &queue.device == &device && queue.is_ready();
  };
  Guard guard = device.lock();
  device.wait(
      guard, [&] { return std::ranges::any_of(queues_, is_ready); },
      device.driver().now() + longest);
}

bool Executor::has_failed_locally() const {
  return std::ranges::any_of(bindings_, [](const Binding& binding) {
    return binding.fault && binding.fault->completion.status == Status::local_access;
  });
}

void Executor::next_round() {
  for (PeerQueue& queue : queues_) {
    queue.jobs.clear();
    queue.next = 0;
    queue.silent_for = {};
  }
  bindings_.clear();
  steps_ = bytes_ = work_ = 0;
}

std::vector<PlanFailure> Executor::failures() {
  std::vector<PlanFailure> all;
  for (Binding& binding : bindings_) {
    if (!binding.fault) continue;
    hold_gil();
    Plan failed = binding.plan.blank();
    for (const Plan::Piece* piece : binding.failed) {
      const auto given = given_pieces_.find(piece);
      failed.pieces.push_back(given != given_pieces_.end() ? given->second : *piece);
    }
    all.emplace_back(binding.step, binding.target, explain(binding, *binding.fault),
                     std::move(failed));
  }
  return all;
}

}  // namespace softub::python
