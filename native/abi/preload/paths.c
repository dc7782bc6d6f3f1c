#include "paths.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "../obmm/keeper.h"

static const char kDevices[] = "/dev/";
static const char kDevice[] = "obmm_shmdev";
static const char kSysfs[] = "/sys/devices/obmm";

static bool is_devices_folder(int folder) {
  const int earlier = errno;
  struct stat given;
  struct stat devices;
  const bool same = fstatat(folder, ".", &given, 0) == 0 && stat(kDevices, &devices) == 0 &&
                    given.st_dev == devices.st_dev && given.st_ino == devices.st_ino;
  errno = earlier;
  return same;
}

uint64_t device_id(int folder, const char* path) {
  if (path == NULL) return 0;
  const bool absolute = strncmp(path, kDevices, sizeof kDevices - 1) == 0;
  const char* name = absolute ? path + sizeof kDevices - 1 : path;
  if (strncmp(name, kDevice, sizeof kDevice - 1) != 0) return 0;
  const char* number = name + sizeof kDevice - 1;
  const size_t digits = strspn(number, "0123456789");
  if (*number == '0' || digits > 18 || number[digits] != '\0') return 0;
  return absolute || is_devices_folder(folder) ? strtoull(number, NULL, 10) : 0;
}

bool is_sysfs_path(const char* path) {
  return path != NULL && strncmp(path, kSysfs, sizeof kSysfs - 1) == 0 &&
         (path[sizeof kSysfs - 1] == '\0' || path[sizeof kSysfs - 1] == '/');
}

bool is_obmm_path(int folder, const char* path) {
  return is_sysfs_path(path) || device_id(folder, path) != 0;
}

const char* move_path(const char* path, char* moved) {
  // Only the empty listing is worth starting a keeper for.
  const bool lists = is_sysfs_path(path) && strstr(path, kDevice) == NULL;
  const struct obmm_request request = {path, "\"op\":\"root\"", 0, lists ? 0 : ENOENT};
  const int earlier = errno;
  struct obmm_answer answer;
  const int result = softub_obmm_ask(request, &answer);
  errno = earlier;
  if (result != 0) return path;
  const size_t root = softub_obmm_bytes(&answer, "root", moved, PATH_MAX);
  const int rest =
      snprintf(moved + root, PATH_MAX - root, "%s%s", *path == '/' ? "" : kDevices, path);
  return root + rest < PATH_MAX ? moved : path;
}
