// mmap and its kin, for /dev/obmm_shmdev<id>. Other memory costs a comparison or two.

#include <errno.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../obmm/keeper.h"
#include "../obmm/map.h"
#include "../obmm/mappings.h"
#include "../obmm/windows.h"
#include "override.h"

// An allocator calls these as it starts, when dlsym, which may allocate, is not safe.
#define NEXT_OR_KERNEL(type, name, ...) \
  (found_##name != NULL ? found_##name(__VA_ARGS__) : (type)syscall(SYS_##name, __VA_ARGS__))

// MADV_COLD, MADV_PAGEOUT and MADV_DONTNEED_LOCKED, which older headers lack.
enum { kCold = 20, kPageOut = 21, kDontNeedLocked = 24 };

static bool is_device_memory(const void* address, size_t length) {
  if (!obmm_may_overlap(address, length)) return false;
  obmm_lock();
  const bool overlaps = obmm_overlaps(address, length);
  obmm_unlock();
  return overlaps;
}

static int refuse_to_split(const char* call) {
  return softub_obmm_refuse(call, EINVAL, "that would cut through a huge page");
}

static void* map_over(void* address, size_t length, int prot, int flags, int fd, off_t offset) {
  void* placed = MAP_FAILED;
  obmm_lock();
  if (obmm_splits(address, length)) {
    refuse_to_split("mmap");
  } else if (obmm_vacate("mmap", address, length, true) == 0) {
    placed = obmm_next_mmap(address, length, prot, flags, fd, offset);
  }
  if (placed != MAP_FAILED) obmm_release(placed, length);
  obmm_unlock();
  return placed;
}

OVERRIDE(void*, mmap, void* address, size_t length, int prot, int flags, int fd, off_t offset) {
  const bool has_file = (flags & MAP_ANONYMOUS) == 0;
  struct obmm_descriptor device;
  // The kernel refuses to map a device's descriptor, so only a failure needs a closer look. But a
  // fixed mapping that fails has already unmapped what was there.
  if ((flags & MAP_FIXED) == 0) {
    void* placed = obmm_next_mmap(address, length, prot, flags, fd, offset);
    if (placed != MAP_FAILED || !has_file || !obmm_identify(fd, &device)) return placed;
  } else if (!has_file || !obmm_identify(fd, &device)) {
    return (obmm_may_overlap(address, length) ? map_over : obmm_next_mmap)(address, length, prot,
                                                                           flags, fd, offset);
  }
  return obmm_map(&device, address, length, prot, flags, (uint64_t)offset);
}

SOFTUB_EXPORT __typeof__(shim_mmap) shim_mmap64 __asm__("mmap64") __attribute__((alias("mmap")));

void* obmm_next_mmap(void* address, size_t length, int prot, int flags, int fd, off_t offset) {
  return NEXT_OR_KERNEL(void*, mmap, address, length, (long)prot, (long)flags, (long)fd, offset);
}

OVERRIDE(int, munmap, void* address, size_t length) {
  if (!obmm_may_overlap(address, length)) return obmm_next_munmap(address, length);
  obmm_lock();
  int result = obmm_splits(address, length) ? refuse_to_split("munmap")
                                            : obmm_vacate("munmap", address, length, false);
  if (result == 0) result = obmm_unmap_around_windows(address, length);
  if (result == 0) obmm_release(address, length);
  obmm_unlock();
  return result;
}

int obmm_next_munmap(void* address, size_t length) {
  return NEXT_OR_KERNEL(int, munmap, address, length);
}

static int refuse_to_protect(void) {
  return softub_obmm_refuse("mprotect", EOPNOTSUPP, "use obmm_set_ownership on OBMM memory");
}

OVERRIDE(int, mprotect, void* address, size_t length, int prot) {
  if (is_device_memory(address, length)) return refuse_to_protect();
  return obmm_next_mprotect(address, length, prot);
}

int obmm_next_mprotect(void* address, size_t length, int prot) {
  return NEXT_OR_KERNEL(int, mprotect, address, length, (long)prot);
}

OVERRIDE(int, pkey_mprotect, void* address, size_t length, int prot, int key) {
  if (is_device_memory(address, length)) return refuse_to_protect();
  return NEXT(pkey_mprotect)(address, length, prot, key);
}

OVERRIDE(void*, mremap, void* address, size_t length, size_t new_length, int flags, ...) {
  void* target = NULL;
  // Any flag but MREMAP_MAYMOVE comes with an address.
  if ((flags & ~MREMAP_MAYMOVE) != 0) {
    va_list rest;
    va_start(rest, flags);
    target = va_arg(rest, void*);
    va_end(rest);
  }
  if (is_device_memory(address, length != 0 ? length : 1) ||
      ((flags & MREMAP_FIXED) != 0 && is_device_memory(target, new_length))) {
    softub_obmm_refuse("mremap", EOPNOTSUPP, "OBMM memory cannot be remapped");
    return MAP_FAILED;
  }
  return NEXT_OR_KERNEL(void*, mremap, address, length, new_length, (long)flags, target);
}

OVERRIDE(int, madvise, void* address, size_t length, int advice) {
  const bool drops = advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_REMOVE ||
                     advice == kCold || advice == kPageOut || advice == kDontNeedLocked;
  if ((drops || advice == MADV_DOFORK) && is_device_memory(address, length)) {
    return softub_obmm_refuse("madvise", EINVAL, "OBMM memory is pinned, and is not inherited");
  }
  return obmm_next_madvise(address, length, advice);
}

int obmm_next_madvise(void* address, size_t length, int advice) {
  return NEXT_OR_KERNEL(int, madvise, address, length, (long)advice);
}
