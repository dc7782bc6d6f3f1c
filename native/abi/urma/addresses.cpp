// EIDs as text and as IP addresses, and transport path handles.
#include <bit>
#include <cstring>

#include "abi/urma/handles.hpp"

namespace softub::urma {
namespace {

constexpr std::size_t max_tp_attributes = 65536;

// An EID of a managed fabric stands for itself, as an IPv6 address.
urma_net_addr_t ip_of(Eid eid) {
  if (!is_flat(eid)) {
    urma_net_addr_t address{.sin_family = AF_INET6, .prefix_len = 128};
    std::memcpy(&address.in6, to_urma(eid).raw, sizeof address.in6);
    return address;
  }
  urma_net_addr_t address{.sin_family = AF_INET, .prefix_len = 32};
  address.in4.s_addr = htonl(host_of(flat_address(eid)));
  return address;
}

Context& context_for(const Control& control, const urma_context_t* ctx) {
  return control.live<Context>(const_cast<urma_context_t*>(ctx), "ctx");
}

}  // namespace

SOFTUB_EXPORT void urma_u32_to_eid(uint32_t ipv4, urma_eid_t* eid) {
  if (eid != nullptr) *eid = to_urma({0, std::uint64_t{URMA_IPV4_MAP_IPV6_PREFIX} << 32 | ipv4});
}

SOFTUB_EXPORT int urma_str_to_eid(const char* text, urma_eid_t* eid) {
  return -status_call(__func__, [&] {
    require(text != nullptr && eid != nullptr && std::strlen(text) >= 3,
            "buf or eid is NULL, or buf is too short");
    if (inet_pton(AF_INET6, text, eid->raw) == 1) return;
    in_addr ipv4{};
    char* end = nullptr;
    const std::uint64_t number =
        inet_pton(AF_INET, text, &ipv4) == 1 ? ntohl(ipv4.s_addr) : std::strtoull(text, &end, 0);
    require((end == nullptr || *end == '\0') && number <= UINT32_MAX,
            "buf is not an IPv6 address, an IPv4 address or a 32-bit number");
    urma_u32_to_eid(number, eid);
  });
}

SOFTUB_EXPORT urma_net_addr_info_t* urma_get_net_addr_list(urma_context_t* ctx, uint32_t* count) {
  return pointer_call(__func__, [&] {
    const Control control;
    const Eid own = to_eid(context_for(control, ctx).eid);
    given(count, "cnt") = 1;
    auto* list = allocate<urma_net_addr_info_t>();
    list->netaddr = ip_of(own);
    return list;
  });
}

SOFTUB_EXPORT void urma_free_net_addr_list(urma_net_addr_info_t* addrs) { std::free(addrs); }

SOFTUB_EXPORT urma_status_t urma_get_ip_by_eid(const urma_context_t* ctx, const urma_eid_t* eid,
                                               urma_net_addr_t* addr) {
  return status_call(__func__, [&] {
    context_for(Control(), ctx);
    given(addr, "net_addr") = ip_of(to_eid(given(eid, "eid")));
  });
}

SOFTUB_EXPORT urma_status_t urma_get_eid_by_ip(const urma_context_t* ctx,
                                               const urma_net_addr_t* addr, urma_eid_t* eid) {
  return status_call(__func__, [&] {
    const Control control;
    const urma_eid_t own = context_for(control, ctx).eid;
    if (given(addr, "net_addr").sin_family == AF_INET6 && !is_flat(to_eid(own))) {
      std::memcpy(given(eid, "eid").raw, &addr->in6, sizeof addr->in6);
      return;
    }
    require(addr->sin_family == AF_INET && is_flat(to_eid(own)) &&
                addr->in4.s_addr == ip_of(to_eid(own)).in4.s_addr,
            "net_addr is not this context's own, and many EIDs can share any other");
    given(eid, "eid") = own;
  });
}

// The device opens channels by itself, so one handle stands for all those to a peer.
SOFTUB_EXPORT urma_status_t urma_get_tp_list(urma_context_t* ctx, urma_get_tp_cfg_t* cfg,
                                             uint32_t* count, urma_tp_info_t* tps) {
  return status_call(__func__, [&] {
    context_for(Control(), ctx);
    resolve_order(given(cfg, "cfg").trans_mode, URMA_DEF_ORDER);
    require(given(count, "tp_cnt") != 0, "tp_cnt is 0");
    given(tps, "tp_list").tp_handle = to_eid(cfg->peer_eid).low;
    *count = 1;
  });
}

// They are kept for urma_get_tp_attr, and change nothing.
SOFTUB_EXPORT urma_status_t urma_set_tp_attr(const urma_context_t* ctx, const uint64_t tp_handle,
                                             const uint8_t /*attr_cnt*/, const uint32_t attr_bitmap,
                                             const urma_tp_attr_value_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    auto& stored = context_for(control, ctx).tp_attributes;
    require(stored.size() < max_tp_attributes || stored.contains(tp_handle),
            "ctx already has attributes for 65,536 TPs", URMA_ENOMEM);
    stored[tp_handle] = {attr_bitmap, given(attr, "tp_attr")};
  });
}

SOFTUB_EXPORT urma_status_t urma_get_tp_attr(const urma_context_t* ctx, const uint64_t tp_handle,
                                             uint8_t* attr_cnt, uint32_t* attr_bitmap,
                                             urma_tp_attr_value_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    const auto& stored = context_for(control, ctx).tp_attributes;
    const auto found = stored.find(tp_handle);
    given(attr_bitmap, "tp_attr_bitmap") = found != stored.end() ? found->second.first : 0;
    given(attr, "tp_attr") = found != stored.end() ? found->second.second : urma_tp_attr_value_t{};
    given(attr_cnt, "tp_attr_cnt") = std::popcount(*attr_bitmap);
  });
}

}  // namespace softub::urma
