#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <unordered_map>

#include "protocol/packet/ip.hpp"

namespace softub {

// Which NIC the UBFM says each IP prefix leads to. The longest prefix wins.
class IpRoutes {
 public:
  // `length` counts from the top of all 128 bits, and is at most 128.
  void add(IpAddress prefix, std::uint32_t length, Address cna, std::uint32_t npi) {
    (prefix.is_v4() ? v4_ : v6_)[length][masked(prefix, length)] = cna;
    npis_[cna] = npi;
  }

  // The NIC's CNA, or 0.
  Address find(IpAddress address) const {
    for (const auto& [length, routes] : address.is_v4() ? v4_ : v6_) {
      const auto found = routes.find(masked(address, length));
      if (found != routes.end()) return found->second;
    }
    return 0;
  }

  // 0, which is no partition, for an Entity that is not a NIC.
  std::uint32_t npi_of(Address cna) const {
    const auto found = npis_.find(cna);
    return found != npis_.end() ? found->second : 0;
  }

 private:
  struct Hash {
    std::size_t operator()(IpAddress address) const { return address.high * 31 + address.low; }
  };
  using ByLength =
      std::map<std::uint32_t, std::unordered_map<IpAddress, Address, Hash>, std::greater<>>;

  static IpAddress masked(IpAddress address, std::uint32_t length) {
    const auto top = [](std::uint32_t bits) {
      return bits == 0 ? 0 : ~std::uint64_t{0} << (64 - bits);
    };
    const std::uint32_t in_high = std::min(length, 64U);
    return {address.high & top(in_high), address.low & top(length - in_high)};
  }

  ByLength v4_;
  ByLength v6_;
  std::unordered_map<Address, std::uint32_t> npis_;
};

}  // namespace softub
