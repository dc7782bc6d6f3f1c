#include "mappings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "keeper.h"

enum { kMaxMappings = 16384 };

// Mapped on first use, as the rights are: an allocator may be what calls munmap.
static struct obmm_mapping* table;
static _Atomic size_t used;

static size_t page_size(void) { return (size_t)getpagesize(); }

static void* zeroes(size_t size) {
  void* memory =
      obmm_next_mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? NULL : memory;
}

size_t obmm_whole_pages(size_t length) { return (length + page_size() - 1) & ~(page_size() - 1); }

enum obmm_right obmm_right_for(int prot) {
  if ((prot & PROT_WRITE) != 0) return kWrite;
  return (prot & PROT_READ) != 0 ? kRead : kNone;
}

int obmm_prot_for(enum obmm_right right) {
  if (right == kWrite) return PROT_READ | PROT_WRITE;
  return right == kRead ? PROT_READ : PROT_NONE;
}

struct obmm_range obmm_shared_range(const struct obmm_mapping* mapping, const void* address,
                                    size_t length) {
  struct obmm_range range = {mapping->start, mapping->end};
  const uintptr_t start = (uintptr_t)address & ~(page_size() - 1);
  const uintptr_t end = obmm_whole_pages((uintptr_t)address + length);
  if (range.start < start) range.start = start;
  if (range.end > end) range.end = end;
  return range;
}

bool obmm_may_overlap(const void* address, size_t length) {
  const uintptr_t start = (uintptr_t)address;
  for (size_t i = 0, count = used; i < count; ++i) {
    if (start < table[i].end && table[i].start < start + length) return true;
  }
  return false;
}

struct obmm_mapping* obmm_prepare(size_t length) {
  static uint64_t last_key;
  if (table == NULL) table = zeroes(kMaxMappings * sizeof *table);
  if (table == NULL) return NULL;
  size_t slot = 0;
  while (slot < used && table[slot].rights != NULL) ++slot;
  if (slot == kMaxMappings) return NULL;
  struct obmm_mapping* mapping = &table[slot];
  mapping->rights = zeroes(length / page_size());
  if (mapping->rights == NULL) return NULL;
  mapping->key = ++last_key;
  mapping->mapped_pages = length / page_size();
  if (slot == used) ++used;
  return mapping;
}

void obmm_discard(struct obmm_mapping* mapping, size_t length) {
  const int earlier = errno;
  mapping->end = 0;
  obmm_next_munmap(mapping->rights, length / page_size());
  mapping->rights = NULL;
  mapping->window = NULL;
  while (used > 0 && table[used - 1].rights == NULL) --used;
  errno = earlier;
}

uint8_t* obmm_right_at(const struct obmm_mapping* mapping, uintptr_t address) {
  return mapping->rights + (address - mapping->start) / page_size();
}

struct obmm_mapping* obmm_mapping_at(uintptr_t address) {
  for (size_t i = 0; i < used; ++i) {
    struct obmm_mapping* mapping = &table[i];
    if (mapping->start <= address && address < mapping->end &&
        *obmm_right_at(mapping, address) != kUnmapped) {
      return mapping;
    }
  }
  return NULL;
}

uintptr_t obmm_run_end(const struct obmm_mapping* mapping, uintptr_t start, uintptr_t end) {
  const uint8_t* rights = obmm_right_at(mapping, start);
  const size_t pages = (end - start) / page_size();
  size_t count = 1;
  while (count < pages && rights[count] == rights[0]) ++count;
  return start + count * page_size();
}

size_t obmm_pages_in(const struct obmm_mapping* mapping, struct obmm_range range) {
  const uint8_t* rights = obmm_right_at(mapping, range.start);
  size_t count = 0;
  for (size_t page = 0; page < (range.end - range.start) / page_size(); ++page) {
    count += rights[page] != kUnmapped;
  }
  return count;
}

struct obmm_mapping* obmm_next_window(struct obmm_mapping* after) {
  for (size_t i = after == NULL ? 0 : (size_t)(after - table) + 1; i < used; ++i) {
    if (table[i].window != NULL) return &table[i];
  }
  return NULL;
}

bool obmm_overlaps(const void* address, size_t length) {
  for (size_t i = 0; i < used; ++i) {
    const struct obmm_range range = obmm_shared_range(&table[i], address, length);
    if (range.start >= range.end) continue;
    if (table[i].window != NULL || *obmm_right_at(&table[i], range.start) != kUnmapped ||
        obmm_run_end(&table[i], range.start, range.end) < range.end) {
      return true;
    }
  }
  return false;
}

static bool cuts(uintptr_t address) {
  const struct obmm_mapping* mapping = obmm_mapping_at(address);
  return mapping != NULL && address % mapping->granule != 0;
}

bool obmm_splits(const void* address, size_t length) {
  return cuts((uintptr_t)address) || cuts((uintptr_t)address + obmm_whole_pages(length));
}

int obmm_hold(const char* call, const struct obmm_mapping* mapping, uint64_t offset, size_t length,
              enum obmm_right right) {
  char fields[192];
  (void)snprintf(fields, sizeof fields,
                 "\"op\":\"hold\",\"id\":%" PRIu64 ",\"key\":%" PRIu64 ",\"offset\":%" PRIu64
                 ",\"size\":%zu,\"right\":%d",
                 mapping->id, mapping->key, offset, length, right);
  struct obmm_answer answer;
  return softub_obmm_ask((struct obmm_request){call, fields, length, EIO}, &answer);
}

void obmm_release(const void* address, size_t length) {
  const int earlier = errno;
  for (size_t i = 0; i < used; ++i) {
    struct obmm_mapping* mapping = &table[i];
    const struct obmm_range range = obmm_shared_range(mapping, address, length);
    if (range.start >= range.end) continue;
    const size_t size = range.end - range.start;
    const size_t released = obmm_pages_in(mapping, range);
    if (released == 0) continue;
    memset(obmm_right_at(mapping, range.start), kUnmapped, size / page_size());
    // As on hardware, unmapping succeeds even if the write-back does not.
    obmm_hold("munmap", mapping, mapping->offset + (range.start - mapping->start), size, kUnmapped);
    mapping->mapped_pages -= released;
    if (mapping->mapped_pages == 0) obmm_discard(mapping, mapping->end - mapping->start);
  }
  errno = earlier;
}

void obmm_forget_mappings(void) {
  while (used > 0) {
    struct obmm_mapping* mapping = &table[used - 1];
    obmm_discard(mapping, mapping->end - mapping->start);
  }
}

// On hardware, a process's stores have been written back by the time its parent sees it exit.
__attribute__((destructor)) static void part(void) {
  if (used == 0) return;
  obmm_lock();
  uint64_t bytes = 0;
  for (size_t i = 0; i < used; ++i) {
    if (table[i].end != 0) bytes += table[i].end - table[i].start;
  }
  struct obmm_answer answer;
  softub_obmm_ask((struct obmm_request){"exit", "\"op\":\"part\"", bytes, EIO}, &answer);
  obmm_unlock();
}
