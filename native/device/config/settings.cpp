#include "device/config/settings.hpp"

#include <algorithm>

#include "device/config/key_file.hpp"
#include "device/config/text.hpp"
#include "device/device.hpp"

namespace softub {
namespace {

double probability(const std::string& key, const std::string& text) {
  const auto value = parse_number<double>(text);
  if (!value || !(*value >= 0 && *value <= 1)) {
    reject(key + " must be a probability from 0 to 1, such as 0.01, not " + quoted(text));
  }
  return *value;
}

PathKind parse_path(const std::string& text) {
  if (text == "auto") return PathKind::automatic;
  if (text == "direct") return PathKind::direct;
  if (text == "wire") return PathKind::wire;
  reject("use auto, direct or wire");
}

bool parse_flag(const std::string& text) {
  if (text == "1" || text == "true" || text == "yes" || text == "on") return true;
  if (text == "0" || text == "false" || text == "no" || text == "off") return false;
  reject("use 1 or 0");
}

Duration parse_seconds(const std::string& what, const std::string& text) {
  return parse_duration(what, parse_number<double>(text) ? text + "s" : text);
}

std::uint32_t parse_count(const std::string& text, std::uint32_t most) {
  const auto count = parse_number<std::uint32_t>(text);
  if (!count || *count < 1 || *count > most) {
    reject("use a whole number from 1 to " + std::to_string(most));
  }
  return *count;
}

std::string parse_fabric(const std::string& text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '_' || c == '@' || c == '-';
  };
  if (text.size() > 48 || !std::ranges::all_of(text, plain)) {
    reject("a fabric's name has up to 48 letters, digits and the signs . _ @ -");
  }
  return text;
}

Duration parse_timeout(const std::string& text) {
  const Duration timeout = parse_seconds("the timeout", text);
  if (timeout < 1ms) reject("the timeout must be at least 1 ms");
  return timeout;
}

}  // namespace

Duration default_timeout() {
  Duration timeout = default_grace;
  read_variable("timeout", [&](const std::string& text) { timeout = parse_timeout(text); });
  return timeout;
}

Faults parse_faults(const std::string& text) {
  Faults faults;
  for (const auto& [key, value] : parse_pairs(text, "loss=0.01,seed=1")) {
    if (key == "loss") {
      faults.loss = probability(key, value);
    } else if (key == "reorder") {
      faults.reorder = probability(key, value);
    } else if (key == "duplicate") {
      faults.duplicate = probability(key, value);
    } else if (key == "corrupt") {
      faults.corrupt = probability(key, value);
    } else if (key == "delay") {
      faults.delay = parse_duration(key, value);
    } else if (key == "jitter") {
      faults.jitter = parse_duration(key, value);
    } else if (key == "seed") {
      const auto seed = parse_number<std::uint64_t>(value);
      if (!seed) reject("seed must be a whole number from 0 up, not " + quoted(value));
      faults.seed = *seed;
    } else {
      reject("there is no fault " + quoted(key) +
             "; use loss, reorder, duplicate, corrupt, delay, jitter or seed");
    }
  }
  return faults;
}

CaptureLimits parse_capture_limits(const std::string& text) {
  CaptureLimits limits;
  for (const auto& [key, value] : parse_pairs(text, "snaplen=128,count=1000,size=64MiB")) {
    const auto number = parse_number<std::uint64_t>(value);
    if (key == "snaplen") {
      if (number < 1U || number > 65535U) reject("snaplen must be from 1 to 65535 bytes");
      limits.snaplen = number.value_or(0);
    } else if (key == "count") {
      if (number < 1U) reject("count must be a whole number from 1 up");
      limits.count = number.value_or(0);
    } else if (key == "size") {
      limits.size = parse_size(value);
      if (limits.size < 4096) reject("size must be at least 4KiB");
    } else {
      reject("there is no limit " + quoted(key) + "; use snaplen, count or size");
    }
  }
  return limits;
}

void Settings::override(Duration& own_timeout, Tunables& tunables) const {
  if (like_hardware && own_timeout == default_grace) own_timeout = hardware_timeout;
  own_timeout = timeout.value_or(own_timeout);
  tunables = {max_registered.value_or(tunables.max_registered),
              moderation.value_or(tunables.moderation), queue_depth.value_or(tunables.queue_depth),
              eid_cache.value_or(tunables.eid_cache)};
}

Settings Settings::read(const std::map<std::string, std::string>& given, bool use_environment) {
  Settings settings;
  const auto with = [&](const std::string& name, const Apply& apply, Case letters = Case::lower) {
    const auto found = given.find(name);
    if (found != given.end()) {
      read_setting(name, found->second, apply, letters);
    } else if (use_environment) {
      read_variable(name, apply, letters);
    }
  };
  const auto only_flat = [&](bool wanted, const std::string& why) {
    if (wanted && !settings.fabric.empty()) reject("on a managed fabric " + why);
  };

  with(
      "fabric", [&](const std::string& text) { settings.fabric = parse_fabric(text); }, Case::kept);
  for (const char* key : {"node", "name", "partition"}) {
    const auto place = [&](const std::string& text) {
      // A variable is left over harmlessly, where fabric="" asks for the flat fabric.
      if (settings.fabric.empty() && (given.contains(key) || !given.contains("fabric"))) {
        reject("only a managed fabric has that; name one with fabric= or SOFTUB_FABRIC");
      }
      if (text.size() > 256 || text.find('\n') != std::string::npos) {
        reject("it must be one line of up to 256 characters");
      }
      settings.placement[key] = text;
    };
    with(key, place, Case::kept);
  }
  with("path", [&](const std::string& text) {
    settings.path = parse_path(text);
    only_flat(settings.path == PathKind::direct,
              "every packet goes through the switches; use path auto");
  });
  if (given.contains("key") || use_environment) {
    settings.key = read_key(given.contains("key") ? std::optional(given.at("key")) : std::nullopt);
  }
  with("trusted", [&](const std::string& text) { settings.trusted = parse_flag(text); });
  with("tcp", [&](const std::string& text) { settings.tcp = parse_flag(text); });
  with("permit_ptrace",
       [&](const std::string& text) { settings.permits_ptrace = parse_flag(text); });
  with("timeout", [&](const std::string& text) { settings.timeout = parse_timeout(text); });
  with("max_registered",
       [&](const std::string& text) { settings.max_registered = parse_size(text); });
  with("moderation",
       [&](const std::string& text) { settings.moderation = parse_seconds("it", text); });
  with("queue_depth",
       [&](const std::string& text) { settings.queue_depth = parse_count(text, max_queue_depth); });
  with("eid_cache",
       [&](const std::string& text) { settings.eid_cache = parse_count(text, 1U << 20); });
  with("faults", [&](const std::string& text) {
    settings.faults = parse_faults(text);
    only_flat(settings.faults.any(), "faults belong to links; give them an error_rate, or cut one");
    if (settings.faults.any() && settings.path == PathKind::direct) {
      reject("faults act on the wire, so they cannot be had with the direct path; use path auto");
    }
  });
  const auto capture = [&](const std::string& text) {
    only_flat(true, "ports are captured, not devices; use `softub capture --fabric NAME`");
    if (settings.path == PathKind::direct) {
      reject("a capture records the wire, so it cannot be had with the direct path; use path auto");
    }
    if (text.find('\0') != std::string::npos) reject("a file's name has no NUL");
    settings.capture = text;
  };
  with("capture", capture, Case::kept);
  with("capture_limits",
       [&](const std::string& text) { settings.capture_limits = parse_capture_limits(text); });
  with("inject", [&](const std::string& text) { settings.injection = parse_injection(text); });
  with("ports", [&](const std::string& text) { settings.ports = parse_ports(text); });
  with("peers", learn_hosts);
  with("address", [&](const std::string& text) {
    only_flat(true, "a device has a CNA, and listens on no address; leave it out");
    const Listening where = parse_address(text);
    settings.address = where.address;
    if (where.ports.low != 0) settings.ports = where.ports;
    if ((where.is_wildcard || !is_loopback(where.address)) && !settings.key && !settings.trusted) {
      reject(
          "beyond loopback, anyone on the network can read and forge this device's packets; make a "
          "key with `softub keygen FILE` and pass key=FILE or set SOFTUB_KEY, or if "
          "you trust them all, pass trusted=True or set SOFTUB_TRUSTED=1",
          "untrusted");
    }
  });
  return settings;
}

}  // namespace softub
