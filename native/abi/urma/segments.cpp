// Token ids, and registered and imported segments.
#include "abi/urma/segments.hpp"

#include <sys/mman.h>
#include <unistd.h>

namespace softub::urma {
namespace {

std::uint8_t rights_of(std::uint32_t access) {
  const auto has = [&](std::uint32_t bits) { return (access & bits) == bits; };
  require(!has(URMA_ACCESS_LOCAL_ONLY) || access == URMA_ACCESS_LOCAL_ONLY,
          "flag.access LOCAL_ONLY excludes the other bits");
  require(!has(URMA_ACCESS_WRITE) || has(URMA_ACCESS_READ), "flag.access WRITE needs READ");
  require(!has(URMA_ACCESS_ATOMIC) || has(URMA_ACCESS_READ | URMA_ACCESS_WRITE),
          "flag.access ATOMIC needs READ and WRITE");
  return (has(URMA_ACCESS_READ) ? may_read : 0) | (has(URMA_ACCESS_WRITE) ? may_write : 0) |
         (has(URMA_ACCESS_ATOMIC) ? may_atomic : 0);
}

ByteSpan memory_of(const urma_seg_t& seg) {
  return {reinterpret_cast<std::byte*>(seg.ubva.va), seg.len};
}

// Hardware would fail to pin it. Here, a peer's access to it would crash this process.
void require_mapped(std::uint64_t address, std::uint64_t length) {
  const std::uint64_t offset = address % sysconf(_SC_PAGESIZE);
  require(msync(reinterpret_cast<void*>(address - offset), length + offset, MS_ASYNC) == 0,
          "seg_cfg->va and len reach memory that is not mapped");
}

// Segments may overlap, and what another still covers stays usable.
std::vector<ByteSpan> unregistered_parts(const Entity& entity, ByteSpan memory) {
  const auto base = reinterpret_cast<std::uint64_t>(memory.data());
  std::vector<ByteSpan> parts;
  std::uint64_t next = base;
  for (const auto& [start, end] : entity.ranges) {
    if (start >= base + memory.size()) break;
    if (start > next) parts.push_back(memory.subspan(next - base, start - next));
    next = std::max(next, end);
  }
  if (next - base < memory.size()) parts.push_back(memory.subspan(next - base));
  return parts;
}

urma_seg_attr_t attributes_of(const urma_seg_cfg_t& cfg) {
  urma_seg_attr_t attr{};
  attr.bs.token_policy = cfg.flag.bs.token_policy;
  attr.bs.cacheable = cfg.flag.bs.cacheable;
  attr.bs.dsva = cfg.flag.bs.dsva;
  attr.bs.access = cfg.flag.bs.access;
  attr.bs.non_pin = cfg.flag.bs.non_pin;
  attr.bs.user_iova = cfg.flag.bs.user_iova;
  attr.bs.user_token_id = cfg.flag.bs.token_id_valid;
  return attr;
}

std::unique_ptr<TokenId> new_token_id(Context& context, urma_token_id_flag_t flag) {
  auto token = new_handle<TokenId>(context);
  const Guard guard = context.device().lock();
  token->token_id = context.device().segments().allocate_token_id();
  token->flag = flag;
  return token;
}

void free_token_id(const urma_token_id_t& token) {
  Device& device = context_of(token).device();
  const Guard guard = device.lock();
  device.segments().free_token_id(token.token_id);
}

TokenId& callers_token_id(const Control& control, const Context& context,
                          const urma_seg_cfg_t& cfg) {
  auto& token = control.live_in<TokenId>(context, cfg.token_id, "seg_cfg->token_id");
  const std::uint64_t page = sysconf(_SC_PAGESIZE);
  if (token.flag.bs.multi_seg != 0) {
    require(cfg.va % page == 0 && cfg.len % page == 0,
            "with a multi_seg token id, seg_cfg->va and len must be whole pages");
  }
  return token;
}

}  // namespace

bool is_registered(const Entity& entity, const urma_target_seg_t* hint, std::uint64_t address,
                   std::uint64_t length) {
  const auto within = [&](std::uint64_t start, std::uint64_t end) {
    return start <= address && address <= end && length <= end - address;
  };
  if (entity.segments.contains(hint) &&
      within(hint->seg.ubva.va, hint->seg.ubva.va + hint->seg.len))
    return true;
  for (auto range = entity.ranges.upper_bound(address); range != entity.ranges.begin();) {
    --range;
    if (within(range->first, range->second)) return true;
  }
  return false;
}

SOFTUB_EXPORT urma_token_id_t* urma_alloc_token_id_ex(urma_context_t* ctx,
                                                      urma_token_id_flag_t flag) {
  return pointer_call(__func__, [&] {
    const Control control;
    return control.publish<urma_token_id_t>(new_token_id(control.live<Context>(ctx, "ctx"), flag));
  });
}

SOFTUB_EXPORT urma_token_id_t* urma_alloc_token_id(urma_context_t* ctx) {
  return urma_alloc_token_id_ex(ctx, {});
}

SOFTUB_EXPORT urma_status_t urma_free_token_id(urma_token_id_t* pointer) {
  return status_call(__func__, [&] {
    const Control control;
    auto& token = control.live<TokenId>(pointer, "token_id");
    require(token.users == 0, "token_id is still used by a segment");
    free_token_id(token);
    control.destroy<urma_token_id_t>(token);
  });
}

SOFTUB_EXPORT urma_target_seg_t* urma_register_seg(urma_context_t* ctx, urma_seg_cfg_t* cfg) {
  return pointer_call(__func__, [&] {
    const Control control;
    auto& context = control.live<Context>(ctx, "ctx");
    require(given(cfg, "seg_cfg").va != 0, "seg_cfg->va is 0");
    require(cfg->va + cfg->len > cfg->va, "seg_cfg->len is 0 or runs past the end of memory");
    require((cfg->flag.bs.token_id_valid != 0) == (cfg->token_id != nullptr),
            "seg_cfg->flag.token_id_valid must say whether token_id is given");
    const Permission permission{
        .rights = rights_of(cfg->flag.bs.access),
        .checks_token = token_under(cfg->flag.bs.token_policy, &cfg->token_value).has_value(),
        .primary = cfg->token_value.token,
        .backup = cfg->token_value.token,
    };
    require_mapped(cfg->va, cfg->len);

    auto segment = new_handle<Segment>(context);
    if (cfg->token_id == nullptr) segment->own_token_id = new_token_id(context, {});
    TokenId& token = cfg->token_id != nullptr ? callers_token_id(control, context, *cfg)
                                              : *segment->own_token_id;
    segment->seg = {{context.eid, 0, cfg->va}, cfg->len, attributes_of(*cfg), token.token_id};
    segment->user_ctx = cfg->user_ctx;
    segment->token_id = &token;
    segment->token_value = cfg->token_value.token;

    Entity& entity = *context.entity;
    const Guard guard = entity.device->lock();
    Segments& segments = entity.device->segments();
    bool charged = false;
    try {
      segments.charge(cfg->len);
      charged = true;
      segments.grant(token.token_id, memory_of(segment->seg), permission);
    } catch (const Error&) {
      if (charged) segments.refund(cfg->len);
      if (segment->own_token_id) segments.free_token_id(token.token_id);
      throw;
    }
    entity.segments.insert(segment.get());
    entity.ranges.emplace(cfg->va, cfg->va + cfg->len);
    ++token.users;
    return control.publish<urma_target_seg_t>(std::move(segment));
  });
}

SOFTUB_EXPORT urma_status_t urma_unregister_seg(urma_target_seg_t* pointer) {
  return status_call(__func__, [&] {
    const Control control;
    auto& segment = control.live<Segment>(pointer, "target_seg");
    require(!segment.target, "target_seg is imported; use urma_unimport_seg");
    Entity& entity = *context_of(segment).entity;
    Device& device = *entity.device;
    const std::uint64_t start = segment.seg.ubva.va;
    const std::uint32_t token_id = segment.token_id->token_id;
    {
      Guard guard = device.lock();
      device.segments().withdraw(token_id, start);
      require(device.segments().wait_until_unused(
                  guard, token_id, monotonic_now() + device.endpoint().profile.timeout),
              "a process on this host is stopped in mid-copy; keep the memory and try again",
              URMA_ETIMEOUT);
      device.segments().refund(segment.seg.len);
      entity.segments.erase(&segment);
      auto range = entity.ranges.lower_bound(start);
      while (range->second != start + segment.seg.len) ++range;
      entity.ranges.erase(range);
      for (const ByteSpan part : unregistered_parts(entity, memory_of(segment.seg))) {
        device.coherence().forget({reinterpret_cast<std::uintptr_t>(part.data()), part.size()});
        device.withdraw(guard, part);
      }
    }
    --static_cast<TokenId*>(segment.token_id)->users;
    if (segment.own_token_id) free_token_id(*segment.own_token_id);
    control.destroy<urma_target_seg_t>(segment);
  });
}

SOFTUB_EXPORT urma_status_t urma_get_seg_ctx(urma_target_seg_t* pointer, urma_seg_t** out,
                                             uint32_t* len) {
  return status_call(__func__, [&] {
    const Control control;
    const auto& segment = control.live<Segment>(pointer, "tseg");
    given(len, "size") = sizeof(urma_seg_t);
    given(out, "seg");
    *(*out = allocate<urma_seg_t>()) = segment.seg;
  });
}

SOFTUB_EXPORT void urma_put_seg_ctx(urma_seg_t* seg) { std::free(seg); }

SOFTUB_EXPORT urma_target_seg_t* urma_import_seg(urma_context_t* ctx, urma_seg_t* seg,
                                                 urma_token_t* token, uint64_t /*addr*/,
                                                 urma_import_seg_flag_t /*flag*/) {
  return pointer_call(__func__, [&] {
    const Control control;
    auto segment = new_handle<Segment>(control.live<Context>(ctx, "ctx"));
    segment->seg = given(seg, "seg");
    token_under(seg->attr.bs.token_policy, token);
    segment->token_value = token != nullptr ? token->token : 0;
    const urma_eid_t home = seg->ubva.eid;  // copied, because the struct is packed
    segment->target = std::make_shared<Target>(
        to_eid(home), Target::Segment{seg->token_id, segment->token_value, seg->ubva.va});
    return control.publish<urma_target_seg_t>(std::move(segment));
  });
}

SOFTUB_EXPORT urma_status_t urma_unimport_seg(urma_target_seg_t* pointer) {
  return status_call(__func__, [&] {
    const Control control;
    auto& segment = control.live<Segment>(pointer, "tseg");
    require(segment.target != nullptr, "tseg is registered here; use urma_unregister_seg");
    control.destroy<urma_target_seg_t>(segment);
  });
}

}  // namespace softub::urma
