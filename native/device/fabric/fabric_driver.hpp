#pragma once

#include "device/device.hpp"
#include "device/fabric/attachment.hpp"
#include "os/system.hpp"

namespace softub {

struct Attachment {
  Fd socket;
  Mapping mapping;
  FabricTerms terms;
};

// Has the UBFM register an Entity on the node that `settings` name.
Attachment attach_to_fabric(const Settings& settings);

// Opens a device on a node of the running fabric that `settings` names.
std::shared_ptr<Device> open_on_fabric(const Settings& settings);

}  // namespace softub
