#include "device/direct/link.hpp"

#include <linux/futex.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "device/config/text.hpp"
#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

constexpr Address listener_id = 0;

}  // namespace

bool Beacon::lit() const {
  const auto word = static_cast<unsigned>(__atomic_load_n(&mutex.__data.__lock, __ATOMIC_RELAXED));
  return (word & FUTEX_TID_MASK) != 0 && (word & FUTEX_OWNER_DIED) == 0;
}

void DirectLink::map(Mapping shared, bool at_home) {
  mapping = std::move(shared);
  reader.emplace(at_home ? memory().to_home : memory().to_user);
  writer.emplace(at_home ? memory().to_user : memory().to_home);
}

AbstractName link_name(Eid eid) { return AbstractName("softub/" + hex_of(eid)); }

LinkSet::LinkSet(Endpoint& endpoint, StallGuard& stall_guard)
    : endpoint_(endpoint),
      stall_guard_(stall_guard),
      port_(endpoint.add_port(0, 4)),
      poller_(checked(epoll_create1(EPOLL_CLOEXEC), "creating an epoll descriptor")) {}

// The window leaves room for acks, so a ring drops nothing while its reader keeps up at all.
RouteLimits LinkSet::limits() {
  return {.mtu = max_mtu, .window = LinkMemory::Ring::capacity / 2, .min_rto = 100ms};
}

void LinkSet::add(std::shared_ptr<DirectLink> link) {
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

bool LinkSet::read_messages(DirectLink& link) {
  for (int i = 0; i < 256; ++i) {
    LinkMessage message;
    Fd file;
    const auto size = receive_bytes(link.socket, bytes_in(message), file);
    if (size.value_or(0) == 0) return size.has_value();
    if (size != sizeof message) message.version = 0;
    if (message.version == link_version && message.kind == LinkMessage::doorbell) continue;
    if (!link.on_message(message, std::move(file))) return false;
  }
  return true;
}

void LinkSet::close(Address id, Instant now) {
  const std::shared_ptr<DirectLink> link = links_.at(id);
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

bool LinkSet::receive(DirectLink& link, Instant now) {
  std::optional<StallGuard::Scope> scope;
  const bool any = link.reader && link.reader->drain([&](ByteView frame) {
    if (!scope) scope.emplace(stall_guard_, now);
    Packet packet;
    packet.network.source = link.id;
    if (decode(frame, Framing::bare, packet) == DecodeResult::ok) {
      endpoint_.receive(port_, packet, scope->now);
    } else {
      ++endpoint_.counters.malformed;
    }
  });
  endpoint_.finish_receiving(now);
  return any;
}

bool LinkSet::transmit(Instant now) {
  int count = 0;
  for (; count < 256 && endpoint_.may_send(port_); ++count) {
    Packet packet;
    if (!endpoint_.pull(port_, now, packet)) break;
    const auto found = links_.find(packet.network.destination);
    DirectLink* link =
        found != links_.end() && found->second->writer ? found->second.get() : nullptr;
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
