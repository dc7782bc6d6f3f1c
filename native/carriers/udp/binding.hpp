// Choosing and binding a device's port.
#pragma once

#include "carriers/socket_address.hpp"

namespace softub {

// Both ends are included. The default stands for whichever port the kernel picks.
struct PortRange {
  std::uint16_t low = 0;
  std::uint16_t high = 0;
};

// Two non-blocking sockets on one port number. The TCP one is not listening yet.
struct BoundPort {
  Fd udp;
  Fd tcp;
};

// If `address` has a port, `tcp` is empty where that is taken. Otherwise it finds one in `ports`
// that is free for both. Throws a std::system_error that names the address.
BoundPort bind_port(Address address, PortRange ports);

}  // namespace softub
