#pragma once

#include "device/device.hpp"

namespace softub {

// Opens a device on a node of the running fabric that `settings` names.
std::shared_ptr<Device> open_on_fabric(const Settings& settings);

}  // namespace softub
