// Bare process_vm_writev calls: the least that a write to another process's heap can cost.
#include <sys/uio.h>

#include "sample.h"

typedef struct {
  pid_t home;
  struct iovec local, remote;
} Writer;

static void write_once(void* state) {
  const Writer* w = state;
  REQUIRE(process_vm_writev(w->home, &w->local, 1, &w->remote, 1, 0) == (ssize_t)w->local.iov_len);
}

int main(int argc, char** argv) {
  const Sample sample = start_sample(argc, argv);
  Writer writer = {.home = sample.home, .local = {sample.buffer, sample.size}};
  if (sample.home == 0) {
    tell(&sample, &writer.local, sizeof writer.local);
    check_at_home(&sample);
  } else {
    hear(&sample, &writer.remote, sizeof writer.remote);
    measure(&sample, write_once, &writer);
  }
  return 0;
}
