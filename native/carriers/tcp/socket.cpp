#include "carriers/tcp/socket.hpp"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "carriers/socket_address.hpp"

namespace softub {
namespace {

// What waits in the kernel ages its stamps, and holds up whatever follows it.
constexpr int max_unsent = 256 << 10;

// An idle connection holds no memory.
void keep_only(std::vector<std::byte>& store, ByteView bytes) {
  store = std::vector<std::byte>(bytes.begin(), bytes.end());
}

}  // namespace

Fd TcpSocket::connect(Address own, Address peer, int segment_size) {
  const SocketAddress from(with_port(own, 0));
  const SocketAddress to(peer);
  Fd fd(socket(family_of(peer), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  set_option(fd, SOL_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  set_bbr_aside(fd);
  if (segment_size != 0) set_option(fd, SOL_TCP, TCP_MAXSEG, segment_size);
  const bool begun = bind(fd.get(), from.get(), from.size()) == 0 &&
                     (::connect(fd.get(), to.get(), to.size()) == 0 || errno == EINPROGRESS);
  return begun ? std::move(fd) : Fd();
}

Fd TcpSocket::accept(const Fd& listener) {
  return Fd(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

TcpSocket::TcpSocket(Fd fd, const StandIn& controls) : fd_(std::move(fd)), pacing_(controls) {
  set_option(fd_, SOL_TCP, TCP_NODELAY, 1);
  set_option(fd_, SOL_TCP, TCP_NOTSENT_LOWAT, max_unsent);
}

void TcpSocket::reset_on_close() {
  const linger at_once{1, 0};
  setsockopt(fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

void TcpSocket::set_priority(std::uint8_t service_level) {
  if (service_level == 0) return;
  set_option(fd_, SOL_IP, IP_TOS, service_level << 2);
  set_option(fd_, SOL_IPV6, IPV6_TCLASS, service_level << 2);
}

ByteView TcpSocket::send_some(ByteView bytes, bool more) {
  const int flags = MSG_NOSIGNAL | (more ? MSG_MORE : 0);
  const ssize_t sent = ::send(fd(), bytes.data(), bytes.size(), flags);
  if (sent >= 0) {
    pacing_.on_sent(fd_, sent);
    return bytes.subspan(sent);
  }
  if (errno == EAGAIN) return bytes;
  shutdown(fd(), SHUT_RDWR);
  return {};
}

void TcpSocket::send(ByteView bytes, bool more) {
  const ByteView rest = has_backlog() ? bytes : send_some(bytes, more);
  backlog_.insert(backlog_.end(), rest.begin(), rest.end());
}

void TcpSocket::send_backlog() { keep_only(backlog_, send_some(backlog_, false)); }

std::optional<ByteSpan> TcpSocket::receive(ByteSpan buffer) {
  const ByteSpan room = buffer.subspan(unread_.size());
  const ssize_t size = recv(fd(), room.data(), room.size(), 0);
  if (size == 0 || (size < 0 && errno != EAGAIN)) return {};
  copy_to(unread_, buffer.data());
  return buffer.first(unread_.size() + std::max<ssize_t>(size, 0));
}

void TcpSocket::put_back(ByteView bytes) { keep_only(unread_, bytes); }

}  // namespace softub
