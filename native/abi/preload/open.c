// Opening and listing OBMM's files, by each name that libc has for it.

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../obmm/descriptors.h"
#include "override.h"
#include "paths.h"

#define OPEN_OR(folder, flags, otherwise)      \
  const uint64_t id = device_id(folder, path); \
  return id != 0 ? obmm_open(id, flags) : (otherwise)

#define TAKE_MODE                                                   \
  mode_t mode = 0;                                                  \
  if ((flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE) { \
    va_list rest;                                                   \
    va_start(rest, flags);                                          \
    mode = va_arg(rest, mode_t);                                    \
    va_end(rest);                                                   \
  }

static FILE* open_stream(uint64_t id, const char* mode) {
  int flags = *mode == 'r' ? O_RDONLY : O_WRONLY;
  if (strchr(mode, '+') != NULL) flags = O_RDWR;
  const int fd = obmm_open(id, flags | (strchr(mode, 'e') != NULL ? O_CLOEXEC : 0));
  if (fd < 0) return NULL;
  FILE* stream = fdopen(fd, mode);
  if (stream == NULL) close(fd);
  return stream;
}

// Those that end in _2 are what _FORTIFY_SOURCE calls.
#define OPENERS(bits)                                                                        \
  OVERRIDE(int, open##bits, const char* path, int flags, ...) {                              \
    TAKE_MODE                                                                                \
    OPEN_OR(AT_FDCWD, flags, NEXT(open##bits)(MOVED(AT_FDCWD, path), flags, mode));          \
  }                                                                                          \
  OVERRIDE(int, openat##bits, int folder, const char* path, int flags, ...) {                \
    TAKE_MODE                                                                                \
    OPEN_OR(folder, flags, NEXT(openat##bits)(folder, MOVED(folder, path), flags, mode));    \
  }                                                                                          \
  OVERRIDE(int, __open##bits##_2, const char* path, int flags) {                             \
    OPEN_OR(AT_FDCWD, flags, NEXT(__open##bits##_2)(MOVED(AT_FDCWD, path), flags));          \
  }                                                                                          \
  OVERRIDE(int, __openat##bits##_2, int folder, const char* path, int flags) {               \
    OPEN_OR(folder, flags, NEXT(__openat##bits##_2)(folder, MOVED(folder, path), flags));    \
  }                                                                                          \
  OVERRIDE(int, creat##bits, const char* path, mode_t mode) {                                \
    OPEN_OR(AT_FDCWD, O_WRONLY, NEXT(creat##bits)(path, mode));                              \
  }                                                                                          \
  OVERRIDE(FILE*, fopen##bits, const char* path, const char* mode) {                         \
    const uint64_t id = device_id(AT_FDCWD, path);                                           \
    return id != 0 ? open_stream(id, mode) : NEXT(fopen##bits)(MOVED(AT_FDCWD, path), mode); \
  }                                                                                          \
  OVERRIDE(int, scandir##bits, const char* path, void* list, void* filter, void* order) {    \
    return NEXT(scandir##bits)(MOVED(AT_FDCWD, path), list, filter, order);                  \
  }

OPENERS()
OPENERS(64)

OVERRIDE(DIR*, opendir, const char* path) { return NEXT(opendir)(MOVED(AT_FDCWD, path)); }

OVERRIDE(int, chdir, const char* path) { return NEXT(chdir)(MOVED(AT_FDCWD, path)); }

static void* open_folder(const char* path) { return opendir(path); }
static struct dirent* read_folder(void* folder) { return readdir(folder); }
static void close_folder(void* folder) { closedir(folder); }

// glob goes past the shim unless it is given functions to call. versions.map keeps this one from
// programs that were built for the glob of before glibc 2.27, which takes other functions.
SOFTUB_EXPORT int shim_glob(const char* pattern, int flags, void* on_error,
                            glob_t* found) __asm__("glob");
int shim_glob(const char* pattern, int flags, void* on_error, glob_t* found) {
  static __typeof__(shim_glob)* _Atomic next;
  if (next == NULL) next = (__typeof__(shim_glob)*)dlvsym(RTLD_NEXT, "glob", "GLIBC_2.27");
  if (!is_sysfs_path(pattern) || (flags & GLOB_ALTDIRFUNC) != 0) {
    return next(pattern, flags, on_error, found);
  }
  found->gl_opendir = open_folder;
  found->gl_readdir = read_folder;
  found->gl_closedir = close_folder;
  found->gl_stat = stat;
  found->gl_lstat = lstat;
  return next(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}

SOFTUB_EXPORT __typeof__(shim_glob) shim_glob64 __asm__("glob64") __attribute__((alias("glob")));
