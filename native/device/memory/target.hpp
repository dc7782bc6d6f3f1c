#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "carriers/flat_eid.hpp"
#include "device/config/settings.hpp"
#include "protocol/endpoint.hpp"

namespace softub {

class Lease;
struct UserLink;

// An imported segment or Jetty. Importing is local: the driver finds the way on first use.
struct Target {
  struct Segment {
    std::uint32_t token_id = 0;
    std::uint32_t token_value = 0;
    // Any address inside it.
    std::uint64_t address = 0;
  };

  explicit Target(Eid home, std::optional<Segment> memory = {}) : eid(home), segment(memory) {}

  // The peer at its present routes. It lives as long as this does, since requests point to it.
  Peer& peer(Endpoint& endpoint, Transport transport, std::uint8_t service_level,
             bool compact = false) {
    for (const std::shared_ptr<Peer>& known : peers) {
      const Route& route = known->routes.front();
      if (known->transport == transport && route.sl == service_level && route.compact == compact &&
          route.address == routes.front().address) {
        return *known;
      }
    }
    std::vector<Route> ways = routes;
    for (Route& way : ways) {
      way.sl = service_level;
      way.compact = compact;
    }
    return *peers.emplace_back(endpoint.peer(eid, transport, ways));
  }

  const Eid eid;
  const std::optional<Segment> segment;

  // The rest is the driver's, under the device's lock.
  PathKind path = PathKind::automatic;
  const char* reason = "";
  std::vector<Route> routes;
  std::uint32_t mtu = 0;
  // Set if the peer cannot be reached.
  Loss loss = Loss::none;
  std::vector<std::shared_ptr<Peer>> peers;
  std::shared_ptr<UserLink> link;
  std::shared_ptr<Lease> lease;
};

}  // namespace softub
