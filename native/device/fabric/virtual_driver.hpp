#pragma once

#include "carriers/cables/network.hpp"
#include "carriers/faults.hpp"
#include "device/device.hpp"
#include "device/fabric/terms.hpp"

namespace softub {

// A network in virtual time. It and its devices must be used from one thread, and time passes only
// while one of them waits.
struct Simulation {
  // Sees each frame that a device sends, LPH to ICRC, and returns whether to let it through.
  using Tap = std::function<bool(std::uint32_t node, ByteView frame)>;

  explicit Simulation(const Network::Options& options) : network(options) {}

  Network network;
  Tap tap;
  // Where the channels of devices that open from now on start counting, if not at random.
  std::optional<std::uint32_t> first_psn;
};

struct VirtualDevice {
  // With the times that suit links of the fabric's rate.
  explicit VirtualDevice(const FabricTerms& fabric);

  FabricTerms terms;
  Profile profile;
  RouteLimits limits;
  // What a miss in the EID cache costs.
  Duration lookup_time = 2us;
  // If not empty, it has one channel to each peer from each of that many ports, whatever the route
  // table says, and these act on what it sends there.
  std::vector<Faults> fixed_ports;
  std::uint64_t seed = 0;
};

std::shared_ptr<Device> open_virtual(const std::shared_ptr<Simulation>& simulation, Node& node,
                                     const VirtualDevice& description);

}  // namespace softub
