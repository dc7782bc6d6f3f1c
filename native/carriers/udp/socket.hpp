#pragma once

#include <optional>

#include "carriers/udp/binding.hpp"

namespace softub {

// A non-blocking UDP socket that moves runs of equal-sized datagrams in one call where it can.
class UdpSocket {
 public:
  static constexpr std::size_t max_run_bytes = 65507;
  static constexpr std::size_t max_run_length = 64;

  // Datagrams of `segment` bytes each, back to back. The last may be shorter.
  struct Run {
    Address peer = 0;
    ByteView bytes;
    std::size_t segment = 0;
    std::uint8_t dscp = 0;
  };

  // Port 0 picks one of `ports` that is free for both UDP and TCP.
  explicit UdpSocket(Address address, PortRange ports = {});

  // The TCP socket on the same address: bound, non-blocking and not yet listening. It is empty if
  // the port was given, and is taken for TCP.
  Fd take_listener() { return std::move(listener_); }

  int fd() const { return fd_.get(); }
  Address address() const { return address_; }
  // The bytes of datagrams that the kernel will queue for this socket in either direction.
  std::uint32_t buffer_size() const { return buffer_size_; }

  bool send(const Run& run);
  // `buffer` must have room for 64 KiB.
  std::optional<Run> receive(ByteSpan buffer);
  // The next address that an earlier datagram found closed.
  std::optional<Address> take_unreachable();
  // poll() reported an error.
  void expect_errors() { has_errors_ = true; }

 private:
  int send_once(const Run& run);

  Fd fd_;
  Fd listener_;
  Address address_ = 0;
  std::uint32_t buffer_size_ = 0;
  bool segments_ = true;
  bool has_errors_ = false;
};

// A socket that the kernel has routed to `address` without sending anything, or none.
Fd route_to(Address address);

// The largest IP packet that can go to `address`, or 0 if there is no route.
std::uint32_t path_mtu(Address address);

// Whether this network namespace has the host of `address`.
bool is_own_host(Address address);

}  // namespace softub
