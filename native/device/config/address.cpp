#include "device/config/address.hpp"

#include <ifaddrs.h>
#include <linux/if.h>
#include <netdb.h>

#include <algorithm>
#include <cstring>

#include "carriers/udp/socket.hpp"
#include "device/config/text.hpp"

namespace softub {
namespace {

using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Of a name with both kinds of address, the IPv4 ones, unless `family` says otherwise.
Resolved resolve_host(const std::string& host, int family = AF_UNSPEC) {
  addrinfo* found = nullptr;
  const auto ask = [&](int wanted) {
    const addrinfo hints{.ai_family = wanted, .ai_socktype = SOCK_DGRAM};
    return getaddrinfo(host.c_str(), nullptr, &hints, &found);
  };
  const int error = family == AF_UNSPEC && ask(AF_INET) == 0 ? 0 : ask(AF_INET6);
  if (error != 0) {
    reject(quoted(host) + " is not an " + (family == AF_INET6 ? "IPv6" : "IP") +
           " address or a known host: " + gai_strerror(error));
  }
  return {found, freeaddrinfo};
}

const in6_addr* ipv6_host_in(const sockaddr* name) {
  return name->sa_family == AF_INET6 ? &reinterpret_cast<const sockaddr_in6*>(name)->sin6_addr
                                     : nullptr;
}

// A link-local address means nothing without an interface, which differs from host to host.
bool can_be_given_to_peers(const sockaddr* name) {
  const in6_addr* host = ipv6_host_in(name);
  if (host == nullptr || IN6_IS_ADDR_V4MAPPED(host)) {
    const std::uint32_t v4 = host_of(learn_address(name));
    return v4 != 0 && v4 < 0xE000'0000;
  }
  return !IN6_IS_ADDR_MULTICAST(host) && !IN6_IS_ADDR_LINKLOCAL(host);
}

// The source of the default route, or else the address of the first interface that is up, or 0.
Address outward_address(int family) {
  // These are reserved for documentation, so only a default route leads to them.
  const Resolved far = resolve_host(family == AF_INET ? "203.0.113.255" : "2001:db8:ffff::1");
  const SocketAddress source = SocketAddress::of(route_to(learn_address(far->ai_addr)));
  if (source.family() == family && can_be_given_to_peers(source.get()) &&
      !is_loopback(source.address())) {
    return with_port(learn_address(source.get()), 0);
  }
  ifaddrs* list = nullptr;
  checked(getifaddrs(&list), "listing this host's addresses");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(list, freeifaddrs);
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == family &&
        (each->ifa_flags & (IFF_LOWER_UP | IFF_LOOPBACK)) == IFF_LOWER_UP &&
        can_be_given_to_peers(each->ifa_addr)) {
      return learn_address(each->ifa_addr);
    }
  }
  return 0;
}

Listening parse_host(const std::string& host) {
  const Resolved found = resolve_host(host);
  const in6_addr* v6 = ipv6_host_in(found->ai_addr);
  const Address address = learn_address(found->ai_addr);
  if (address == 0 || (v6 != nullptr && IN6_IS_ADDR_UNSPECIFIED(v6))) {
    // As for other servers, [::] stands for both families.
    Address chosen = address != 0 ? outward_address(AF_INET6) : 0;
    if (chosen == 0) chosen = outward_address(AF_INET);
    return {chosen != 0 ? chosen : ip_address(INADDR_LOOPBACK, 0), {}, true};
  }
  if (!can_be_given_to_peers(found->ai_addr)) {
    reject("peers find the device by its address, which cannot be multicast or IPv6 link-local");
  }
  return {address};
}

}  // namespace

PortRange parse_ports(const std::string& text) {
  const std::vector<std::string> ends = split(text, '-');
  const auto low = parse_number<std::uint16_t>(ends.front());
  const auto high = parse_number<std::uint16_t>(ends.back());
  if (ends.size() != 2 || !low || !high || *low == 0 || *low > *high) {
    reject("a range of ports is LOW-HIGH, from 1 to 65535, such as 4800-4899");
  }
  return {*low, *high};
}

PortRange default_ports() {
  PortRange ports;
  read_variable("ports", [&](const std::string& text) { ports = parse_ports(text); });
  return ports;
}

Listening parse_address(const std::string& text) {
  std::vector<std::string> parts = split(text, ':');
  if (text.starts_with('[')) {
    const std::size_t end = text.find(']');
    parts = split(end == std::string::npos ? text : text.substr(end + 1), ':');
    if (parts.size() > 2 || !parts[0].empty()) reject("use [HOST], [HOST]:PORT or [HOST]:LOW-HIGH");
    parts[0] = text.substr(1, end - 1);
  } else if (parts.size() > 2) {
    parts = {text};
  }
  const bool has_range = parts.size() == 2 && parts[1].find('-', 1) != std::string::npos;
  const auto port = parts.size() == 2 && !has_range ? parse_number<std::uint16_t>(parts[1]) : 0;
  if (!port) reject("the port must be a number from 0 to 65535, or a range such as 4800-4899");
  const PortRange ports = has_range ? parse_ports(parts[1]) : PortRange{};
  const Listening host = parse_host(parts[0]);
  return {with_port(host.address, *port), ports, host.is_wildcard};
}

void learn_hosts(const std::string& text) {
  for (std::string host : split(text, ',')) {
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    if (host.empty()) continue;
    const Resolved found = resolve_host(host, AF_INET6);
    for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
      learn_address(each->ai_addr);
    }
  }
}

}  // namespace softub
