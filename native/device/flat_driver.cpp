#include "device/flat_driver.hpp"

#include <poll.h>
#include <pthread.h>

#include <csignal>
#include <cstdio>
#include <system_error>

namespace softub {
namespace {

constexpr Duration socket_check_interval = 50us;
// A caller that has been away this long is not about to come back.
constexpr Duration caller_gap = 30us;
constexpr Duration shortest_nap = 100us;
constexpr Duration longest_nap = 1ms;
constexpr std::uint32_t posts_per_doorbell = 64;

}  // namespace

std::shared_ptr<Device> open_flat(const Settings& settings) {
  UdpSocket socket(settings.address);
  // The random bits keep a restarted process from being taken for the one before it.
  constexpr std::uint64_t prefix = 0x5542;  // "UB"
  const Eid eid{prefix << 48 | secure_random() >> 16, secure_random() << 48 | socket.address()};
  auto opened = make_fork_safe<Device>(eid, settings.profile, secure_random(), [&](Device& device) {
    return std::make_unique<FlatDriver>(device, settings, std::move(socket));
  });
  const Guard guard = opened->lock();
  opened->injector().add(settings.injection);
  return opened;
}

FlatDriver::Io::Io(Device& device, const Settings& settings, UdpSocket socket)
    : udp(std::move(socket), device.endpoint(), settings.faults),
      links(device.endpoint()),
      home(device, links, settings.path != PathKind::wire && !settings.faults.any()),
      user(device, links) {}

FlatDriver::FlatDriver(Device& device, const Settings& settings, UdpSocket socket)
    : device_(device), path_(settings.path), polled_idle_since_(now()), last_socket_check_(now()) {
  if (settings.faults.any()) wire_reason_ = "this device was opened with faults";
  if (path_ == PathKind::wire) wire_reason_ = "this device was opened with path='wire'";
  io_.emplace(device, settings, std::move(socket));

  // Signals belong to the program's own threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&before, restore);
  try {
    thread_ = std::thread([this] { control(); });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "starting the device's thread");
  }
  pthread_setname_np(thread_.native_handle(), "softub");
}

RouteLimits FlatDriver::limits(const Route& route) {
  return route.port == io_->udp.port() ? io_->udp.limits(route.address) : LinkSet::limits();
}

bool FlatDriver::resolve(Target& target) {
  if (target.link && target.link->state == UserLink::State::closed) target.loss = Loss::exited;
  if (!target.routes.empty() || target.loss != Loss::none) return true;

  using Reach = DirectUser::Reach;
  target.reason = wire_reason_ != nullptr ? wire_reason_ : target.reason;
  const Reach reach = wire_reason_ != nullptr ? Reach::unavailable : io_->user.resolve(target);
  if (reach == Reach::pending) return false;
  if (reach == Reach::direct) {
    target.path = PathKind::direct;
  } else if (reach == Reach::gone) {
    target.loss = Loss::exited;
  } else if (path_ == PathKind::direct) {
    target.loss = Loss::no_direct_path;
  } else {
    target.path = PathKind::wire;
    target.routes = {{io_->udp.port(), flat_address(target.eid)}};
    target.link.reset();
    wire_in_use_ = true;
  }
  if (!target.routes.empty()) target.mtu = limits(target.routes.front()).mtu;
  return true;
}

bool FlatDriver::progress(Guard& guard, Instant now) {
  if (!io_) return false;
  bool worked = io_->links.receive(now);
  if (wire_in_use_) worked = io_->udp.receive(now) || worked;
  if (now - last_socket_check_ >= socket_check_interval) serve_sockets(now);
  device_.endpoint().tick(now);
  worked = transmit(now) || worked;
  if (!device_.tasks().run(guard, now)) return worked;
  if (io_) transmit(monotonic_now());
  return true;
}

bool FlatDriver::transmit(Instant now) {
  unsent_posts_ = 0;
  const bool on_rings = io_->links.transmit(now);
  return io_->udp.transmit(now) || on_rings;
}

void FlatDriver::serve_sockets(Instant now) {
  last_socket_check_ = now;
  io_->home.tick(now);
  // Only the controller accepts, so that no link is made before it has lit the beacon.
  if (io_->links.serve_sockets(now) && std::this_thread::get_id() == thread_.get_id()) {
    io_->home.accept(now);
  }
  // A peer rings once for each sleep, and a caller may just have taken the sleeper's doorbell.
  if (controller_ == Controller::asleep && !io_->links.fall_asleep()) wake_controller();
  if (!wire_in_use_) wire_in_use_ = io_->udp.receive(now);
}

Deadline FlatDriver::next_deadline() const {
  Endpoint& endpoint = device_.endpoint();
  if (device_.tasks().has_runnable() || endpoint.may_send(io_->udp.port()) ||
      endpoint.may_send(io_->links.port())) {
    return monotonic_now();
  }
  return earliest(earliest(endpoint.deadline(), device_.tasks().deadline()),
                  earliest(io_->udp.deadline(), io_->home.deadline()));
}

void FlatDriver::doorbell(bool urgent) {
  if (!io_) return;
  const bool can_wait = !urgent && ++unsent_posts_ < posts_per_doorbell;
  // A controller that is not asleep comes by soon enough, whether or not it knows of this post.
  if (can_wait && controller_ != Controller::asleep && unsent_posts_ % 16 != 0 &&
      !device_.endpoint().may_send(io_->links.port())) {
    return;
  }
  const Instant now = monotonic_now();
  polled_idle_since_ = now;
  // A ring costs no system call, so there is nothing to gain by waiting.
  io_->links.transmit(now);
  // A long run of posts would otherwise fill the window and then stand still until it ends.
  if (!can_wait && !urgent && wire_in_use_) io_->udp.receive(now);
  if (!can_wait) transmit(now);
  leave(now);
}

void FlatDriver::poll(Guard& guard) {
  Instant now = monotonic_now();
  // A long copy lets go of the lock, and must not look like the caller's absence.
  ++spinning_callers_;
  const bool worked = progress(guard, now);
  --spinning_callers_;
  if (worked) now = monotonic_now();
  leave(now);
  if (worked) polled_idle_since_ = now;
  spinner_.relax(guard, now, now - polled_idle_since_);
}

void FlatDriver::leave(Instant now) {
  last_caller_ = now;
  keep_controller_informed();
}

// It must not sleep through what a caller leaves to do.
void FlatDriver::keep_controller_informed() {
  if (controller_ != Controller::asleep || !io_) return;
  const Deadline needed = next_deadline();
  if (needed && (!controller_wakes_at_ || *needed < *controller_wakes_at_)) wake_controller();
}

bool FlatDriver::wait(Guard& guard, const std::function<bool()>& done, Instant deadline) {
  if (done()) return true;
  Instant now = monotonic_now();
  bool finished = false;
  ++spinning_callers_;
  for (Instant idle_since = now;;) {
    const bool worked = progress(guard, now);
    finished = done();
    now = monotonic_now();
    if (worked) idle_since = now;
    if (finished || deadline <= now || !spinner_.may_spin(now - idle_since)) break;
    spinner_.relax(guard, now, now - idle_since);
  }
  --spinning_callers_;
  leave(now);
  if (finished || deadline <= now) return finished;

  hand_over();
  ++sleeping_callers_;
  finished =
      changed_.wait_for(guard, std::chrono::ceil<std::chrono::nanoseconds>(deadline - now), done);
  --sleeping_callers_;
  return finished;
}

void FlatDriver::hand_over() {
  last_caller_.reset();
  if (controller_ == Controller::napping && spinning_callers_ == 0) wake_controller();
  keep_controller_informed();
}

void FlatDriver::notify() {
  if (sleeping_callers_ != 0) changed_.notify_all();
}

void FlatDriver::wake_controller() {
  controller_ = Controller::awake;
  if (io_) io_->wake.set();
}

void FlatDriver::recheck_leases(std::uint32_t token_id) {
  if (io_) io_->home.recheck(token_id);
}

bool FlatDriver::leases_busy(std::optional<std::uint32_t> token_id) {
  return io_ ? io_->home.busy(token_id) : left_busy_;
}

// There is no caller to throw to. What was half done cannot be finished, so the port goes down:
// requests then fail at both ends, and the program can still close its device.
bool FlatDriver::progress_or_fail(Guard& guard) {
  try {
    return progress(guard, monotonic_now());
  } catch (const std::exception& error) {
    if (std::exchange(device_.endpoint().plugged, false)) {
      std::fprintf(stderr, "softub: a device has failed and its port is down: %s\n", error.what());
    }
    return false;
  }
}

void FlatDriver::control() {
  io_->home.light_beacon();
  Guard guard = device_.lock_anyway();
  Instant idle_since = monotonic_now();
  Duration nap = shortest_nap;
  while (!stopping_) {
    // Judged before the work, since a caller that shares this core cannot call during it.
    if (last_caller_ && monotonic_now() - *last_caller_ >= caller_gap) last_caller_.reset();
    const bool worked = progress_or_fail(guard);
    const Instant now = monotonic_now();
    if (worked) idle_since = now;
    // A closing device waits for its last acks.
    if (worked && device_.closed()) notify();

    if (spinning_callers_ != 0 || last_caller_) {
      rest(guard, Controller::napping, now + nap);
      nap = std::min(2 * nap, longest_nap);
    } else if (spinner_.may_spin(now - idle_since)) {
      nap = shortest_nap;
      spinner_.relax(guard, now, now - idle_since);
    } else {
      nap = shortest_nap;
      if (io_->links.fall_asleep()) rest(guard, Controller::asleep, next_deadline());
      io_->links.wake_up();
    }
  }
  io_->home.dim_beacon();
}

void FlatDriver::rest(Guard& guard, Controller how, Deadline until) {
  if (stopping_) return;
  std::array<pollfd, 3> fds{{{io_->wake.fd(), POLLIN, 0},
                             {io_->links.fd(), POLLIN, 0},
                             {how == Controller::asleep ? io_->udp.socket().fd() : -1, POLLIN, 0}}};
  const Duration length = until ? std::max(*until - monotonic_now(), Duration{}) : Duration{};
  const timespec timeout{length / 1s, (length % 1s) / 1ns};
  controller_ = how;
  controller_wakes_at_ = until;
  guard.unlock();
  ppoll(fds.data(), fds.size(), until ? &timeout : nullptr, nullptr);
  if (fds[0].revents != 0) io_->wake.clear();
  guard.lock();
  controller_ = Controller::awake;
  if ((fds[2].revents & POLLERR) != 0) io_->udp.socket().expect_errors();
  wire_in_use_ = wire_in_use_ || fds[2].revents != 0;
  if (fds[1].revents != 0) serve_sockets(monotonic_now());
}

void FlatDriver::stop(Guard& guard) {
  const Instant now = monotonic_now();
  while (transmit(now)) {
  }
  io_->udp.transmit(now + 48h);  // whatever faults were delaying
  stopping_ = true;
  wake_controller();
  guard.unlock();
  thread_.join();
  guard.lock();
  left_busy_ = io_->home.busy({});
  device_.endpoint().close_all(now);
  io_->links.close_all(now);
  io_.reset();
  notify();
}

}  // namespace softub
