#pragma once

#include "device/drivers/flat_driver.hpp"
#include "device/fabric/fabric_driver.hpp"

namespace softub {

// Opens a live device, on the managed fabric that the settings name or else on the flat one.
inline std::shared_ptr<Device> open_live(const Settings& settings) {
  auto opened = settings.fabric.empty() ? open_flat(settings) : open_on_fabric(settings);
  const Guard guard = opened->lock();
  opened->injector().add(settings.injection);

  Settings sibling = settings;
  sibling.address = ip_address(host_of(settings.address), 0);
  sibling.injection.clear();
  sibling.capture.clear();
  sibling.placement.erase("name");
  sibling.while_waiting = [] {};
  opened->open_sibling = [sibling] { return open_live(sibling); };
  return opened;
}

}  // namespace softub
