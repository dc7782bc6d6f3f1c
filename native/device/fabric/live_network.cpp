#include "device/fabric/live_network.hpp"

#include <poll.h>
#include <sys/epoll.h>

#include <cstdio>

namespace softub {
namespace {

constexpr Duration fabric_check_interval = 50us;
// These bound how long the rings and other threads wait for a turn.
constexpr int events_per_turn = 4096;

}  // namespace

LiveNetwork::LiveNetwork(Network& network)
    : network_(network),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "creating an epoll descriptor")),
      last_socket_check_(monotonic_now()),
      thread_(start_thread("softub-switch", [this] { run(); })) {}

LiveNetwork::~LiveNetwork() {
  {
    const Guard guard(mutex_);
    stopping_ = true;
    wake_.set();
  }
  thread_.join();
}

Guard LiveNetwork::lock() {
  Guard guard(mutex_);
  if (std::exchange(asleep_, false)) wake_.set();
  if (!failed_) catch_up();
  return guard;
}

std::vector<Report> LiveNetwork::take_reports() {
  // A device that has closed is reported now, even if the thread has not had a core since.
  serve_sockets();
  if (std::exchange(reports_announced_, false) && !failed_) reported_.clear();
  return network_.take_reports();
}

void LiveNetwork::open_trunks(Address address, std::uint32_t count, SharedKey key, bool trusted) {
  trunks_.emplace(network_, address, count, std::move(key), trusted);
}

void LiveNetwork::admit(Node& node, Fd socket, const FabricTerms& terms) {
  auto entity = std::make_unique<RingEntity>(network_, node, std::move(socket), terms);
  epoll_event event{EPOLLIN, {.ptr = entity.get()}};
  checked(epoll_ctl(poller_.get(), EPOLL_CTL_ADD, entity->fd(), &event), "watching a Unix socket");
  entities_.push_back(std::move(entity));
}

bool LiveNetwork::catch_up() {
  const Instant now = monotonic_now();
  int events = 0;
  while (events < events_per_turn && network_.step(now)) ++events;
  return events != 0;
}

bool LiveNetwork::progress() {
  bool worked = catch_up();
  if (trunks_) worked = trunks_->receive() || worked;
  for (const auto& entity : entities_) worked = entity->receive() || worked;
  if (worked) catch_up();

  const Instant now = monotonic_now();
  if (now - last_socket_check_ >= fabric_check_interval) serve_sockets();
  for (const auto& entity : entities_) worked = entity->flush(now) || worked;
  if (trunks_) trunks_->flush();
  if (network_.has_reports() && !std::exchange(reports_announced_, true)) reported_.set();
  return worked;
}

void LiveNetwork::serve_sockets() {
  last_socket_check_ = monotonic_now();
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(poller_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    auto* entity = static_cast<RingEntity*>(events[i].data.ptr);
    if (entity->serve_socket()) continue;
    epoll_ctl(poller_.get(), EPOLL_CTL_DEL, entity->fd(), nullptr);
    std::erase_if(entities_, [&](const auto& each) { return each.get() == entity; });
  }
}

// There is no caller to throw to, and what was half done cannot be finished. Its owner is told, so
// that the fabric ends in good order and its devices hear of that.
void LiveNetwork::run() {
  Guard guard(mutex_);
  try {
    keep_working(guard);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "softub: a fabric's switches have failed, so it stops: %s\n",
                 error.what());
    failed_ = true;
    reported_.set();
  }
}

void LiveNetwork::keep_working(Guard& guard) {
  Instant idle_since = monotonic_now();
  while (!stopping_) {
    const bool worked = progress();
    const Instant now = monotonic_now();
    if (worked) idle_since = now;
    if (spinner_.may_spin(now - idle_since)) {
      spinner_.relax(guard, now, now - idle_since);
    } else {
      sleep(guard);
    }
  }
}

void LiveNetwork::sleep(Guard& guard) {
  const Instant now = monotonic_now();
  Deadline until = network_.next_event();
  for (const auto& entity : entities_) {
    if (!entity->fall_asleep()) until = now;
    if (entity->blocked()) until = earliest(until, now + 10 * blocked_nap);
  }
  std::array<pollfd, 3> fds{{{wake_.fd(), POLLIN, 0},
                             {poller_.get(), POLLIN, 0},
                             {trunks_ ? trunks_->socket().fd() : -1, POLLIN, 0}}};
  asleep_ = true;
  guard.unlock();
  poll_until(fds, until);
  if (fds[0].revents != 0) wake_.clear();
  guard.lock();
  asleep_ = false;
  if ((fds[2].revents & POLLERR) != 0) trunks_->socket().expect_errors();
  for (const auto& entity : entities_) entity->wake_up();
  if (fds[1].revents != 0) serve_sockets();
}

}  // namespace softub
