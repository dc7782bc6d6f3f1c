// The addresses of the flat fabric as sockets take them, in either family.
//
// An Address has no room for an IPv6 host, so it holds a hash of one. The process keeps the hosts
// behind those hashes, and learns them from settings, tickets and packets.
#pragma once

#include <netinet/in.h>

#include <string>

#include "os/system.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

class SocketAddress {
 public:
  // Room for a name of either family, for the kernel to fill in.
  SocketAddress() = default;
  // An IPv6 host that this process does not know gives a name that every call refuses.
  explicit SocketAddress(Address address);
  // The name that a socket is bound to.
  static SocketAddress of(const Fd& socket);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&name_); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name_); }
  socklen_t size() const { return family() == AF_INET ? sizeof(sockaddr_in) : sizeof name_; }
  // AF_UNSPEC if there is no name.
  int family() const { return name_.sin6_family; }

  // 0 if there is no name. An IPv6 host is remembered until many others have been heard from.
  Address address() const;

 private:
  sockaddr_in6 name_{};
};

constexpr int family_of(Address address) { return is_ipv6(address) ? AF_INET6 : AF_INET; }

// As SocketAddress::address, but an IPv6 host is remembered for good. Throws std::length_error
// past the limit.
Address learn_address(const sockaddr* name);

// HOST:PORT, with an IPv6 host in brackets.
std::string address_text(Address address);
// Empty for an IPv6 host that this process does not know.
std::string host_text(Address address);

bool is_loopback(Address address);

}  // namespace softub
