#pragma once

#include <unordered_set>

#include "carriers/udp/socket.hpp"
#include "os/socket_table.hpp"

namespace softub {

// Tells this user's peers from other users', for a socket on loopback that has no key.
class UserFilter {
 public:
  explicit UserFilter(const UdpSocket& socket) : table_(socket.fd()) {}

  // Asks the kernel.
  Owner owner_at(Address peer) const;
  // Whether the peer is this user's. A yes stands for a moment, so few packets pay for it. The
  // first refusal is explained on stderr, with `what` for what was refused.
  bool admits(Address peer, Instant now, const char* what);
  // The peer's port may have changed hands.
  void forget(Address peer) { admitted_.erase(peer); }

 private:
  SocketTable table_;
  std::unordered_set<Address> admitted_;
  Deadline expiry_;
  bool explained_ = false;
};

}  // namespace softub
