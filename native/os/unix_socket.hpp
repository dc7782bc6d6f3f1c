// Unix sockets that keep messages apart and pass descriptors, between processes of one user.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <optional>
#include <string>

#include "os/system.hpp"

namespace softub {

// A name in the abstract namespace, which leaves no file behind.
struct AbstractName {
  explicit AbstractName(const std::string& name);
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{AF_UNIX, {}};
  socklen_t size = 0;
};

// It does not block.
Fd open_unix_socket();
// The process at the other end, if it runs as this user. Its pid is 0 if it cannot be seen.
std::optional<pid_t> same_user_peer(const Fd& socket);

bool send_bytes(const Fd& socket, ByteView message, int fd = -1);
// The message's size, or 0 if none is waiting. Empty once the other end has gone.
std::optional<std::size_t> receive_bytes(const Fd& socket, ByteSpan message, Fd& passed);

template <typename T>
auto bytes_in(T& value) {
  if constexpr (std::is_const_v<T>) {
    return std::as_bytes(std::span(&value, 1));
  } else {
    return std::as_writable_bytes(std::span(&value, 1));
  }
}

}  // namespace softub
