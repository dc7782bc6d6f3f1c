#include "carriers/socket_address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <pthread.h>

#include <array>
#include <cstring>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <unordered_map>

#include "protocol/base/recent_map.hpp"

namespace softub {
namespace {

constexpr std::size_t max_ipv6_hosts = 65536;

// Every process must come to the same value, since EIDs and checksums hold it.
Address hash_of_host(const in6_addr& host) {
  std::uint64_t hash = 0;
  for (const std::uint8_t byte : host.s6_addr) {
    hash = (hash ^ byte) * 0x9E37'79B9'7F4A'7C15;
    hash ^= hash >> 29;
  }
  return with_port(hash | ipv6_marks, 0);
}

class Ipv6Hosts {
 public:
  // Never destroyed, since controller threads may outlive main().
  static Ipv6Hosts& all() {
    static Ipv6Hosts* const instance = [] {
      const auto unlock = [] { all().mutex_.unlock(); };
      pthread_atfork([] { all().mutex_.lock(); }, unlock, unlock);
      return new Ipv6Hosts;
    }();
    return *instance;
  }

  void learn(const in6_addr& host) {
    const std::lock_guard lock(mutex_);
    const Address hash = hash_of_host(host);
    if (learned_.size() >= max_ipv6_hosts && !learned_.contains(hash)) {
      throw std::length_error("this process knows 65,536 IPv6 hosts, which is the limit");
    }
    learned_.emplace(hash, host);
  }

  // Anyone can send from made-up hosts, so these push out only each other.
  Address hear(const in6_addr& host) {
    const Address hash = hash_of_host(host);
    const std::lock_guard lock(mutex_);
    heard_.set(hash, host);
    return hash;
  }

  std::optional<in6_addr> find(Address hash) {
    const std::lock_guard lock(mutex_);
    const auto found = learned_.find(hash);
    return found != learned_.end() ? found->second : heard_.find(hash);
  }

  void hear_own() {
    ifaddrs* list = nullptr;
    if (getifaddrs(&list) != 0) return;
    for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != AF_INET6) continue;
      hear(reinterpret_cast<const sockaddr_in6*>(each->ifa_addr)->sin6_addr);
    }
    freeifaddrs(list);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Address, in6_addr> learned_{
      {hash_of_host(in6addr_loopback), in6addr_loopback}};
  RecentMap<Address, in6_addr, max_ipv6_hosts> heard_;
};

// An IPv4 host in its IPv6 form counts as IPv4.
template <typename Hash>
Address address_from(const sockaddr* name, Hash hash) {
  if (name->sa_family == AF_INET) {
    sockaddr_in v4;
    std::memcpy(&v4, name, sizeof v4);
    return ip_address(ntohl(v4.sin_addr.s_addr), ntohs(v4.sin_port));
  }
  if (name->sa_family != AF_INET6) return 0;
  sockaddr_in6 v6;
  std::memcpy(&v6, name, sizeof v6);
  const bool mapped = IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr);
  return with_port(mapped ? ip_address(ntohl(v6.sin6_addr.s6_addr32[3]), 0) : hash(v6.sin6_addr),
                   ntohs(v6.sin6_port));
}

}  // namespace

SocketAddress::SocketAddress(Address address) {
  if (!is_ipv6(address)) {
    const sockaddr_in v4{AF_INET, htons(port_of(address)), {htonl(host_of(address))}, {}};
    std::memcpy(&name_, &v4, sizeof v4);
    return;
  }
  Ipv6Hosts& hosts = Ipv6Hosts::all();
  std::optional<in6_addr> host = hosts.find(with_port(address, 0));
  if (!host) {
    hosts.hear_own();
    host = hosts.find(with_port(address, 0));
  }
  if (host) name_ = {AF_INET6, htons(port_of(address)), 0, *host, 0};
}

SocketAddress SocketAddress::of(const Fd& socket) {
  SocketAddress name;
  socklen_t size = name.size();
  getsockname(socket.get(), name.get(), &size);
  return name;
}

Address SocketAddress::address() const {
  return address_from(get(), [](const in6_addr& host) { return Ipv6Hosts::all().hear(host); });
}

Address learn_address(const sockaddr* name) {
  return address_from(name, [](const in6_addr& host) {
    Ipv6Hosts::all().learn(host);
    return hash_of_host(host);
  });
}

std::string host_text(Address address) {
  const SocketAddress name(address);
  const std::size_t offset =
      is_ipv6(address) ? offsetof(sockaddr_in6, sin6_addr) : offsetof(sockaddr_in, sin_addr);
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(name.family(), reinterpret_cast<const char*>(name.get()) + offset, text.data(),
            text.size());
  return text.data();
}

std::string address_text(Address address) {
  std::string host = host_text(address);
  if (is_ipv6(address)) host = "[" + (host.empty() ? "an IPv6 host" : host) + "]";
  return host + ":" + std::to_string(port_of(address));
}

bool is_loopback(Address address) {
  return is_ipv6(address) ? with_port(address, 0) == hash_of_host(in6addr_loopback)
                          : host_of(address) >> 24 == IN_LOOPBACKNET;
}

}  // namespace softub
