// fork and _exit, for a process that has O_SYNC mappings. Others pay one comparison.

#include <unistd.h>

#include "../obmm/keeper.h"
#include "../obmm/windows.h"
#include "override.h"

// libsoftub's handlers of a fork run before the shim's, and take locks that a thread which has the
// shim's may be waiting for. So that one is taken first. The child starts with it free.
OVERRIDE(pid_t, fork, void) {
  if (!obmm_may_have_windows()) return NEXT(fork)();
  obmm_lock();
  const pid_t child = NEXT(fork)();
  if (child != 0) obmm_unlock();
  return child;
}

OVERRIDE(void, _exit, int status) {
  obmm_end_windows();
  NEXT(_exit)(status);
}

SOFTUB_EXPORT __typeof__(shim__exit) shim_Exit __asm__("_Exit") __attribute__((alias("_exit")));
