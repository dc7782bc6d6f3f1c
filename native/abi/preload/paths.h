// /dev/obmm_shmdev<id> and /sys/devices/obmm, which the host's keeper has in a folder of its own.
#pragma once

#include <alloca.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

// The id in the path of a device, or 0.
uint64_t device_id(int folder, const char* path);
bool is_sysfs_path(const char* path);
bool is_obmm_path(int folder, const char* path);
// Returns `moved`, of PATH_MAX bytes, or `path` if the host has no keeper.
const char* move_path(const char* path, char* moved);

// The path to give to libc. Only OBMM's paths take room on the stack.
#define MOVED(folder, path) \
  (is_obmm_path(folder, path) ? move_path(path, alloca(PATH_MAX)) : (path))
