// stat, access and their kin, for OBMM's files.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "../obmm/descriptors.h"
#include "override.h"
#include "paths.h"

// One of the numbers that Linux keeps for local use.
enum { kMajor = 240 };

// The id of the device that a call has just described by its stand-in, or 0.
static uint64_t described(int folder, const char* path, mode_t mode) {
  if (S_ISREG(mode)) return device_id(folder, path);
  struct obmm_descriptor device;
  const bool by_descriptor = S_ISSOCK(mode) && (path == NULL || *path == '\0');
  return by_descriptor && obmm_identify(folder, &device) ? device.id : 0;
}

static int amended(int result, int folder, const char* path, struct stat* status) {
  const uint64_t id = result == 0 ? described(folder, path, status->st_mode) : 0;
  if (id != 0) {
    status->st_mode = S_IFCHR | S_IRUSR | S_IWUSR;
    status->st_rdev = makedev(kMajor, id);
    status->st_dev = 0;
    status->st_ino = id;
  }
  return result;
}

// Programs that were built before glibc 2.33 call those with an x, and give a version.
#define BY_PATH(name, old)                                                                     \
  OVERRIDE(int, name, const char* path, struct stat* status) {                                 \
    return amended(NEXT(name)(MOVED(AT_FDCWD, path), status), AT_FDCWD, path, status);         \
  }                                                                                            \
  OVERRIDE(int, old, int version, const char* path, struct stat* status) {                     \
    return amended(NEXT(old)(version, MOVED(AT_FDCWD, path), status), AT_FDCWD, path, status); \
  }

#define BY_DESCRIPTOR(name, old)                                      \
  OVERRIDE(int, name, int fd, struct stat* status) {                  \
    return amended(NEXT(name)(fd, status), fd, NULL, status);         \
  }                                                                   \
  OVERRIDE(int, old, int version, int fd, struct stat* status) {      \
    return amended(NEXT(old)(version, fd, status), fd, NULL, status); \
  }

#define BY_BOTH(name, old)                                                                        \
  OVERRIDE(int, name, int folder, const char* path, struct stat* status, int flags) {             \
    return amended(NEXT(name)(folder, MOVED(folder, path), status, flags), folder, path, status); \
  }                                                                                               \
  OVERRIDE(int, old, int version, int folder, const char* path, struct stat* status, int flags) { \
    const int result = NEXT(old)(version, folder, MOVED(folder, path), status, flags);            \
    return amended(result, folder, path, status);                                                 \
  }

BY_PATH(stat, __xstat)
BY_PATH(stat64, __xstat64)
BY_PATH(lstat, __lxstat)
BY_PATH(lstat64, __lxstat64)
BY_DESCRIPTOR(fstat, __fxstat)
BY_DESCRIPTOR(fstat64, __fxstat64)
BY_BOTH(fstatat, __fxstatat)
BY_BOTH(fstatat64, __fxstatat64)

OVERRIDE(int, statx, int folder, const char* path, int flags, unsigned mask, struct statx* status) {
  const int result = NEXT(statx)(folder, MOVED(folder, path), flags, mask, status);
  const uint64_t id = result == 0 ? described(folder, path, status->stx_mode) : 0;
  if (id != 0) {
    status->stx_mode = S_IFCHR | S_IRUSR | S_IWUSR;
    status->stx_rdev_major = kMajor;
    status->stx_rdev_minor = id;
    status->stx_dev_major = status->stx_dev_minor = 0;
    status->stx_ino = id;
  }
  return result;
}

#define WITH_MODE(name)                             \
  OVERRIDE(int, name, const char* path, int mode) { \
    return NEXT(name)(MOVED(AT_FDCWD, path), mode); \
  }

WITH_MODE(access)
WITH_MODE(eaccess)
WITH_MODE(euidaccess)
WITH_MODE(chmod)

OVERRIDE(int, faccessat, int folder, const char* path, int mode, int flags) {
  return NEXT(faccessat)(folder, MOVED(folder, path), mode, flags);
}

OVERRIDE(int, chown, const char* path, uid_t user, gid_t group) {
  return NEXT(chown)(MOVED(AT_FDCWD, path), user, group);
}

// `ls -l` asks these, and complains if they find no file.
#define OF_ATTRIBUTE(name)                                                               \
  OVERRIDE(ssize_t, name, const char* path, const char* key, void* value, size_t size) { \
    return NEXT(name)(MOVED(AT_FDCWD, path), key, value, size);                          \
  }

OF_ATTRIBUTE(getxattr)
OF_ATTRIBUTE(lgetxattr)
