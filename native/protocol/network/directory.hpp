#pragma once

#include <map>
#include <unordered_map>

#include "protocol/network/ip_routes.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

// Where the UBFM says each EID and IP address is.
class Directory {
 public:
  // CNA 0 removes it. Returns where it was, or 0.
  Address set(Eid eid, Address cna, std::uint32_t upi) {
    const Address before = find(eid);
    const auto old = tenants_.find(before);
    if (old != tenants_.end() && old->second.eid == eid) tenants_.erase(old);
    cnas_.erase(eid);
    if (cna != 0) {
      cnas_[eid] = cna;
      tenants_[cna] = {eid, upi};
    }
    return before;
  }

  Address find(Eid eid) const {
    const auto found = cnas_.find(eid);
    return found != cnas_.end() ? found->second : 0;
  }

  // The UPIH and EIDH that the Entity at `cna` would send, for a packet that has none.
  EntityHeader sender(Address cna) const {
    const auto found = tenants_.find(cna);
    if (found == tenants_.end()) return {};
    return {.present = true, .upi = found->second.upi, .source = found->second.eid};
  }

  IpRoutes ip;

 private:
  struct Tenant {
    Eid eid;
    std::uint32_t upi = 0;
  };

  std::map<Eid, Address> cnas_;
  std::unordered_map<Address, Tenant> tenants_;
};

}  // namespace softub
