// Finding out what an address is.
#include "memory.hpp"

#include <sys/mman.h>

namespace {

enum Attribute : int {
  kMemoryType = 2,
  kIsManaged = 8,
  kDeviceOrdinal = 9,
  kIsLegacyIpcCapable = 10,
  kRangeStart = 11,
  kRangeSize = 12,
  kMappingSize = 18,
  kMappingBase = 19,
};

bool on_host(const Range& range) {
  return range.kind == Range::pinned || range.kind == Range::registered;
}

template <class Value>
void put(void* out, Value value) {
  *static_cast<Value*>(out) = value;
}

void describe(Address address, Attribute attribute, void* out) {
  Range* range = overlapping(ranges, address);
  const Mapping* mapping = range ? overlapping(range->mappings, address) : nullptr;
  switch (attribute) {
    case kMemoryType:
      return put<unsigned>(out, !mapping ? 0 : on_host(*range) ? 1 : 2);
    // cuda.h calls these two booleans and gives no width, so callers must start from zero.
    case kIsManaged:
      return put<bool>(out, false);
    case kIsLegacyIpcCapable:
      return put<bool>(out, mapping && range->kind == Range::allocated);
    case kDeviceOrdinal:
      return put<int>(out, mapping ? mapping->ordinal : -2);  // CU_DEVICE_INVALID
    case kRangeStart:
      return put<Address>(out, range ? range->base : 0);
    case kRangeSize:
      return put<std::size_t>(out, range ? range->size : 0);
    case kMappingBase:
      return put<Address>(out, mapping ? mapping->base : 0);
    case kMappingSize:
      return put<std::size_t>(out, mapping ? mapping->size : 0);
  }
  throw INVALID_VALUE;
}

}  // namespace

std::shared_ptr<std::byte> own_pages(void* pages, std::size_t size) {
  require(pages != MAP_FAILED, OUT_OF_MEMORY);
  return {static_cast<std::byte*>(pages), [size](std::byte* bytes) { munmap(bytes, size); }};
}

Range& add_range(Range::Kind kind, const Mapping& whole, std::shared_ptr<std::byte> bytes) {
  return ranges[whole.base] = {kind, whole.base, whole.size, bytes, {{whole.base, whole}}};
}

Range remove_range(Range::Kind kind, Address base, Result unknown) {
  synchronize_all();
  require(ranges.contains(base) && ranges[base].kind == kind, unknown);
  return std::move(ranges.extract(base).mapped());
}

Span resolve(Address address, std::size_t size, bool storing) {
  require(address != 0);
  Range* range = overlapping(ranges, address, size);
  if (!range) return {"pageable", reinterpret_cast<std::byte*>(address), nullptr};
  for (Address at = address; at - address < size;) {
    const Mapping* mapping = overlapping(range->mappings, at);
    require(mapping && (storing ? mapping->writable : mapping->readable));
    at = mapping->base + mapping->size;
  }
  constexpr const char* kKinds[] = {"device", "device", "imported", "pinned", "registered"};
  return {kKinds[range->kind], range->bytes.get() + (address - range->base), range->bytes};
}

EXPORT Result cuPointerGetAttributes(unsigned count, const Attribute* attributes, void** out,
                                     Address address) {
  return call(Needs::health, [&] {
    for (unsigned i = 0; i < count; ++i) describe(address, attributes[i], out[i]);
  });
}

EXPORT Result cuMemGetAddressRange_v2(Address* base, std::size_t* size, Address address) {
  return call(Needs::context, [&] {
    Range* range = overlapping(ranges, address);
    const Mapping* mapping = range ? overlapping(range->mappings, address) : nullptr;
    require(mapping, NOT_FOUND);
    if (base) *base = mapping->base;
    if (size) *size = mapping->size;
  });
}
