// Prints the seconds for which its last call would have waited for the keeper.

#include <libobmm.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/time.h>

// Where the shim keeps its line to the keeper.
enum { kLine = 300 };

int main(void) {
  const size_t lengths[OBMM_MAX_LOCAL_NUMA_NODES] = {2 << 20};
  struct obmm_mem_desc desc = {.deid = {1}};
  struct timeval wait;
  socklen_t size = sizeof wait;
  if (obmm_unexport(obmm_export(lengths, 0, &desc), 0) != 0) return 1;
  if (getsockopt(kLine, SOL_SOCKET, SO_RCVTIMEO, &wait, &size) != 0) return 2;
  printf("%ld\n", (long)wait.tv_sec);
  return 0;
}
