// Preloaded, it leaves the switch thread no memory once the file $STARVE_SWITCH exists.
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

void* __libc_malloc(size_t size);

void* malloc(size_t size) {
  char thread[16] = "";
  prctl(PR_GET_NAME, thread);
  if (strcmp(thread, "softub-switch") == 0 && access(getenv("STARVE_SWITCH"), F_OK) == 0)
    return NULL;
  return __libc_malloc(size);
}
