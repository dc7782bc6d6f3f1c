// Which user has the socket at the other end, for TCP and UDP within one network namespace.
#pragma once

#include <sys/socket.h>

#include <array>
#include <optional>

#include "os/system.hpp"

namespace softub {

// `nobody` is for a socket that has closed, and `unknown` for a kernel that does not say.
enum class Owner : std::uint8_t { this_user, other_user, nobody, unknown };

// In network order, with an IPv4 host in its IPv6 form.
struct SocketName {
  static SocketName of(const sockaddr* address);
  bool is_ipv4() const;
  bool is_wildcard() const;
  bool operator==(const SocketName&) const = default;

  std::array<std::uint32_t, 4> host{};
  std::uint16_t port = 0;
};

// The kernel's table of sockets, as one of them sees it. It asks sock_diag, or else reads /proc.
class SocketTable {
 public:
  // It keeps a descriptor, so that a later shortage of them refuses no peer.
  explicit SocketTable(int socket);

  // For UDP: whoever would receive what the socket sends to `peer`.
  Owner owner_at(const SocketName& peer) const;
  // For TCP: whoever has the other end. `accepted` says whether this end is the server's.
  Owner owner_of_peer(bool accepted) const;

 private:
  struct Entry {
    unsigned state = 0;
    unsigned uid = 0;
    // 0 if no process has the socket, and then its uid means nothing.
    unsigned long inode = 0;
  };

  // The socket at `local` that takes packets from `remote`, which may be a listener.
  std::optional<Entry> find(const SocketName& local, const SocketName& remote) const;
  std::optional<Entry> ask_sock_diag(const SocketName& local, const SocketName& remote) const;
  std::optional<Entry> read_proc(const SocketName& local, const SocketName& remote) const;
  Owner owner_of(const std::optional<Entry>& entry) const;

  int protocol_ = 0;
  SocketName own_;
  SocketName peer_;
  Fd sock_diag_;
  // Empty if the table does not even show this socket.
  std::optional<unsigned> own_uid_;
};

}  // namespace softub
