#include "device/drivers/flat_driver.hpp"

#include <unistd.h>

#include "device/config/text.hpp"

namespace softub {
namespace {

constexpr std::uint32_t posts_per_doorbell = 64;

std::unique_ptr<UdpCapture> open_capture(const Settings& settings, const UdpSocket& socket) {
  if (settings.capture.empty()) return nullptr;
  try {
    return std::make_unique<UdpCapture>(settings.capture, settings.capture_limits,
                                        socket.address());
  } catch (const std::invalid_argument& cause) {
    reject("cannot capture to " + quoted(settings.capture) + ": " + cause.what() +
           "; give capture= or SOFTUB_CAPTURE another file");
  }
}

// Faults and captures are of datagrams, and must see all that is sent.
Fd listener_for(const Settings& settings, UdpSocket& socket) {
  Fd listener = socket.take_listener();
  const bool streams = settings.tcp && !settings.faults.any() && settings.capture.empty();
  return streams ? std::move(listener) : Fd();
}

// After the prefix come 32 random bits, so that a restarted process is not taken for the one before
// it, and then the same bits XORed with the uid. Beside an IPv6 host, those are folded to 16.
Eid flat_eid(std::uint32_t random, Address address) {
  const std::uint64_t mark = random ^ geteuid();
  const std::uint64_t high = flat_prefix << 48 | std::uint64_t{random} << 16 | mark >> 16;
  return is_ipv6(address) ? Eid{high ^ (mark & 0xFFFF), address} : Eid{high, mark << 48 | address};
}

bool was_made_by_this_user(Eid eid) { return eid == flat_eid(eid.high >> 16, flat_address(eid)); }

}  // namespace

std::shared_ptr<Device> open_flat(const Settings& settings) {
  UdpSocket socket(settings.address, settings.ports);
  const Eid eid = flat_eid(secure_random(), socket.address());
  Profile profile;
  Tunables tunables;
  settings.override(profile.timeout, tunables);
  return make_fork_safe<Device>(eid, profile, tunables, secure_random(), [&](Device& device) {
    return std::make_unique<FlatDriver>(device, settings, std::move(socket));
  });
}

FlatDriver::Io::Io(Device& device, const Settings& settings, std::unique_ptr<UdpCapture> capture,
                   Fd listener, UdpSocket&& socket, StallGuard& stall_guard)
    : udp(std::move(socket), device.endpoint(), stall_guard, settings.faults, settings.key,
          settings.trusted, std::move(capture), std::move(listener)),
      links(device.endpoint(), stall_guard),
      home(device, links,
           settings.path != PathKind::wire && !settings.faults.any() && settings.capture.empty(),
           settings.permits_ptrace, id_of(settings.key)),
      user(device, links, id_of(settings.key)) {}

FlatDriver::FlatDriver(Device& device, const Settings& settings, UdpSocket socket)
    : LiveDriver(device, settings),
      path_(settings.path),
      io_(std::make_unique<Io>(device, settings, open_capture(settings, socket),
                               listener_for(settings, socket), std::move(socket), stall_guard())) {
  if (!settings.capture.empty()) wire_reason_ = "this device was opened with a capture";
  if (settings.faults.any()) wire_reason_ = "this device was opened with faults";
  if (path_ == PathKind::wire) wire_reason_ = "this device was opened with path='wire'";
  start();
}

RouteLimits FlatDriver::limits(const Route& route) {
  return route.port == io_->udp.port() ? io_->udp.limits(route.address) : LinkSet::limits();
}

bool FlatDriver::resolve(Target& target) {
  if (target.link && target.link->state == UserLink::State::closed) target.loss = Loss::exited;
  if (!target.routes.empty() || target.loss != Loss::none) return true;

  using Reach = DirectUser::Reach;
  const Address address = io_->udp.address_of(target.eid);
  // The address in such a peer's EID could even be one of this host's.
  const char* forced =
      address != flat_address(target.eid) ? "the peer is behind NAT" : wire_reason_;
  target.reason = forced != nullptr ? forced : target.reason;
  const Reach reach = forced != nullptr ? Reach::unavailable : io_->user.resolve(target);
  if (reach == Reach::pending) return false;
  if (reach == Reach::direct) {
    target.path = PathKind::direct;
  } else if (reach == Reach::gone || has_lost_its_port(target.eid)) {
    target.loss = Loss::exited;
  } else if (path_ == PathKind::direct) {
    target.loss = Loss::no_direct_path;
  } else if (is_ipv6(address) != is_ipv6(io_->udp.socket().address())) {
    target.loss = Loss::other_family;
  } else if (SocketAddress(address).family() == AF_UNSPEC) {
    target.loss = Loss::unknown_host;
  } else {
    target.path = PathKind::wire;
    target.routes = {{io_->udp.port(), address}};
    target.link.reset();
    wire_in_use_ = true;
  }
  if (!target.routes.empty()) target.mtu = limits(target.routes.front()).mtu;
  return true;
}

// Once a device of this user's has ended, another user can take its port and its link's name.
bool FlatDriver::has_lost_its_port(Eid peer) const {
  const Address address = flat_address(peer);
  if (!was_made_by_this_user(peer)) return false;
  const Owner owner = io_->udp.owner_at(address);
  // If the direct path was tried, something has the link's name, and the port could be taken next.
  return owner == Owner::other_user ||
         (owner == Owner::nobody && wire_reason_ == nullptr && is_own_host(address));
}

Owner FlatDriver::owner_of(Eid peer) {
  const auto link = io_->user.homes.find(peer);
  const bool linked = link != io_->user.homes.end() && link->second->state == UserLink::State::open;
  return linked ? Owner::this_user : io_->udp.owner_at(flat_address(peer));
}

bool FlatDriver::receive(Instant now) {
  const bool on_rings = io_->links.receive(now);
  return (wire_in_use_ && io_->udp.receive(now)) || on_rings;
}

bool FlatDriver::transmit(Instant now) {
  unsent_posts_ = 0;
  const bool on_rings = io_->links.transmit(now);
  return io_->udp.transmit(now) || on_rings;
}

void FlatDriver::serve_sockets(Instant now) {
  io_->home.tick(now);
  // Only the controller accepts, so that no link is made before it has lit the beacon.
  if (io_->links.serve_sockets(now) && is_controller()) io_->home.accept(now);
  if (!wire_in_use_) wire_in_use_ = io_->udp.receive(now);
  // For its listener. Once it has a connection, it is served with the datagrams.
  TcpCarrier* tcp = io_->udp.tcp();
  if (tcp != nullptr && wire_in_use_ && !tcp->has_connections()) tcp->receive(now);
}

std::array<int, 2> FlatDriver::wire() const {
  const TcpCarrier* tcp = io_->udp.tcp();
  return {io_->udp.socket().fd(), tcp != nullptr ? tcp->fd() : -1};
}

void FlatDriver::on_wire(bool errors) {
  if (errors) io_->udp.socket().expect_errors();
  wire_in_use_ = true;
}

bool FlatDriver::awaits_bulk() const { return io_ && io_->udp.sent_bulk_last(); }

Deadline FlatDriver::io_deadline() const {
  const Endpoint& endpoint = device_.endpoint();
  if (endpoint.may_send(io_->udp.port()) || endpoint.may_send(io_->links.port())) {
    return monotonic_now();
  }
  return earliest(io_->udp.deadline(), io_->home.deadline());
}

void FlatDriver::doorbell(bool urgent) {
  if (!io_) return;
  const bool can_wait = !urgent && ++unsent_posts_ < posts_per_doorbell;
  // A controller that is not asleep comes by soon enough, whether or not it knows of this post.
  if (can_wait && !controller_sleeps() && unsent_posts_ % 16 != 0 &&
      !device_.endpoint().may_send(io_->links.port())) {
    return;
  }
  const Instant now = monotonic_now();
  // A ring costs no system call, so there is nothing to gain by waiting.
  io_->links.transmit(now);
  // A long run of posts would otherwise fill the window and then stand still until it ends.
  if (!can_wait && !urgent && wire_in_use_) io_->udp.receive(now);
  if (!can_wait) transmit(now);
  // Sending can take so long that the controller would think the caller gone.
  leave(can_wait ? now : monotonic_now(), true);
}

void FlatDriver::recheck_leases(std::uint32_t token_id) {
  if (io_) io_->home.recheck(token_id);
}

bool FlatDriver::leases_busy(std::optional<std::uint32_t> token_id) {
  return io_ ? io_->home.busy(token_id) : left_busy_;
}

bool FlatDriver::bar_leases(Eid user, const Bar& bar) { return io_ && io_->home.apply(user, bar); }

std::vector<Eid> FlatDriver::linked() const {
  std::vector<Eid> eids;
  if (!io_) return eids;
  for (const auto& [eid, link] : io_->user.homes) {
    if (link->state == UserLink::State::open) eids.push_back(eid);
  }
  return eids;
}

void FlatDriver::on_controller(bool running) {
  running ? io_->home.light_beacon() : io_->home.dim_beacon();
}

void FlatDriver::release(Instant now) {
  io_->udp.transmit(now + 48h);  // whatever faults were delaying
  left_busy_ = io_->home.busy({});
  io_->links.close_all(now);
  io_.reset();
}

}  // namespace softub
