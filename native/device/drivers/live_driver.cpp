#include "device/drivers/live_driver.hpp"

#include <algorithm>
#include <cstdio>

namespace softub {
namespace {

constexpr Duration socket_check_interval = 50us;
// A caller that has been away this long is not about to come back.
constexpr Duration caller_gap = 30us;
constexpr Duration shortest_nap = 100us;
constexpr Duration longest_nap = 1ms;

class Counted {
 public:
  explicit Counted(std::uint32_t& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::uint32_t& count_;
};

}  // namespace

LiveDriver::LiveDriver(Device& device, const Settings& settings)
    : device_(device),
      control_(std::in_place, device, settings),
      polled_idle_since_(monotonic_now()),
      last_socket_check_(monotonic_now()) {}

void LiveDriver::start() {
  thread_ = start_thread("softub", [this] { control(); });
}

bool LiveDriver::progress(Guard& guard, Instant now) {
  if (stopped()) return false;
  bool worked = receive(now);
  if (now - last_socket_check_ >= socket_check_interval) check_sockets(now);
  device_.endpoint().tick(now);
  worked = transmit(now) || worked;
  // The ack or the death that a fence waits for completes nothing.
  if (device_.is_fencing()) notify();
  if (!device_.tasks().run(guard, now)) return worked;
  if (!stopped()) transmit(monotonic_now());
  return true;
}

void LiveDriver::check_sockets(Instant now) {
  last_socket_check_ = now;
  serve_sockets(now);
  // A peer rings once for each sleep, and a caller may just have taken the sleeper's doorbell.
  if (controller_sleeps() && !fall_asleep()) wake_controller();
}

Deadline LiveDriver::next_deadline() const {
  if (device_.tasks().has_runnable()) return monotonic_now();
  return earliest(earliest(device_.endpoint().deadline(), device_.tasks().deadline()),
                  io_deadline());
}

void LiveDriver::poll(Guard& guard) {
  Instant now = monotonic_now();
  bool worked = false;
  {
    // A long copy lets go of the lock, and must not look like the caller's absence.
    const Counted spinning(spinning_callers_);
    worked = progress(guard, now);
  }
  if (worked) now = monotonic_now();
  leave(now, worked);
  spinner_.relax(guard, now, now - polled_idle_since_);
}

void LiveDriver::leave(Instant now, bool worked) {
  if (worked) polled_idle_since_ = now;
  last_caller_ = now;
  keep_controller_informed();
}

// It must not sleep through what a caller leaves to do.
void LiveDriver::keep_controller_informed() {
  if (controller_ != Controller::asleep || stopped()) return;
  const Deadline needed = next_deadline();
  if (needed && (!controller_wakes_at_ || *needed < *controller_wakes_at_)) wake_controller();
}

bool LiveDriver::wait(Guard& guard, const std::function<bool()>& done, Instant deadline) {
  if (done()) return true;
  Instant now = monotonic_now();
  bool finished = false;
  {
    const Counted spinning(spinning_callers_);
    for (Instant idle_since = now;;) {
      const bool worked = progress(guard, now);
      finished = done();
      now = monotonic_now();
      if (worked) idle_since = now;
      if (finished || deadline <= now || !spinner_.may_spin(now - idle_since, attendants_ != 0))
        break;
      spinner_.relax(guard, now, now - idle_since);
      now = monotonic_now();
    }
  }
  leave(now, false);
  if (finished || deadline <= now) return finished;

  hand_over();
  const Counted sleeping(sleeping_callers_);
  return changed_.wait_for(guard, std::chrono::ceil<std::chrono::nanoseconds>(deadline - now),
                           done);
}

void LiveDriver::hand_over() {
  last_caller_.reset();
  if (controller_ == Controller::napping && spinning_callers_ == 0) wake_controller();
  keep_controller_informed();
}

void LiveDriver::notify() {
  if (sleeping_callers_ != 0) changed_.notify_all();
}

void LiveDriver::wake_controller() {
  controller_ = Controller::awake;
  if (wake_) wake_->set();
}

// There is no caller to throw to. What was half done cannot be finished, so the port goes down:
// requests then fail at both ends, and the program can still close its device.
template <typename Action>
void LiveDriver::or_fail(Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    if (std::exchange(device_.endpoint().plugged, false)) {
      std::fprintf(stderr, "softub: a device has failed and its port is down: %s\n", error.what());
    }
  }
}

void LiveDriver::control() {
  on_controller(true);
  Guard guard = device_.lock_anyway();
  Instant idle_since = monotonic_now();
  Duration nap = shortest_nap;
  while (!stopping_) {
    // Judged before the work, since a caller that shares this core cannot call during it.
    if (last_caller_ && monotonic_now() - *last_caller_ >= caller_gap) last_caller_.reset();
    bool worked = false;
    or_fail([&] { worked = progress(guard, monotonic_now()); });
    const Instant now = monotonic_now();
    control_->serve_if_due(now);
    if (worked) idle_since = now;
    // A closing device waits for its last acks.
    if (worked && device_.closed()) notify();

    if (spinning_callers_ != 0 || last_caller_ || (attendants_ != 0 && sleeping_callers_ == 0)) {
      rest(guard, Controller::napping, now + nap);
      nap = std::min(2 * nap, longest_nap);
    } else if (spinner_.may_spin(now - idle_since) &&
               (worked || !spinner_.is_crowded(now) || !awaits_bulk())) {
      nap = shortest_nap;
      spinner_.relax(guard, now, now - idle_since);
    } else {
      nap = shortest_nap;
      if (fall_asleep()) rest(guard, Controller::asleep, next_deadline());
      wake_up();
    }
  }
  on_controller(false);
}

void LiveDriver::rest(Guard& guard, Controller how, Deadline until) {
  if (stopping_) return;
  const std::array<int, 2> wires = how == Controller::asleep ? wire() : std::array{-1, -1};
  std::array<pollfd, 4 + ControlSocket::max_watched> fds{{{wake_->fd(), POLLIN, 0},
                                                          {sockets(), POLLIN, 0},
                                                          {wires[0], POLLIN, 0},
                                                          {wires[1], POLLIN, 0}}};
  const auto callers = std::span(fds).subspan(4, control_->watch(std::span(fds).subspan(4)));
  until = earliest(until, control_->deadline());
  controller_ = how;
  controller_wakes_at_ = until;
  guard.unlock();
  poll_until(std::span(fds).first(4 + callers.size()), until);
  if (fds[0].revents != 0) wake_->clear();
  guard.lock();
  controller_ = Controller::awake;
  if ((fds[2].revents | fds[3].revents) != 0) on_wire((fds[2].revents & POLLERR) != 0);
  if ((fds[1].revents | fds[3].revents) != 0) or_fail([&] { check_sockets(monotonic_now()); });
  if (std::ranges::any_of(callers, &pollfd::revents)) control_->serve(monotonic_now());
}

void LiveDriver::stop(Guard& guard) {
  const Instant now = monotonic_now();
  while (transmit(now)) {
  }
  stopping_ = true;
  wake_controller();
  guard.unlock();
  thread_.join();
  guard.lock();
  device_.endpoint().close_all(now);
  release(now);
  stall_guard_.reset();
  control_.reset();
  wake_.reset();
  notify();
}

}  // namespace softub
