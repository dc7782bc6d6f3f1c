// Runs plans against imported segments, with one release of the GIL.
#pragma once

#include <cmath>
#include <deque>
#include <list>

#include "bindings/plan.hpp"
#include "device/direct/lease.hpp"
#include "device/queues/jetty.hpp"

namespace softub::python {

// The import behind each target of a plan. Pieces for any other target are left out.
using PlanImports = std::map<std::uint32_t, nb::pointer_and_handle<Remote>>;
using PlanStep = std::pair<const Plan*, PlanImports>;
// A step, a target, the Completion of its first failure, and its pieces that did not succeed.
using PlanFailure = std::tuple<std::size_t, std::uint32_t, CompletionObject, Plan>;

[[noreturn]] void raise_exception(const nb::object& error);
void refuse_overlap(const Plan& plan, const PlanImports& imports);

// One call. It is made and destroyed with the GIL, and once it is destroyed no buffer is
// touched and no request takes effect. Once it has let go of the GIL it takes that back only where
// it must, so a call of several rounds waits for a busy interpreter once.
class Executor {
 public:
  // With `ordered`, the requests to each peer take effect in turn.
  // The pieces for a peer that makes no progress for `max_silence` seconds fail.
  // It keeps the GIL through short waits, up to `with_gil` in all.
  explicit Executor(bool ordered, double max_silence = INFINITY, Duration with_gil = {})
      : ordered_(ordered), max_silence_(max_silence), with_gil_(with_gil) {}
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() { finish(); }

  // Queues a plan's pieces, or throws for the first that the tickets do not allow.
  void add(const Plan& plan, const PlanImports& imports);
  // False if some are unfinished after `seconds`, from which it takes those that it has used.
  bool run(double& seconds);
  // Of this round. It takes the GIL if there are any.
  std::vector<PlanFailure> failures();
  // Forgets the plans that have run, so that more can be added.
  void next_round();
  void hold_gil() { unlocked_.reset(); }
  // Whether a request of this round has failed for a cause at this end.
  bool has_failed_locally() const;
  // Does what destroying it does.
  void finish();

 private:
  // What a peer has in flight. Each of those requests must fail before a failure is reported.
  static constexpr std::uint32_t depth = 4096;
  static constexpr std::uint64_t max_bytes_in_flight = 64 << 20;
  static constexpr std::size_t max_spare_jetties = 16;
  // Pieces that follow each other in a segment travel as one request, up to these limits.
  static constexpr std::size_t max_gathered = 64;
  static constexpr std::uint64_t max_gathered_bytes = 64 << 10;
  // What a piece costs beyond its bytes, in bytes copied, when it is mapped and when it is not.
  static constexpr std::uint64_t mapped_overhead = 128;
  static constexpr std::uint64_t syscall_overhead = 2048;
  // Less work than this keeps the GIL, which a busy thread would take 5 ms to give back.
  static constexpr std::uint64_t brief = 2 << 20;
  static constexpr std::uint64_t brief_on_wire = 128 << 10;
  static constexpr Duration between_signals = 50ms;

  using Seconds = std::chrono::duration<double>;
  struct PeerQueue;
  struct Fault {
    Completion completion;
    std::uint64_t offset = 0;
    std::uint64_t length = 0;
  };
  // One target of one step.
  struct Binding {
    const Plan& plan;
    std::size_t step;
    std::uint32_t target;
    // The caller keeps it alive.
    nb::handle import;
    // A copy, since another thread may close the import.
    Remote remote;
    PeerQueue& queue;
    std::optional<Fault> fault;
    std::vector<const Plan::Piece*> failed;
  };
  struct Job {
    bool is_accelerated() const {
      const Lease* lease = binding->remote.lease.get();
      return lease != nullptr && lease->is_accelerated(pieces.front().local);
    }

    Binding* binding;
    std::span<const Plan::Piece> pieces;
    std::uint64_t length;
    bool in_flight = false;
  };
  // The work for one peer. It has a Jetty to itself, so a silent peer holds up no other.
  struct PeerQueue {
    bool has_unstarted() const { return next < jobs.size(); }
    // Two always fit, so that one long request does not leave the wire idle when it ends.
    bool has_room() const {
      return in_flight < 2 || (in_flight < depth && bytes_in_flight < max_bytes_in_flight);
    }
    // Whether enough have completed to be worth collecting.
    bool is_ready() const {
      return in_flight != 0 &&
             jetty->completions().size() >= (has_unstarted() ? (in_flight + 1) / 2 : in_flight);
    }

    Device& device;
    Eid peer;
    std::shared_ptr<Device> keeps_device;
    std::vector<Job> jobs;
    std::size_t next = 0;
    // The bytes of the next job that have been copied.
    std::uint64_t copied = 0;
    std::shared_ptr<Jetty> jetty;
    std::uint32_t in_flight = 0;
    std::uint64_t bytes_in_flight = 0;
    Duration silent_for{};
    std::optional<Fault> lost;
    // Of the accelerator that its device was last prepared for.
    std::uint32_t prepared_tag = 0;
    // What went around the Jetty, which counts the rest.
    std::uint64_t direct_requests = 0;
    std::uint64_t direct_bytes = 0;
  };

  const Plan::Piece* lend(const Plan::Piece& given, ByteSpan local, bool writable);
  PeerQueue& queue_for(const Remote& remote);
  void check(const Binding& binding, const Plan::Piece& piece);
  nb::object explain(const Binding& binding, const Fault& fault);

  bool copy_some(PeerQueue& queue);
  bool copy_run(PeerQueue& queue, std::uint64_t& work);
  static bool accelerate_run(PeerQueue& queue, std::uint64_t& work);
  static bool run_atomic(const Job& job);
  void post_some(PeerQueue& queue) const;
  static std::shared_ptr<Jetty> take_jetty(Device& device, Mode mode);
  static void collect(PeerQueue& queue);
  void watch(PeerQueue& queue, Duration passed) const;
  static bool skip_if_doomed(PeerQueue& queue);
  static void fail(const Job& job, const Fault& fault);
  void wait(Duration longest);

  const bool ordered_;
  const Seconds max_silence_;
  Duration with_gil_;
  std::optional<ReleaseGil> unlocked_;
  std::size_t steps_ = 0;
  std::uint64_t bytes_ = 0;
  std::uint64_t work_ = 0;
  std::list<Binding> bindings_;
  std::list<PeerQueue> queues_;
  // The pieces whose buffers are in windows, as they are run, and as they were given.
  std::deque<Plan::Piece> lent_pieces_;
  std::map<const Plan::Piece*, Plan::Piece> given_pieces_;
  std::vector<std::shared_ptr<void>> loans_;
  std::vector<Lease::Piece> copies_;
  std::vector<StreamOrder*> after_streams_;
};

}  // namespace softub::python
