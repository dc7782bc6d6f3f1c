#include "device/settings.hpp"

#include <netdb.h>
#include <netinet/in.h>

#include "device/error.hpp"
#include "device/text.hpp"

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

Address parse_address(const std::string& text) {
  const std::vector<std::string> parts = split(text, ':');
  if (parts.size() > 2) reject("use HOST or HOST:PORT with an IPv4 host; IPv6 is not supported");
  const auto port = parts.size() == 2 ? parse_number<std::uint16_t>(parts[1]) : 0;
  if (!port) reject("the port must be a number from 0 to 65535");

  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(parts[0].c_str(), nullptr, &hints, &found); error != 0) {
    reject(quoted(parts[0]) + " is not an IPv4 address or a known host: " + gai_strerror(error));
  }
  const std::uint32_t host = ntohl(reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_addr.s_addr);
  freeaddrinfo(found);
  if (host == 0 || host >= 0xE0000000) {
    reject("name one address of this host, since peers find the device by it");
  }
  return ip_address(host, *port);
}

Duration parse_timeout(const std::string& text) {
  const Duration timeout =
      parse_duration("the timeout", parse_number<double>(text) ? text + "s" : text);
  if (timeout < 1ms) reject("the timeout must be at least 1 ms");
  return timeout;
}

}  // namespace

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

Settings Settings::read(const std::map<std::string, std::string>& given) {
  Settings settings;
  const auto with = [&](const std::string& name, auto apply) {
    const auto found = given.find(name);
    if (found != given.end()) {
      read_setting(name, found->second, apply);
    } else {
      read_variable(name, apply);
    }
  };
  with("path", [&](const std::string& text) { settings.path = parse_path(text); });
  with("trusted", [&](const std::string& text) { settings.trusted = parse_flag(text); });
  with("timeout", [&](const std::string& text) { settings.profile.timeout = parse_timeout(text); });
  with("faults", [&](const std::string& text) {
    settings.faults = parse_faults(text);
    if (settings.faults.any() && settings.path == PathKind::direct) {
      reject("faults act on the wire, so they cannot be had with the direct path; use path auto");
    }
  });
  with("inject", [&](const std::string& text) { settings.injection = parse_injection(text); });
  with("address", [&](const std::string& text) {
    settings.address = parse_address(text);
    if (host_of(settings.address) >> 24 != 127 && !settings.trusted) {
      reject(
          "beyond loopback, anyone on the network can read and forge this device's packets; if "
          "you trust them all, pass trusted=True or set SOFTUB_TRUSTED=1");
    }
  });
  return settings;
}

}  // namespace softub
