// Runs a group's collectives in order: on the caller's thread, or for it while it does other work.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <sys/syscall.h>

#include <condition_variable>
#include <deque>

#include "bindings/collectives/collective.hpp"
#include "bindings/gil.hpp"

namespace softub::python {
namespace {

Pin pin_unless_none(nb::handle buffer, bool writable) {
  return buffer.is_none() ? Pin() : Pin::take(buffer, writable);
}

// A collective with its buffers. It is made and destroyed with the GIL.
struct CollectiveCall {
  CollectiveCall(const Program& program, nb::handle given_out, nb::handle given_data,
                 std::optional<double> timeout)
      : out(pin_unless_none(given_out, true)),
        data(pin_unless_none(given_data, false)),
        collective(program, {out.data(), out.size()}, {data.data(), data.size()},
                   timeout.value_or(INFINITY)) {}

  Pin out;
  Pin data;
  Collective collective;
  // Of one that was started.
  std::atomic<bool> done{false};
};

class Communicator {
 public:
  using Outcome = Collective::Outcome;

  Communicator(const DeviceHandle& device, const Buffer& inbox, const InboxImports& imports,
               std::uint64_t ring)
      : rings_(device, inbox, imports, ring, 0) {}

  // Ahead of any that were started. Returns the outcome.
  int run(const Program& program, nb::handle out, nb::handle data, std::optional<double> timeout) {
    CollectiveCall call(program, out, data, timeout);
    // A busy thread would take 5 ms to give the GIL back.
    Outcome outcome = call.collective.is_brief() ? advance(call, 200us) : Outcome::running;
    if (outcome == Outcome::running) {
      const ReleaseGil unlocked;
      outcome = complete(call);
    }
    return static_cast<int>(outcome);
  }

  // The caller keeps the call and its program alive until it is done.
  void start(CollectiveCall& call) {
    rings_.device().check_open();
    {
      const std::lock_guard lock(queue_->mutex);
      queue_->calls.push_back(&call);
    }
    queue_->started.notify_one();
  }

  // Runs the calls that are started, until there has been none for `idle` seconds. If one does not
  // simply succeed, it returns that outcome, and leaves the call for finish().
  int serve(double idle) {
    const ReleaseGil unlocked;
    for (;; finish()) {
      std::unique_lock lock(queue_->mutex);
      queue_->started.wait_for(lock, std::chrono::duration<double>(idle),
                               [&] { return !queue_->calls.empty() || closed_; });
      if (queue_->calls.empty()) return 0;
      CollectiveCall& call = *queue_->calls.front();
      lock.unlock();
      const Outcome outcome = complete(call);
      if (outcome != Outcome::done) return static_cast<int>(outcome);
    }
  }

  void finish() {
    {
      const std::lock_guard lock(queue_->mutex);
      if (queue_->calls.empty()) return;
      queue_->calls.front()->done = true;
      queue_->calls.pop_front();
    }
    queue_->finished.notify_all();
  }

  bool wait(const CollectiveCall& call, double seconds) {
    if (rings_.device().inherited()) rings_.device().check_open();
    const ReleaseGil unlocked;
    std::unique_lock lock(queue_->mutex);
    return queue_->finished.wait_for(lock, std::chrono::duration<double>(seconds),
                                     [&] { return call.done.load(); });
  }

  // Of the last call that failed.
  std::uint32_t culprit() const { return culprit_; }
  ErrorObject fault(nb::handle import) const {
    return error_of(rings_.fault(culprit_).value_or(Completion{}), import);
  }
  std::tuple<std::uint64_t, nb::bytes> note() const {
    const std::string text = rings_.note(culprit_);
    return {rings_.heard(culprit_).ended, nb::bytes(text.data(), text.size())};
  }

  // Tells the other ranks why this one ends the group, and waits a while for that to arrive.
  void abort(std::uint64_t kind, const nb::bytes& why, double seconds) {
    rings_.device().check_open();
    const ByteView text = view_of(why);
    const ReleaseGil unlocked;
    aborted_ = true;
    rings_.poke();
    const std::lock_guard lock(running_);
    if (closed_) return;
    rings_.leave_note(kind, text);
    const auto is_settled = [&](auto to) { return rings_.fault(to) || rings_.is_delivered(to); };
    while (seconds > 0 && !closed_) {
      Rings::Seen seen = rings_.refresh();
      rings_.flush();
      if (std::ranges::all_of(rings_.others(), is_settled)) return;
      seen.uses_packets = rings_.uses_packets();
      seconds -= std::chrono::duration<double>(rings_.await(seen, Rings::tick)).count();
    }
  }

  // Once it returns, no call touches its buffers.
  void close() {
    if (rings_.device().inherited()) return;
    const ReleaseGil unlocked;
    {
      const std::lock_guard lock(queue_->mutex);
      closed_ = true;
    }
    queue_->started.notify_all();
    rings_.poke();
    const std::lock_guard lock(running_);
    rings_.close();
    scratch_ = {};
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable started;
    std::condition_variable finished;
    std::deque<CollectiveCall*> calls;
  };

  void check_open() const {
    if (closed_ || aborted_) throw Error(Error::closed, "the group is closed");
  }

  // Without the GIL.
  Outcome complete(CollectiveCall& call) {
    for (;;) {
      const Outcome outcome = advance(call, Rings::tick);
      if (outcome != Outcome::running) return outcome;
      // Only the main thread runs handlers, so no other waits for the GIL.
      if (syscall(SYS_gettid) == getpid()) run_signal_handlers();
    }
  }

  Outcome advance(CollectiveCall& call, Duration longest) {
    Device& device = rings_.device();
    if (device.inherited()) device.check_open();
    // Also before the lock, for which another thread may be waiting.
    check_open();
    const std::lock_guard lock(running_);
    check_open();
    const auto leave = [](Rings* rings) { rings->attend(false); };
    const std::unique_ptr<Rings, decltype(leave)> attending(&rings_, leave);
    rings_.attend(rings_.uses_packets());
    const Outcome outcome = call.collective.advance(rings_, scratch_, calls_, longest);
    culprit_ = call.collective.culprit();
    return outcome;
  }

  // Guards the rings and what follows them. Nothing takes the GIL while it has this.
  std::mutex running_;
  Rings rings_;
  std::vector<std::byte> scratch_;
  std::uint64_t calls_ = 0;
  std::uint32_t culprit_ = 0;

  std::atomic<bool> aborted_{false};
  std::atomic<bool> closed_{false};
  std::shared_ptr<Queue> queue_ = make_fork_safe<Queue>();
};

}  // namespace

void bind_communicator(nb::module_& m) {
  m.def("inbox_size", Rings::inbox_size, "ranks"_a, "ring"_a, "extra"_a = 0);
  nb::class_<Program>(m, "Program")
      .def(nb::init<const std::vector<Program::GivenLoop>&, std::uint64_t, std::uint64_t,
                    std::uint8_t, std::uint16_t>(),
           "loops"_a, "digest"_a, "balance"_a, "code"_a, "divisor"_a);
  nb::class_<CollectiveCall>(m, "CollectiveCall")
      .def(nb::init<const Program&, nb::handle, nb::handle, std::optional<double>>(), "program"_a,
           "out"_a.none(), "data"_a.none(), "timeout"_a.none())
      .def_prop_ro("done", [](const CollectiveCall& self) { return self.done.load(); });
  nb::class_<Communicator>(m, "Communicator")
      .def(nb::init<const DeviceHandle&, const Buffer&, const InboxImports&, std::uint64_t>(),
           "device"_a, "inbox"_a, "imports"_a, "ring"_a)
      .def("run", &Communicator::run, "program"_a, "out"_a.none(), "data"_a.none(),
           "timeout"_a.none())
      .def("start", &Communicator::start)
      .def("serve", &Communicator::serve)
      .def("finish", &Communicator::finish)
      .def("wait", &Communicator::wait)
      .def("fault", &Communicator::fault)
      .def("note", &Communicator::note)
      .def("abort", &Communicator::abort)
      .def("close", &Communicator::close)
      .def_prop_ro("culprit", &Communicator::culprit);
}

}  // namespace softub::python
