#pragma once

#include "device/drivers/flat_driver.hpp"
#include "device/fabric/fabric_driver.hpp"

namespace softub {

// Opens a live device, on the managed fabric that the settings name or else on the flat one.
inline std::shared_ptr<Device> open_live(const Settings& settings) {
  auto opened = settings.fabric.empty() ? open_flat(settings) : open_on_fabric(settings);
  const Guard guard = opened->lock();
  opened->injector().add(settings.injection);

  struct Kept {
    std::mutex mutex;
    std::weak_ptr<Device> device;
  };
  Settings sibling = settings;
  sibling.address = with_port(settings.address, 0);
  sibling.injection.clear();
  sibling.capture.clear();
  sibling.placement.erase("name");
  sibling.while_waiting = [] {};
  opened->sibling = [sibling, kept = std::make_shared<Kept>()] {
    // It is never waited for, since a fork may have left it locked.
    const std::unique_lock lock(kept->mutex, std::try_to_lock);
    std::shared_ptr<Device> device = lock ? kept->device.lock() : nullptr;
    if (!device || device->inherited()) device = open_live(sibling);
    if (lock) kept->device = device;
    return device;
  };
  return opened;
}

}  // namespace softub
