// What a device is opened with. It is parsed here so that C programs read the same text.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "carriers/capture/capture_file.hpp"
#include "carriers/faults.hpp"
#include "device/config/address.hpp"
#include "device/observers/injector.hpp"
#include "protocol/cip/key.hpp"
#include "protocol/profile.hpp"

namespace softub {

enum class PathKind : std::uint8_t { automatic, direct, wire };

// What operators tune in a device.
struct Tunables {
  std::uint64_t max_registered = UINT64_MAX;
  // For how long a completion event is held back, where its queue does not say.
  Duration moderation{};
  // Of a Jetty, where its maker does not say.
  std::uint32_t queue_depth = 4096;
  std::uint32_t eid_cache = 1024;
};

struct Settings {
  // Takes each setting from `given`, else from its SOFTUB_* variable, else its default. Throws an
  // Error that names the setting, where it came from and what would be valid.
  static Settings read(const std::map<std::string, std::string>& given,
                       bool use_environment = true);
  // Replaces those of the fabric's values that were given here.
  void override(Duration& own_timeout, Tunables& tunables) const;

  PathKind path = PathKind::automatic;
  Address address = ip_address(0x7F000001, 0);
  // For an address with no port.
  PortRange ports;
  SharedKey key;
  bool trusted = false;
  bool tcp = true;
  // Whether it may ask Yama to let a peer of the direct path copy to and from this process.
  bool permits_ptrace = true;
  Faults faults;
  std::vector<InjectionRule> injection;
  // A pcapng file for what crosses the wire, unless it is empty.
  std::string capture;
  CaptureLimits capture_limits;

  // Empty for the flat fabric. `placement` has whichever of node, name and partition were given.
  std::string fabric;
  std::map<std::string, std::string> placement;

  // Called at intervals while the fabric is waited for. It may throw, to give up.
  std::function<void()> while_waiting = [] {};

  // For a URMA program, whose default timeout is hardware's.
  bool like_hardware = false;
  std::optional<Duration> timeout;
  std::optional<std::uint64_t> max_registered;
  std::optional<Duration> moderation;
  std::optional<std::uint32_t> queue_depth;
  std::optional<std::uint32_t> eid_cache;
};

// SOFTUB_TIMEOUT or the default grace, for waits that belong to no device.
Duration default_timeout();

Faults parse_faults(const std::string& text);
CaptureLimits parse_capture_limits(const std::string& text);

}  // namespace softub
