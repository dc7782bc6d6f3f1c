#pragma once

#include "device/drivers/flat_driver.hpp"
#include "device/fabric/fabric_driver.hpp"

namespace softub {

// Opens a live device, on the managed fabric that the settings name or else on the flat one.
inline std::shared_ptr<Device> open_live(const Settings& settings) {
  auto opened = settings.fabric.empty() ? open_flat(settings) : open_on_fabric(settings);
  const Guard guard = opened->lock();
  opened->injector().add(settings.injection);
  return opened;
}

}  // namespace softub
