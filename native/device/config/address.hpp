// Where a device listens, as people type it.
#pragma once

#include <string>

#include "carriers/udp/binding.hpp"

namespace softub {

struct Listening {
  // With port 0, unless one was given.
  Address address = 0;
  PortRange ports;
  // It was given as 0.0.0.0 or [::], and `address` is the one that other hosts are likeliest to
  // reach.
  bool is_wildcard = false;
};

// HOST, HOST:PORT or HOST:LOW-HIGH. An IPv6 host is in brackets, which it needs only with a port.
Listening parse_address(const std::string& text);
// LOW-HIGH.
PortRange parse_ports(const std::string& text);
// SOFTUB_PORTS, for listeners that belong to no device.
PortRange default_ports();
// Teaches this process the IPv6 addresses of a list of hosts, with commas between.
void learn_hosts(const std::string& text);

}  // namespace softub
