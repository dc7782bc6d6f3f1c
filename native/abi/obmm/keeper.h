// The line to this host's keeper, src/softub/memory/_obmm. It lives in the shim, so that a process
// has one whether or not it loads libobmm, and under whichever name.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../preload/export.h"

enum { kUnit = 2 << 20 };

struct obmm_request {
  const char* call;    // what messages name
  const char* fields;  // the members of a JSON object
  uint64_t bytes;      // how much memory it may move, which lengthens its deadline
  // The errno if no keeper runs. With 0, one is started.
  int if_absent;
};

struct obmm_answer {
  char text[4096];
  int fd;  // the caller's to close, or -1
};

// Returns 0, or -1 with errno.
SOFTUB_EXPORT int softub_obmm_ask(struct obmm_request request, struct obmm_answer* answer);
SOFTUB_EXPORT uint64_t softub_obmm_number(const struct obmm_answer* answer, const char* name);
// Returns how many it stored.
SOFTUB_EXPORT size_t softub_obmm_bytes(const struct obmm_answer* answer, const char* name,
                                       void* bytes, size_t room);

// Both set errno and return -1. `refuse` gives its reason with SOFTUB_LOG=stderr, and `complain`
// always, since a program could not guess it from errno.
SOFTUB_EXPORT int softub_obmm_refuse(const char* call, int error, const char* reason);
SOFTUB_EXPORT int softub_obmm_complain(const char* call, int error, const char* reason);

SOFTUB_EXPORT int softub_obmm_set_ownership(int fd, uintptr_t start, uintptr_t end, int prot);

// Guards the line and the table of mappings. A thread may take it again, as when an allocator
// unmaps memory from inside a call.
void obmm_lock(void);
void obmm_unlock(void);

// One line on stderr, with no lock and no allocation.
void obmm_say(const char* format, ...) __attribute__((format(printf, 1, 2)));
