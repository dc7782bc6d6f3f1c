#include "windows.h"

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "window_library.h"

static const struct obmm_window_calls* calls;
// The process that has the windows. A child of vfork shares its memory.
static _Atomic pid_t owner;

static int load_library(void) {
  Dl_info shim;
  char folder[PATH_MAX];
  if (dladdr(&calls, &shim) == 0 || realpath(shim.dli_fname, folder) == NULL) {
    return softub_obmm_complain("mmap", ENODEV, "softub's libraries have been moved or removed");
  }
  *strrchr(folder, '/') = '\0';
  char path[PATH_MAX + 32];
  (void)snprintf(path, sizeof path, "%s/libsoftub_obmm.so", folder);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library != NULL) calls = dlsym(library, "softub_obmm_window_calls");
  return calls != NULL ? 0 : softub_obmm_complain("mmap", ENODEV, dlerror());
}

int obmm_open_window(struct obmm_mapping* mapping, void* start, size_t length, bool writable,
                     const struct obmm_answer* answer) {
  owner = getpid();
  if (calls == NULL && load_library() != 0) return -1;
  char settings[sizeof answer->text / 2] = {0};
  softub_obmm_bytes(answer, "settings", settings, sizeof settings - 2);
  const struct obmm_source source = {
      .eid_high = softub_obmm_number(answer, "eid_high"),
      .eid_low = softub_obmm_number(answer, "eid_low"),
      .token_id = (uint32_t)softub_obmm_number(answer, "token_id"),
      .token_value = (uint32_t)softub_obmm_number(answer, "token_value"),
      .address = softub_obmm_number(answer, "address") + mapping->offset,
      .settings = settings,
  };
  const int earlier = errno;
  struct obmm_failure failure;
  mapping->window = calls->open(&source, start, length, writable, &failure);
  errno = earlier;
  if (mapping->window != NULL) return 0;
  obmm_say("mmap: /dev/obmm_shmdev%" PRIu64 " cannot be mapped with O_SYNC: %s", mapping->id,
           failure.reason);
  errno = failure.error;
  return -1;
}

bool obmm_may_have_windows(void) { return owner != 0; }

static void report_loss(const char* call, const struct obmm_mapping* mapping,
                        const struct obmm_failure* failure) {
  obmm_say("%s: stores to /dev/obmm_shmdev%" PRIu64 " did not reach its exporter: %s", call,
           mapping->id, failure->reason);
}

static void close_window(const char* call, struct obmm_mapping* mapping, struct obmm_range kept) {
  struct obmm_failure failure;
  if (!calls->close(mapping->window, &failure)) report_loss(call, mapping, &failure);
  mapping->window = NULL;
  // What earlier calls have unmapped was only reserved.
  if (mapping->start < kept.start) {
    obmm_next_munmap((void*)mapping->start, kept.start - mapping->start);
  }
  if (kept.end < mapping->end) obmm_next_munmap((void*)kept.end, mapping->end - kept.end);
}

static int check_vacating(const char* call, const void* address, size_t length, bool replaced) {
  for (struct obmm_mapping* mapping = NULL; (mapping = obmm_next_window(mapping)) != NULL;) {
    const struct obmm_range range = obmm_shared_range(mapping, address, length);
    if (range.start >= range.end) continue;
    if (obmm_pages_in(mapping, range) == mapping->mapped_pages) {
      if (!calls->is_lent(mapping->window)) continue;
      return softub_obmm_complain(call, EBUSY, "URMA is using that memory; unregister it first");
    }
    if (replaced) {
      return softub_obmm_complain(call, EINVAL,
                                  "MAP_FIXED cannot replace a part of an O_SYNC mapping; unmap "
                                  "all of it, and map the parts one by one");
    }
  }
  return 0;
}

int obmm_vacate(const char* call, const void* address, size_t length, bool replaced) {
  // The kernel will refuse a range that is empty or not aligned.
  if (owner == 0 || (uintptr_t)address % getpagesize() != 0 || length == 0) return 0;
  if (check_vacating(call, address, length, replaced) != 0) return -1;
  const int earlier = errno;
  for (struct obmm_mapping* mapping = NULL; (mapping = obmm_next_window(mapping)) != NULL;) {
    const struct obmm_range range = obmm_shared_range(mapping, address, length);
    if (range.start >= range.end) continue;
    struct obmm_failure failure;
    if (obmm_pages_in(mapping, range) == mapping->mapped_pages) {
      close_window(call, mapping, range);
    } else if (!calls->evict(mapping->window, range.start - mapping->start, range.end - range.start,
                             &failure)) {
      report_loss(call, mapping, &failure);
    }
  }
  errno = earlier;
  return 0;
}

int obmm_unmap_around_windows(void* address, size_t length) {
  if (owner == 0 || (uintptr_t)address % getpagesize() != 0)
    return obmm_next_munmap(address, length);
  for (struct obmm_mapping* mapping = NULL; (mapping = obmm_next_window(mapping)) != NULL;) {
    const struct obmm_range range = obmm_shared_range(mapping, address, length);
    if (range.start >= range.end) continue;
    const uintptr_t start = (uintptr_t)address;
    const uintptr_t end = start + length;
    if (range.end < end && obmm_unmap_around_windows((void*)range.end, end - range.end) != 0) {
      return -1;
    }
    if (range.start == start) return 0;
    length = range.start - start;
  }
  return obmm_next_munmap(address, length);
}

void obmm_end_windows(void) {
  if (owner == 0 || owner != getpid()) return;
  obmm_lock();
  for (struct obmm_mapping* mapping = NULL; (mapping = obmm_next_window(mapping)) != NULL;) {
    struct obmm_failure failure;
    if (!calls->close_at_exit(mapping->window, &failure)) report_loss("exit", mapping, &failure);
  }
  // The lock is kept, so that no other thread opens one.
}

static void end_windows_on_exit(int status, void* argument) {
  (void)status, (void)argument;
  obmm_end_windows();
}

// Other libraries' destructors may still use a window. What is registered during the destructors
// runs after them all.
__attribute__((destructor)) static void end_windows_last(void) {
  if (owner != 0 && on_exit(end_windows_on_exit, NULL) != 0) obmm_end_windows();
}
