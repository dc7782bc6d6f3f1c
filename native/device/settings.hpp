// What a device is opened with. It is parsed here so that C programs read the same text.
#pragma once

#include <map>
#include <string>

#include "carriers/faults.hpp"
#include "device/injector.hpp"
#include "protocol/profile.hpp"

namespace softub {

enum class PathKind : std::uint8_t { automatic, direct, wire };

struct Settings {
  // Takes each setting from `given`, else from its SOFTUB_* variable, else its default. Throws an
  // Error that names the setting, where it came from and what would be valid.
  static Settings read(const std::map<std::string, std::string>& given);

  PathKind path = PathKind::automatic;
  Address address = ip_address(0x7F000001, 0);
  bool trusted = false;
  Faults faults;
  std::vector<InjectionRule> injection;
  Profile profile;
};

Faults parse_faults(const std::string& text);

}  // namespace softub
