// This process's mappings of OBMM devices, and its right to each of their pages.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

// Right in src/softub/_obmm/_types.py.
enum obmm_right { kUnmapped, kNone, kRead, kWrite };

struct obmm_mapping {
  // These two may be read without the lock. A free entry has an end of 0.
  _Atomic uintptr_t start;
  _Atomic uintptr_t end;
  uint64_t id;
  uint64_t key;
  uint64_t offset;
  size_t granule;
  size_t mapped_pages;
  uint8_t* rights;
  // With O_SYNC, unless it has PROT_NONE.
  struct obmm_window* window;
};

struct obmm_range {
  uintptr_t start;
  uintptr_t end;
};

// libc's calls, past the shim's.
void* obmm_next_mmap(void* address, size_t length, int prot, int flags, int fd, off_t offset);
int obmm_next_munmap(void* address, size_t length);
int obmm_next_mprotect(void* address, size_t length, int prot);
int obmm_next_madvise(void* address, size_t length, int advice);

// False means that the range has no mapping. It takes no lock, and costs one load in a process that
// has never mapped a device.
bool obmm_may_overlap(const void* address, size_t length);

// The rest need the lock.

// A free entry with `length` bytes of unmapped pages, or NULL. `obmm_discard` gives it back.
struct obmm_mapping* obmm_prepare(size_t length);
void obmm_discard(struct obmm_mapping* mapping, size_t length);
// The mapping that has a page at `address`, or NULL.
struct obmm_mapping* obmm_mapping_at(uintptr_t address);
uint8_t* obmm_right_at(const struct obmm_mapping* mapping, uintptr_t address);
// The end of the pages from `start`, and before `end`, that have one right.
uintptr_t obmm_run_end(const struct obmm_mapping* mapping, uintptr_t start, uintptr_t end);
// The whole pages that a mapping's extent shares with the range, which may be none.
struct obmm_range obmm_shared_range(const struct obmm_mapping* mapping, const void* address,
                                    size_t length);
// How many pages of such a range are still mapped.
size_t obmm_pages_in(const struct obmm_mapping* mapping, struct obmm_range range);
// The next mapping that has a window, or NULL. NULL asks for the first.
struct obmm_mapping* obmm_next_window(struct obmm_mapping* after);
bool obmm_overlaps(const void* address, size_t length);
// Whether unmapping the range would cut through a huge page.
bool obmm_splits(const void* address, size_t length);
// Tells the keeper of a new right to the bytes at `offset` in the device.
int obmm_hold(const char* call, const struct obmm_mapping* mapping, uint64_t offset, size_t length,
              enum obmm_right right);
// Gives up the rights to a range that the kernel no longer maps.
void obmm_release(const void* address, size_t length);
// In a forked child, which inherits none.
void obmm_forget_mappings(void);

enum obmm_right obmm_right_for(int prot);
int obmm_prot_for(enum obmm_right right);
size_t obmm_whole_pages(size_t length);
