#include "map.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ub/obmm.h>
#include <unistd.h>

#include "keeper.h"
#include "mappings.h"
#include "messages.h"
#include "windows.h"

struct wish {
  const struct obmm_descriptor* device;
  void* address;
  size_t length;
  enum obmm_right right;
  int fixed;  // MAP_FIXED, MAP_FIXED_NOREPLACE or neither
  uint64_t offset;
  size_t granule;
};

static int refuse(int error, const char* reason) {
  return softub_obmm_refuse("mmap", error, reason);
}

static int check(const struct wish* wish, int flags) {
  const int type = flags & MAP_TYPE;
  const int access = wish->device->access;
  const uintptr_t fixed_at = wish->fixed != 0 ? (uintptr_t)wish->address : 0;
  if (obmm_strictness() == kMisspelt) {
    return softub_obmm_complain("mmap", EINVAL, "SOFTUB_OBMM_STRICT takes 0, 1 or abort");
  }
  if (access != O_RDWR && (access != O_RDONLY || (wish->right == kWrite && type != MAP_PRIVATE))) {
    return refuse(EACCES, "the descriptor was not opened for that access");
  }
  if (type != MAP_SHARED && type != MAP_SHARED_VALIDATE) return refuse(EINVAL, "use MAP_SHARED");
  if ((wish->offset & OBMM_MMAP_FLAG_HUGETLB_PUD) != 0) {
    return refuse(EOPNOTSUPP, "HUGETLB_PUD is reserved, as it is on hardware");
  }
  if (wish->offset >> 60 != 0) return refuse(EINVAL, "of the offset's flags, only PMD is served");
  if (wish->length == 0 || wish->length >> 46 != 0) return refuse(EINVAL, "a length out of range");
  if ((wish->offset | wish->length | fixed_at) % wish->granule != 0) {
    return refuse(EINVAL, "the address, length and offset must be aligned to the page size");
  }
  if (wish->fixed == MAP_FIXED && obmm_splits(wish->address, wish->length)) {
    return refuse(EINVAL, "that would cut through a huge page");
  }
  return 0;
}

static int ask_keeper(const struct wish* wish, uint64_t key, struct obmm_answer* answer) {
  const struct obmm_descriptor* device = wish->device;
  char fields[384];
  (void)snprintf(fields, sizeof fields,
                 "\"op\":\"map\",\"id\":%" PRIu64 ",\"key\":%" PRIu64 ",\"offset\":%" PRIu64
                 ",\"size\":%zu,\"right\":%d,\"cacheable\":%d,\"huge\":%d,\"strict\":%d,"
                 "\"descriptor\":\"%s\"",
                 device->id, key, wish->offset, wish->length, wish->right, device->cacheable,
                 wish->granule == kUnit, obmm_strictness() != kLenient, device->name);
  return softub_obmm_ask((struct obmm_request){"mmap", fields, wish->length, EIO}, answer);
}

// With an `fd` of -1, it only reserves the addresses.
static void* place(const struct wish* wish, int fd, off_t offset) {
  const int prot = fd >= 0 ? obmm_prot_for(wish->right) : PROT_NONE;
  const int kind = fd >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  if (wish->fixed == MAP_FIXED && obmm_vacate("mmap", wish->address, wish->length, true) != 0) {
    return MAP_FAILED;
  }
  if (wish->fixed != 0 || wish->granule != kUnit) {
    return obmm_next_mmap(wish->address, wish->length, prot, kind | wish->fixed, fd, offset);
  }
  const size_t room = wish->length + kUnit;
  char* area = obmm_next_mmap(wish->address, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) return area;
  const size_t lead = -(uintptr_t)area % kUnit;
  void* placed = obmm_next_mmap(area + lead, wish->length, prot, kind | MAP_FIXED, fd, offset);
  if (placed == MAP_FAILED) {
    obmm_next_munmap(area, room);
  } else {
    if (lead != 0) obmm_next_munmap(area, lead);
    obmm_next_munmap(area + lead + wish->length, kUnit - lead);
  }
  return placed;
}

// The keeper's answer has a file to map, or else a ticket for a window.
static void* map_answer(struct obmm_mapping* mapping, const struct wish* wish,
                        const struct obmm_answer* answer) {
  const bool has_ticket = softub_obmm_number(answer, "address") != 0;
  if (!has_ticket && answer->fd < 0) {
    errno = EMFILE;
    return MAP_FAILED;
  }
  const uint64_t offset = has_ticket ? 0 : softub_obmm_number(answer, "offset") + wish->offset;
  void* placed = place(wish, answer->fd, (off_t)offset);
  if (placed == MAP_FAILED) return placed;
  // As on hardware, a child does not inherit it.
  obmm_next_madvise(placed, wish->length, MADV_DONTFORK);
  obmm_release(placed, wish->length);
  if (!has_ticket || wish->right == kNone ||
      obmm_open_window(mapping, placed, wish->length, wish->right == kWrite, answer) == 0) {
    return placed;
  }
  const int error = errno;
  obmm_next_munmap(placed, wish->length);
  errno = error;
  return MAP_FAILED;
}

static void* map_into(struct obmm_mapping* mapping, const struct wish* wish) {
  mapping->id = wish->device->id;
  mapping->offset = wish->offset;
  mapping->granule = wish->granule;
  struct obmm_answer answer;
  if (ask_keeper(wish, mapping->key, &answer) != 0) return MAP_FAILED;

  void* placed = map_answer(mapping, wish, &answer);
  const int error = errno;
  if (answer.fd >= 0) close(answer.fd);
  if (placed == MAP_FAILED) {
    obmm_hold("mmap", mapping, wish->offset, wish->length, kUnmapped);
    errno = error;
    return placed;
  }
  memset(mapping->rights, wish->right, mapping->mapped_pages);
  mapping->start = (uintptr_t)placed;
  mapping->end = (uintptr_t)placed + wish->length;
  if (wish->device->cacheable && obmm_strictness() != kLenient) obmm_explain_faults();
  return placed;
}

static void* map(const struct wish* wish, int flags) {
  if (check(wish, flags) != 0) return MAP_FAILED;
  struct obmm_mapping* mapping = obmm_prepare(wish->length);
  if (mapping == NULL) {
    refuse(ENOMEM, "the process has 16,384 OBMM mappings already, or is out of memory");
    return MAP_FAILED;
  }
  void* placed = map_into(mapping, wish);
  if (placed == MAP_FAILED) obmm_discard(mapping, wish->length);
  return placed;
}

void* obmm_map(const struct obmm_descriptor* device, void* address, size_t length, int prot,
               int flags, uint64_t offset) {
  const struct wish wish = {
      .device = device,
      .address = address,
      .length = obmm_whole_pages(length),
      .right = obmm_right_for(prot),
      .fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE),
      .offset = offset & ~OBMM_MMAP_FLAG_HUGETLB_PMD,
      .granule = (offset & OBMM_MMAP_FLAG_HUGETLB_PMD) != 0 ? kUnit : (size_t)getpagesize(),
  };
  obmm_lock();
  void* placed = map(&wish, flags);
  obmm_unlock();
  return placed;
}
