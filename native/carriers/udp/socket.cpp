#include "carriers/udp/socket.hpp"

#include <netinet/in.h>
#include <netinet/udp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <ctime>
// This one needs <ctime> first.
#include <linux/errqueue.h>

namespace softub {
namespace {

constexpr int wanted_buffer = 4 << 20;

int get_option(const Fd& fd, int level, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  return getsockopt(fd.get(), level, name, &value, &size) == 0 ? value : 0;
}

// A message header with its name, one buffer and room for control messages.
struct Message {
  Message(Address peer, const std::byte* data, std::size_t size)
      : name(peer == 0 ? SocketAddress() : SocketAddress(peer)),
        buffer{const_cast<std::byte*>(data), size} {}

  template <typename T>
  std::optional<T> find_control(int level, int type) {
    for (cmsghdr* c = CMSG_FIRSTHDR(&header); c != nullptr; c = CMSG_NXTHDR(&header, c)) {
      if (c->cmsg_level != level || c->cmsg_type != type) continue;
      T value;
      std::memcpy(&value, CMSG_DATA(c), sizeof value);
      return value;
    }
    return {};
  }

  // To send, `header.msg_controllen` begins at 0.
  template <typename T>
  void add_control(int level, int type, T value) {
    auto* next = reinterpret_cast<cmsghdr*>(&control[header.msg_controllen]);
    *next = {CMSG_LEN(sizeof value), level, type};
    std::memcpy(CMSG_DATA(next), &value, sizeof value);
    header.msg_controllen += CMSG_SPACE(sizeof value);
  }

  SocketAddress name;
  iovec buffer;
  alignas(cmsghdr) std::array<char, 128> control{};
  msghdr header{name.get(), name.size(), &buffer, 1, control.data(), control.size(), 0};
};

}  // namespace

UdpSocket::UdpSocket(Address address, PortRange ports) {
  BoundPort bound = bind_port(address, ports);
  fd_ = std::move(bound.udp);
  listener_ = std::move(bound.tcp);
  address_ = SocketAddress::of(fd_).address();

  // Each of these only helps, so a kernel without it is no error.
  set_option(fd_, SOL_SOCKET, SO_RCVBUF, wanted_buffer);
  set_option(fd_, SOL_SOCKET, SO_SNDBUF, wanted_buffer);
  set_option(fd_, SOL_IP, IP_RECVERR, 1);
  // A path that is too narrow gets fragments, which need no ICMP under IPv4.
  set_option(fd_, SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT);
  set_option(fd_, SOL_IP, IP_RECVTOS, 1);
  set_option(fd_, SOL_IPV6, IPV6_RECVERR, 1);
  set_option(fd_, SOL_IPV6, IPV6_RECVTCLASS, 1);
  set_option(fd_, SOL_UDP, UDP_GRO, 1);
  segments_ = set_option(fd_, SOL_UDP, UDP_SEGMENT, 0);
  // The kernel reports twice what it will hold, the rest being for its own bookkeeping.
  buffer_size_ =
      std::min(get_option(fd_, SOL_SOCKET, SO_RCVBUF), get_option(fd_, SOL_SOCKET, SO_SNDBUF)) / 2;
}

// Returns 0 or an errno.
int UdpSocket::send_once(const Run& run) {
  const ByteView bytes = run.bytes;
  Message message(run.peer, bytes.data(), bytes.size());
  message.header.msg_controllen = 0;
  if (run.segment < bytes.size())
    message.add_control<std::uint16_t>(SOL_UDP, UDP_SEGMENT, run.segment);
  if (run.dscp != 0 && is_ipv6(run.peer)) {
    message.add_control<int>(SOL_IPV6, IPV6_TCLASS, run.dscp << 2);
  } else if (run.dscp != 0) {
    message.add_control<int>(SOL_IP, IP_TOS, run.dscp << 2);
  }
  // sendto is the cheaper call, which a lone packet's round trip shows.
  const auto attempt = [&] {
    return message.header.msg_controllen != 0 ? sendmsg(fd(), &message.header, 0)
                                              : sendto(fd(), bytes.data(), bytes.size(), 0,
                                                       message.name.get(), message.name.size());
  };
  if (attempt() >= 0) return 0;
  // The failure may belong to an earlier datagram, perhaps for another peer.
  has_errors_ = true;
  return attempt() >= 0 ? 0 : errno;
}

bool UdpSocket::send(const Run& run) {
  const bool lone = run.bytes.size() <= run.segment;
  if (segments_ || lone) {
    const int error = send_once(run);
    // EIO comes from an interface that cannot checksum the segments, and the others from a path
    // that needs them in fragments.
    if (lone || (error != EIO && error != EMSGSIZE && error != EINVAL)) return error == 0;
    segments_ = error != EIO;
  }
  bool all_sent = true;
  for (ByteView rest = run.bytes; !rest.empty();) {
    const std::size_t size = std::min(run.segment, rest.size());
    all_sent = send_once({run.peer, rest.first(size), size, run.dscp}) == 0 && all_sent;
    rest = rest.subspan(size);
  }
  return all_sent;
}

std::optional<UdpSocket::Run> UdpSocket::receive(ByteSpan buffer) {
  Message message(0, buffer.data(), buffer.size());
  const ssize_t size = recvmsg(fd(), &message.header, 0);
  if (size < 0) {
    has_errors_ = has_errors_ || errno != EAGAIN;
    return {};
  }
  const auto segment = message.find_control<int>(SOL_UDP, UDP_GRO).value_or(size);
  const int traffic_class = message.name.family() == AF_INET6
                                ? message.find_control<int>(SOL_IPV6, IPV6_TCLASS).value_or(0)
                                : message.find_control<std::uint8_t>(SOL_IP, IP_TOS).value_or(0);
  return Run{message.name.address(), buffer.first(size), static_cast<std::size_t>(segment),
             static_cast<std::uint8_t>(traffic_class >> 2)};
}

std::optional<Address> UdpSocket::take_unreachable() {
  while (has_errors_) {
    Message message(0, nullptr, 0);
    has_errors_ = recvmsg(fd(), &message.header, MSG_ERRQUEUE) >= 0;
    if (!has_errors_) break;
    const auto error = is_ipv6(address_)
                           ? message.find_control<sock_extended_err>(SOL_IPV6, IPV6_RECVERR)
                           : message.find_control<sock_extended_err>(SOL_IP, IP_RECVERR);
    if (error && error->ee_errno == ECONNREFUSED) return message.name.address();
  }
  return {};
}

Fd route_to(Address address) {
  Fd probe(socket(family_of(address), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const SocketAddress name(address);
  const bool routed =
      name.family() != AF_UNSPEC && connect(probe.get(), name.get(), name.size()) == 0;
  return routed ? std::move(probe) : Fd();
}

std::uint32_t path_mtu(Address address) {
  const Fd route = route_to(address);
  return is_ipv6(address) ? get_option(route, SOL_IPV6, IPV6_MTU)
                          : get_option(route, SOL_IP, IP_MTU);
}

// A host reaches its own address from that address. Binding proves nothing with ip_nonlocal_bind.
bool is_own_host(Address address) {
  return is_loopback(address) ||
         with_port(SocketAddress::of(route_to(address)).address(), 0) == with_port(address, 0);
}

}  // namespace softub
