#pragma once

#include "carriers/virtual_network.hpp"
#include "device/device.hpp"

namespace softub {

// Opens a device on a node of a virtual network. All the devices of one network must be used from
// one thread, and time passes only while one of them waits.
std::shared_ptr<Device> open_virtual(const std::shared_ptr<VirtualNetwork>& network, Address node,
                                     const Profile& profile, const RouteLimits& limits,
                                     std::uint64_t seed);

}  // namespace softub
