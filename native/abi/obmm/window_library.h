// libsoftub_obmm: coherent windows for O_SYNC mappings. It brings libsoftub with it, so the shim
// loads it only for the first of them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct obmm_window;

// Remote bytes, and how to open a device that reaches them.
struct obmm_source {
  uint64_t eid_high;
  uint64_t eid_low;
  uint32_t token_id;
  uint32_t token_value;
  uint64_t address;
  // Each is NAME=VALUE with a NUL after it, and an empty one ends them.
  const char* settings;
};

struct obmm_failure {
  int error;
  char reason[1024];
};

// One thread calls these at a time. Those that return false or NULL fill in `failure`.
struct obmm_window_calls {
  // The addresses are the caller's, before and after. It has them mapped.
  struct obmm_window* (*open)(const struct obmm_source* source, void* address, size_t length,
                              bool writable, struct obmm_failure* failure);
  // Whether a URMA call is using it, so that it cannot be closed.
  bool (*is_lent)(const struct obmm_window* window);
  // These write back, and return false if stores were lost.
  bool (*evict)(struct obmm_window* window, size_t offset, size_t length,
                struct obmm_failure* failure);
  bool (*close)(struct obmm_window* window, struct obmm_failure* failure);
  // Threads that touch it later wait for the process to end.
  bool (*close_at_exit)(struct obmm_window* window, struct obmm_failure* failure);
};
