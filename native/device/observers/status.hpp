// What a device tells its operator. It holds no token value, key, address of memory or payload.
#pragma once

#include <string>

#include "device/device.hpp"

namespace softub {

// The settings that say which device this is.
struct Origin {
  explicit Origin(const Settings& settings)
      : fabric(settings.fabric), placement(settings.placement), keyed(settings.key != nullptr) {}

  std::string fabric;
  decltype(Settings::placement) placement;
  bool keyed;
};

// One JSON object, which docs/guides/operations.md describes. It needs the device's lock.
std::string status_of(Device& device, const Origin& origin, Instant now);

}  // namespace softub
