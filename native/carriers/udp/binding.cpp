#include "carriers/udp/binding.hpp"

#include <system_error>

namespace softub {
namespace {

// How many of the kernel's free UDP ports are tried for one whose TCP twin is free too.
constexpr int kernel_picks = 256;

// Empty if it fails, with the cause in `error`.
Fd bound_socket(Address address, int type, int& error) {
  Fd fd(socket(family_of(address), type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  // The connections of an earlier process must not keep a TCP port.
  const int reuse = type == SOCK_STREAM ? 1 : 0;
  const SocketAddress name(address);
  if (fd && setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) == 0 &&
      bind(fd.get(), name.get(), name.size()) == 0) {
    return fd;
  }
  error = errno;
  return {};
}

BoundPort bind_both(Address address, int& error) {
  Fd udp = bound_socket(address, SOCK_DGRAM, error);
  if (!udp) return {};
  Fd tcp = bound_socket(SocketAddress::of(udp).address(), SOCK_STREAM, error);
  return {std::move(udp), std::move(tcp)};
}

}  // namespace

BoundPort bind_port(Address address, PortRange ports) {
  int error = EADDRINUSE;
  std::string what = "listening on " + address_text(address);
  if (port_of(address) != 0) {
    BoundPort bound = bind_both(address, error);
    if (bound.udp && (bound.tcp || error == EADDRINUSE)) return bound;
  } else {
    const int tries = ports.low == 0 ? kernel_picks : ports.high - ports.low + 1;
    for (int i = 0; i < tries && error == EADDRINUSE; ++i) {
      BoundPort bound = bind_both(with_port(address, ports.low == 0 ? 0 : ports.low + i), error);
      if (bound.tcp) return bound;
    }
    what = "listening on " + host_text(address);
    if (ports.low != 0) {
      what += ", on a port from " + std::to_string(ports.low) + " to " + std::to_string(ports.high);
    }
  }
  throw std::system_error(error, std::generic_category(), what);
}

}  // namespace softub
