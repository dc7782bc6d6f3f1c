#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "device/settings.hpp"
#include "protocol/peer.hpp"

namespace softub {

class Lease;
struct UserLink;

// On the flat fabric, the low 48 bits of an EID are its device's IPv4 address and UDP port.
constexpr Address flat_address(Eid eid) { return eid.low & ((Address{1} << 48) - 1); }

// An imported segment or Jetty. Importing is local: the driver finds the way on first use.
struct Target {
  struct Segment {
    std::uint32_t token_id = 0;
    std::uint32_t token_value = 0;
    // Any address inside it.
    std::uint64_t address = 0;
  };

  explicit Target(Eid home, std::optional<Segment> memory = {}) : eid(home), segment(memory) {}

  const Eid eid;
  const std::optional<Segment> segment;

  // The rest is the driver's, under the device's lock.
  PathKind path = PathKind::automatic;
  const char* reason = "";
  std::vector<Route> routes;
  std::uint32_t mtu = 0;
  // Set if the peer can never be reached.
  Loss loss = Loss::none;
  std::array<std::shared_ptr<Peer>, 3> peers;  // by Transport
  std::shared_ptr<UserLink> link;
  std::shared_ptr<Lease> lease;
};

}  // namespace softub
