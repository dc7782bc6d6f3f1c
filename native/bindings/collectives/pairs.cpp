// The threads that wait for sends and receives.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <condition_variable>

#include "bindings/collectives/matcher.hpp"

namespace softub::python {
namespace {

void init_pair_request(PairRequest* self, bool sends, nb::handle memory, std::string_view type,
                       std::optional<std::uint8_t> peer, std::int64_t tag) {
  if (sends && !peer) throw nb::value_error("a send needs a rank");
  new (self) PairRequest{.pin = Pin::take(memory, !sends),
                         .sends = sends,
                         .peer = peer ? *peer : PairRequest::any,
                         .tag = tag};
  type.copy(self->type.data(), self->type.size());
}

// Any number of threads may wait. One of them watches the rings, and advances every request.
class Pairs {
 public:
  Pairs(const DeviceHandle& device, const Buffer& inbox, const InboxImports& imports,
        std::uint64_t ring, std::uint32_t words)
      : rings_(device, inbox, imports, ring, std::uint64_t{words} * 8), matcher_(rings_, words) {}

  // The caller keeps the request alive until it has an outcome. See Matcher::start.
  void start(PairRequest& request, std::uint32_t most, std::uint32_t most_abandoned) {
    const Guard guard = lock();
    check_open();
    rings_.refresh();
    // An answer that has come may make room.
    matcher_.advance();
    matcher_.start(request, most, most_abandoned);
    matcher_.advance();
    on_change();
    if (is_dormant_) signals_->needed.notify_one();
  }

  // Returns whether it has an outcome.
  bool wait(const PairRequest& request, double seconds) {
    const auto is_over = [&] { return request.outcome != PairRequest::Outcome::pending; };
    const auto attend = [&](Duration longest, bool may_follow) {
      Guard guard = lock();
      if (is_awaited_ && !may_follow) return is_over();
      ++waiters_;
      ++waits_;
      const auto leave = [](std::uint32_t* waiters) { --*waiters; };
      const std::unique_ptr<std::uint32_t, decltype(leave)> waiting(&waiters_, leave);
      if (is_serving_) rings_.poke();
      drive(guard, is_over, longest);
      return is_over();
    };
    const auto longest = std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
    // A busy thread would take 5 ms to give the GIL back.
    if (is_over() ||
        (request.pin.size() < long_copy && attend(std::min<Duration>(longest, 200us), false))) {
      return true;
    }
    const ReleaseGil unlocked;
    return attend(longest, true);
  }

  // Advances the requests that nobody waits for, until there have been none for `idle` seconds.
  void serve(double idle) {
    const ReleaseGil unlocked;
    Guard guard = lock();
    for (std::uint32_t quiet = 0; !closed_;) {
      // Most are waited for at once, and that thread is not to find another in its way.
      const std::uint64_t waits = waits_;
      signals_->needed.wait_for(guard, nap);
      const auto is_needless = [&] { return closed_ || waiters_ != 0 || !matcher_.is_busy(); };
      quiet = waits == waits_ && !matcher_.is_busy() ? quiet + 1 : 0;
      if (waits == waits_ && !is_needless()) {
        is_serving_ = true;
        drive(guard, is_needless, never);
        is_serving_ = false;
      } else if (quiet >= naps_before_sleep) {
        is_dormant_ = true;
        const bool is_needed =
            signals_->needed.wait_for(guard, std::chrono::duration<double>(idle),
                                      [&] { return closed_ || matcher_.is_busy(); });
        is_dormant_ = false;
        if (!is_needed) return;
      } else if (waiters_ != 0 && waits == waits_) {
        signals_->changed.wait_for(guard, 20 * nap);
      }
    }
  }

  void cancel(PairRequest& request) {
    const Guard guard = lock();
    matcher_.cancel(request);
    on_change();
  }

  bool is_busy() {
    const Guard guard = lock();
    return !closed_ && matcher_.is_busy();
  }

  std::uint32_t abandoned(std::uint32_t peer) {
    const Guard guard = lock();
    return matcher_.abandoned(peer);
  }

  ErrorObject fault(std::uint32_t peer, nb::handle import) {
    Guard guard = lock();
    const Completion fault = rings_.fault(peer % rings_.size()).value_or(Completion{});
    guard.unlock();
    return error_of(fault, import);
  }

  // Cancels every request.
  void close() {
    const Guard guard = lock();
    closed_ = true;
    matcher_.cancel_all();
    rings_.close();
    on_change();
    signals_->needed.notify_all();
  }

 private:
  struct Signals {
    std::condition_variable_any changed;
    std::condition_variable_any needed;
  };
  static constexpr auto nap = 500us;
  static constexpr std::uint32_t naps_before_sleep = 16;

  // Nothing takes the GIL while it has this.
  Guard lock() {
    if (rings_.device().inherited()) rings_.device().check_open();
    return Guard(mutex_);
  }

  void check_open() const {
    if (closed_) throw Error(Error::closed, "the group is closed");
  }

  void on_change() {
    if (is_awaited_) rings_.poke();
    signals_->changed.notify_all();
  }

  // Makes one attempt at least.
  template <typename Done>
  void drive(Guard& guard, Done done, Duration longest) {
    const Instant until = monotonic_now() + longest;
    while (!done()) {
      check_open();
      if (is_awaited_) {
        const Duration left = until - monotonic_now();
        if (left <= Duration::zero()) return;
        signals_->changed.wait_for(guard, std::chrono::ceil<std::chrono::nanoseconds>(left));
        continue;
      }
      Rings::Seen seen = rings_.refresh();
      const bool moved = matcher_.advance();
      if (moved) signals_->changed.notify_all();
      const Instant now = monotonic_now();
      if (done() || until <= now) return;
      if (moved) {
        probed_at_ = now;
        guard.unlock();
        mutex_.let_others_in();
        guard.lock();
        continue;
      }
      if (now - probed_at_ >= Rings::tick) {
        probed_at_ = now;
        matcher_.probe();
      }
      seen.uses_packets = rings_.uses_packets();
      await(guard, seen, std::min(until - now, Rings::tick));
    }
  }

  void await(Guard& guard, const Rings::Seen& seen, Duration longest) {
    const auto come_back = [&](Guard*) {
      guard.lock();
      is_awaited_ = false;
      signals_->changed.notify_all();
    };
    is_awaited_ = true;
    guard.unlock();
    const std::unique_ptr<Guard, decltype(come_back)> away(&guard, come_back);
    rings_.await(seen, longest);
  }

  DeviceMutex mutex_;
  std::shared_ptr<Signals> signals_ = make_fork_safe<Signals>();
  Rings rings_;
  Matcher matcher_;
  Instant probed_at_ = monotonic_now();
  std::uint32_t waiters_ = 0;
  std::uint64_t waits_ = 0;
  // Some thread is in Rings::await.
  bool is_awaited_ = false;
  // What the thread in serve() is doing.
  bool is_serving_ = false;
  bool is_dormant_ = false;
  bool closed_ = false;
};

}  // namespace

void bind_pairs(nb::module_& m) {
  nb::class_<PairRequest>(m, "PairRequest")
      .def("__init__", init_pair_request, "sends"_a, "memory"_a, "type"_a, "peer"_a.none(), "tag"_a)
      .def_prop_ro("outcome",
                   [](const PairRequest& self) { return static_cast<int>(self.outcome.load()); })
      .def_prop_ro("steps", [](const PairRequest& self) { return self.steps.load(); })
      .def_ro("sends", &PairRequest::sends)
      .def_ro("peer", &PairRequest::peer)
      .def_ro("tag", &PairRequest::tag)
      .def_prop_ro("other",
                   [](const PairRequest& self) {
                     const PairRequest::Type& type = self.other_type;
                     return std::pair(self.other_size,
                                      nb::bytes(type.data(), strnlen(type.data(), type.size())));
                   })
      .def("release", [](PairRequest& self) {
        if (self.outcome != PairRequest::Outcome::pending) self.pin = {};
      });
  nb::class_<Pairs>(m, "RankPairs")
      .def(nb::init<const DeviceHandle&, const Buffer&, const InboxImports&, std::uint64_t,
                    std::uint32_t>(),
           "device"_a, "inbox"_a, "imports"_a, "ring"_a, "words"_a)
      .def("start", &Pairs::start)
      .def("wait", &Pairs::wait)
      .def("serve", &Pairs::serve)
      .def("cancel", &Pairs::cancel)
      .def("is_busy", &Pairs::is_busy)
      .def("abandoned", &Pairs::abandoned)
      .def("fault", &Pairs::fault)
      .def("close", &Pairs::close);
}

}  // namespace softub::python
