#include "os/unix_socket.hpp"

#include <unistd.h>

namespace softub {
namespace {

// A message header for some bytes and at most one descriptor.
struct Envelope {
  explicit Envelope(ByteView message)
      : buffer{const_cast<std::byte*>(message.data()), message.size()} {}

  iovec buffer;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &buffer, 1, control.data(), control.size(), 0};
};

}  // namespace

AbstractName::AbstractName(const std::string& name)
    : size(offsetof(sockaddr_un, sun_path) + 1 +
           name.copy(address.sun_path + 1, sizeof address.sun_path - 1)) {}

Fd open_unix_socket() {
  return Fd(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                    "opening a Unix socket"));
}

std::optional<pid_t> same_user_peer(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0) return {};
  return peer.uid == geteuid() ? std::optional(peer.pid) : std::nullopt;
}

bool send_bytes(const Fd& socket, ByteView message, int fd) {
  Envelope envelope(message);
  cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  *control = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(control), &fd, sizeof fd);
  if (fd < 0) envelope.header.msg_controllen = 0;
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
}

std::optional<std::size_t> receive_bytes(const Fd& socket, ByteSpan message, Fd& passed) {
  Envelope envelope(message);
  constexpr int flags = MSG_CMSG_CLOEXEC | MSG_DONTWAIT;
  ssize_t size = recvmsg(socket.get(), &envelope.header, flags);
  // A reset only says that the peer left something unread. What it sent is still to come.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(socket.get(), &envelope.header, flags);
  if (size < 0 && errno == EAGAIN) return 0;
  if (size <= 0) return {};

  int fd = -1;
  if (const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header)) {
    if (control->cmsg_len >= CMSG_LEN(sizeof fd)) std::memcpy(&fd, CMSG_DATA(control), sizeof fd);
  }
  passed = Fd(fd);
  return size;
}

}  // namespace softub
