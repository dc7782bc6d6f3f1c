// Page-locked host memory.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>

#include "memory.hpp"

namespace {

constexpr unsigned kRegisterReadOnly = 8;

void require_lockable(std::size_t size) {
  require(size != 0);
  const std::size_t limit = driver.settings["pinned_bytes"];
  require(size <= limit && driver.counters["locked_bytes"] + size <= limit, OUT_OF_MEMORY);
}

void count_locked(const char* kind, std::int64_t change) {
  count(kind, change);
  count("locked_bytes", change);
  auto& peak = driver.counters["peak_locked_bytes"];
  peak = std::max(peak, driver.counters["locked_bytes"]);
}

// Checks the rights to these bytes, and returns whether one shared mapping holds them all.
bool check_mapped(Address address, std::size_t size, bool storing) {
  std::ifstream maps("/proc/self/maps");
  Address reached = address;
  for (std::string line; std::getline(maps, line);) {
    Address start = 0, end = 0;
    char rights[5] = {};
    std::sscanf(line.c_str(), "%lx-%lx %4s", &start, &end, rights);
    if (end <= reached) continue;
    require(start <= reached && rights[0] == 'r' && (!storing || rights[1] == 'w'));
    if (end >= address + size) return reached == address && rights[3] == 's';
    reached = end;
  }
  throw INVALID_VALUE;
}

// A GPU holds on to the pages, whatever is mapped at their address later. That can be imitated only
// for shared memory, which can be mapped a second time.
std::shared_ptr<std::byte> hold_pages(std::byte* bytes, std::size_t size, bool shared) {
  const std::size_t skew = reinterpret_cast<Address>(bytes) % kPage;
  void* again = shared ? mremap(bytes - skew, 0, skew + size, MREMAP_MAYMOVE) : MAP_FAILED;
  if (again == MAP_FAILED) return {std::shared_ptr<void>(), bytes};
  return {own_pages(again, skew + size), static_cast<std::byte*>(again) + skew};
}

}  // namespace

EXPORT Result cuMemHostAlloc(void** pointer, std::size_t size, unsigned flags) {
  return call(Needs::safe, [&] {
    require(flags < 8);
    require_lockable(size);
    const auto bytes = own_pages(
        mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), size);
    *pointer = std::memset(bytes.get(), kGarbage, size);
    const auto base = reinterpret_cast<Address>(*pointer);
    add_range(Range::pinned, {base, size, current_gpu().ordinal}, bytes);
    count_locked("pinned_bytes", size);
  });
}

EXPORT Result cuMemFreeHost(Address address) {
  return call(Needs::safe,
              [&] { count_locked("pinned_bytes", -remove_range(Range::pinned, address).size); });
}

EXPORT Result cuMemHostRegister_v2(std::byte* pointer, std::size_t size, unsigned flags) {
  return call(Needs::safe, [&] {
    const auto base = reinterpret_cast<Address>(pointer);
    const bool writable = !(flags & kRegisterReadOnly);
    require(flags < 16);
    if (const Range* taken = overlapping(ranges, base, size)) {
      throw taken->kind == Range::registered ? HOST_MEMORY_ALREADY_REGISTERED : INVALID_VALUE;
    }
    const bool shared = check_mapped(base, size, writable);
    require_lockable(size);
    add_range(Range::registered, {base, size, current_gpu().ordinal, nullptr, true, writable},
              hold_pages(pointer, size, shared));
    count_locked("registered_bytes", size);
  });
}

EXPORT Result cuMemHostUnregister(Address address) {
  return call(Needs::safe, [&] {
    const Range range = remove_range(Range::registered, address, HOST_MEMORY_NOT_REGISTERED);
    count_locked("registered_bytes", -range.size);
  });
}
