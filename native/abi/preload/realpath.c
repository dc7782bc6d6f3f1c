// Mooncake skips a device unless realpath succeeds on /sys/class/ubcore/<name>, and OBMM
// programs resolve a path before they open it.

// A fortified <stdlib.h> would define realpath itself.
#undef _FORTIFY_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "export.h"
#include "paths.h"

typedef char* realpath_fn(const char*, char*);
typedef char* realpath_chk_fn(const char*, char*, size_t);

static bool is_device_name(const char* name) {
  const char* entry = getenv("SOFTUB_DEVICES");
  if (entry == NULL || *entry == '\0') entry = "udma0";

  const size_t len = strlen(name);
  while (len != 0 && *entry != '\0') {
    // liburma allows white space around a name.
    entry += strspn(entry, " \t\r\n");
    if (strcspn(entry, ":, \t\r\n") == len && memcmp(entry, name, len) == 0) return true;
    entry += strcspn(entry, ",");
    entry += strspn(entry, ",");
  }
  return false;
}

// glibc declares that realpath's `path` is never NULL, yet answers NULL with EINVAL. Reading it
// through a volatile stops the compiler from dropping the check.
static bool is_device_path(const char* volatile path) {
  static const char prefix[] = "/sys/class/ubcore/";
  if (is_obmm_path(AT_FDCWD, path)) return *path == '/' && access(path, F_OK) == 0;
  return path != NULL && strncmp(path, prefix, sizeof prefix - 1) == 0 && strlen(path) < PATH_MAX &&
         is_device_name(path + sizeof prefix - 1);
}

static char* resolve_to_itself(const char* path, char* resolved) {
  return resolved == NULL ? strdup(path) : memmove(resolved, path, strlen(path) + 1);
}

static realpath_fn* next_realpath(void) {
  static realpath_fn* _Atomic cached;
  if (cached != NULL) return cached;

  void* next = dlsym(RTLD_NEXT, "realpath");
#if defined(__GLIBC__) && defined(__x86_64__)
  // Before glibc 2.36, dlsym finds the oldest version, which refuses a NULL buffer.
  if (next == dlvsym(RTLD_NEXT, "realpath", "GLIBC_2.2.5")) {
    next = dlvsym(RTLD_NEXT, "realpath", "GLIBC_2.3");
  }
#endif
  return cached = (realpath_fn*)next;
}

SOFTUB_EXPORT char* realpath(const char* path, char* resolved) {
  return is_device_path(path) ? resolve_to_itself(path, resolved) : next_realpath()(path, resolved);
}

SOFTUB_EXPORT char* __realpath_chk(const char* path, char* resolved, size_t size) {
  if (size >= PATH_MAX && is_device_path(path)) return resolve_to_itself(path, resolved);

  // A short buffer also goes to libc, which aborts the program.
  static realpath_chk_fn* _Atomic next;
  if (next == NULL) next = (realpath_chk_fn*)dlsym(RTLD_NEXT, "__realpath_chk");
  return next(path, resolved, size);
}
