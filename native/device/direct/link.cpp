#include "device/direct/link.hpp"

#include <linux/futex.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>

#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

constexpr Address listener_id = 0;

// A message header for one LinkMessage and at most one descriptor.
struct Envelope {
  explicit Envelope(const LinkMessage& message)
      : buffer{const_cast<LinkMessage*>(&message), sizeof message} {}

  iovec buffer;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &buffer, 1, control.data(), control.size(), 0};
};

}  // namespace

bool Beacon::lit() const {
  const auto word = static_cast<unsigned>(__atomic_load_n(&mutex.__data.__lock, __ATOMIC_RELAXED));
  return (word & FUTEX_TID_MASK) != 0 && (word & FUTEX_OWNER_DIED) == 0;
}

bool send_message(const Fd& socket, const LinkMessage& message, int fd) {
  Envelope envelope(message);
  cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  *control = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(control), &fd, sizeof fd);
  if (fd < 0) envelope.header.msg_controllen = 0;
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) >= 0;
}

void Link::map(Mapping shared, bool at_home) {
  mapping = std::move(shared);
  reader.emplace(at_home ? memory().to_home : memory().to_user);
  writer.emplace(at_home ? memory().to_user : memory().to_home);
}

LinkName::LinkName(Eid eid) {
  const int length = std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
                                   "softub/%016" PRIx64 "%016" PRIx64, eid.high, eid.low);
  size = offsetof(sockaddr_un, sun_path) + 1 + length;
}

Fd open_link_socket() {
  return Fd(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                    "opening a Unix socket"));
}

std::optional<pid_t> same_user_peer(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0) return {};
  return peer.uid == geteuid() ? std::optional(peer.pid) : std::nullopt;
}

LinkSet::LinkSet(Endpoint& endpoint)
    : endpoint_(endpoint),
      port_(endpoint.add_port(0, 4)),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "creating an epoll descriptor")) {}

// The window leaves room for acks, so a ring drops nothing while its reader keeps up at all.
RouteLimits LinkSet::limits() {
  return {.mtu = max_mtu, .window = Ring::capacity / 2, .patience = 100ms};
}

void LinkSet::add(std::shared_ptr<Link> link) {
  epoll_event event{EPOLLIN, {.u64 = link->id}};
  checked(epoll_ctl(fd(), EPOLL_CTL_ADD, link->socket.get(), &event), "watching a Unix socket");
  links_.emplace(Address{link->id}, std::move(link));
}

void LinkSet::watch_listener(const Fd& socket, bool watch) {
  epoll_event event{EPOLLIN, {.u64 = listener_id}};
  epoll_ctl(fd(), watch ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, socket.get(), &event);
}

bool LinkSet::serve_sockets(Instant now) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(fd(), events.data(), events.size(), 0);
  bool has_caller = false;
  for (int i = 0; i < count; ++i) {
    const Address id = events[i].data.u64;
    const auto found = links_.find(id);
    has_caller = has_caller || id == listener_id;
    if (found != links_.end() && !read_messages(*found->second)) close(id, now);
  }
  return has_caller;
}

bool LinkSet::read_messages(Link& link) {
  for (int i = 0; i < 256; ++i) {
    LinkMessage message;
    Envelope envelope(message);
    const ssize_t size = recvmsg(link.socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
    // A reset only says that the peer left something unread. What it sent is still to come.
    if (size < 0 && errno == ECONNRESET) continue;
    if (size <= 0) return size < 0 && errno == EAGAIN;

    int passed = -1;
    if (const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header)) {
      if (control->cmsg_len >= CMSG_LEN(sizeof passed)) {
        std::memcpy(&passed, CMSG_DATA(control), sizeof passed);
      }
    }
    Fd file(passed);
    if (size != sizeof message) message.version = 0;
    if (message.version == link_version && message.kind == LinkMessage::doorbell) continue;
    if (!link.on_message(message, std::move(file))) return false;
  }
  return true;
}

void LinkSet::close(Address id, Instant now) {
  const std::shared_ptr<Link> link = links_.at(id);
  receive(*link, now);
  links_.erase(id);
  link->on_close();
  epoll_ctl(fd(), EPOLL_CTL_DEL, link->socket.get(), nullptr);
  link->socket = {};
  endpoint_.lose_route({port_, id}, Loss::exited, now);
}

void LinkSet::close_all(Instant now) {
  while (!links_.empty()) close(links_.begin()->first, now);
}

bool LinkSet::receive(Instant now) {
  bool any = false;
  for (const auto& [id, link] : links_) any = receive(*link, now) || any;
  return any;
}

bool LinkSet::receive(Link& link, Instant now) {
  return link.reader && link.reader->drain([&](ByteView frame) {
    Packet packet;
    packet.network.source = link.id;
    if (decode(frame, Framing::bare, packet) == DecodeResult::ok) {
      endpoint_.receive(port_, packet, now);
    } else {
      ++endpoint_.counters.malformed;
    }
  });
}

bool LinkSet::transmit(Instant now) {
  int count = 0;
  for (; count < 256 && endpoint_.may_send(port_); ++count) {
    Packet packet;
    if (!endpoint_.pull(port_, now, packet)) break;
    const auto found = links_.find(packet.network.destination);
    Link* link = found != links_.end() && found->second->writer ? found->second.get() : nullptr;
    std::byte* frame =
        link != nullptr ? link->writer->reserve(encoded_size(packet, Framing::bare)) : nullptr;
    if (frame == nullptr) {
      ++endpoint_.counters.send_errors;
      continue;
    }
    encode(packet, Framing::bare, frame);
    if (link->writer->publish()) link->send({});
  }
  return count != 0;
}

bool LinkSet::fall_asleep() {
  bool quiet = true;
  for (const auto& [id, link] : links_)
    quiet = (!link->reader || link->reader->fall_asleep()) && quiet;
  return quiet;
}

void LinkSet::wake_up() {
  for (const auto& [id, link] : links_) {
    if (link->reader) link->reader->wake_up();
  }
}

}  // namespace softub
