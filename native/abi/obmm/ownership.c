#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "descriptors.h"
#include "keeper.h"
#include "mappings.h"

static const char kCall[] = "obmm_set_ownership";

static int refuse(int error, const char* reason) {
  return softub_obmm_refuse(kCall, error, reason);
}

// The end of the pages from `start`, and before `end`, that this mapping has without a gap.
static uintptr_t piece_end(const struct obmm_mapping* mapping, uintptr_t start, uintptr_t end) {
  if (end > mapping->end) end = mapping->end;
  const uint8_t* rights = obmm_right_at(mapping, start);
  const uint8_t* gap = memchr(rights, kUnmapped, (end - start) / getpagesize());
  return gap == NULL ? end : start + (uintptr_t)(gap - rights) * getpagesize();
}

// Protects each page that holds more than `floor`: as `floor` if `lower`, or else as it holds.
static int protect_above(const struct obmm_mapping* mapping, uintptr_t start, uintptr_t end,
                         enum obmm_right floor, bool lower) {
  while (start < end) {
    const uintptr_t next = obmm_run_end(mapping, start, end);
    const enum obmm_right held = *obmm_right_at(mapping, start);
    if (held > floor &&
        obmm_next_mprotect((void*)start, next - start, obmm_prot_for(lower ? floor : held)) != 0) {
      return -1;
    }
    start = next;
  }
  return 0;
}

// Stores stop before the keeper writes back, and loads start only once it has fetched.
static int change(struct obmm_mapping* mapping, uintptr_t start, uintptr_t end,
                  enum obmm_right right) {
  const uint64_t offset = mapping->offset + (start - mapping->start);
  if (protect_above(mapping, start, end, right, true) != 0 ||
      obmm_hold(kCall, mapping, offset, end - start, right) != 0) {
    const int error = errno;
    protect_above(mapping, start, end, right, false);
    errno = error;
    return -1;
  }
  memset(obmm_right_at(mapping, start), right, (end - start) / getpagesize());
  return obmm_next_mprotect((void*)start, end - start, obmm_prot_for(right));
}

static int set(uint64_t id, uintptr_t start, uintptr_t end, enum obmm_right right) {
  for (uintptr_t at = start; at < end;) {
    const struct obmm_mapping* mapping = obmm_mapping_at(at);
    if (mapping == NULL || mapping->id != id) {
      return refuse(EFAULT, "part of the range is not a mapping of that device");
    }
    if ((start | end) % mapping->granule != 0) {
      return refuse(EINVAL, "the range must be aligned to the mapping's huge pages");
    }
    at = piece_end(mapping, at, end);
  }
  while (start < end) {
    struct obmm_mapping* mapping = obmm_mapping_at(start);
    const uintptr_t next = piece_end(mapping, start, end);
    if (change(mapping, start, next, right) != 0) return -1;
    start = next;
  }
  return 0;
}

int softub_obmm_set_ownership(int fd, uintptr_t start, uintptr_t end, int prot) {
  if ((prot & ~(PROT_READ | PROT_WRITE)) != 0) {
    return refuse(EINVAL, "prot must be made of PROT_READ and PROT_WRITE");
  }
  struct obmm_descriptor device;
  if (!obmm_identify(fd, &device)) {
    return refuse(fcntl(fd, F_GETFD) < 0 ? EBADF : ENOTTY, "fd is not an open OBMM device");
  }
  if (!device.cacheable) return refuse(EINVAL, "a device opened with O_SYNC has no ownership");
  if (start >= end || (start | end) % getpagesize() != 0) {
    return refuse(EINVAL, "the range must be one or more whole pages");
  }
  const enum obmm_right right = obmm_right_for(prot);
  if (right != kNone && device.access != O_RDWR && (right == kWrite || device.access != O_RDONLY)) {
    return refuse(EPERM, "the descriptor was not opened for that access");
  }
  obmm_lock();
  const int result = set(device.id, start, end, right);
  obmm_unlock();
  return result;
}
