// Sends itself a signal after each instruction of a call, and the handler makes a call of its own.
// x86-64 alone lets a program step through itself.

#include <libobmm.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
#include <x86intrin.h>

enum { kTrapFlag = 0x100, kOffset = 4096 };

static mem_id exported;
static struct obmm_mem_desc desc = {.deid = {1}};
static volatile unsigned handled;

static void ask(int number) {
  (void)number;
  unsigned long address = 0;
  if (obmm_query_pa_by_memid(exported, kOffset, &address) != 0) _exit(2);
  if (address != desc.addr + kOffset) _exit(3);
  ++handled;
}

static void after_instruction(int number) {
  (void)number;
  raise(SIGUSR1);
}

int main(void) {
  const size_t lengths[OBMM_MAX_LOCAL_NUMA_NODES] = {2 << 20};
  exported = obmm_export(lengths, 0, &desc);
  signal(SIGUSR1, ask);
  // The signal waits for the step's handler to return, so the stepped code's own mask decides.
  struct sigaction step = {.sa_handler = after_instruction};
  sigaddset(&step.sa_mask, SIGUSR1);
  sigaction(SIGTRAP, &step, NULL);

  unsigned long address = 0;
  // So that the dynamic linker is not stepped through.
  obmm_query_pa_by_memid(exported, 0, &address);
  address = 0;
  __writeeflags(__readeflags() | kTrapFlag);
  const int result = obmm_query_pa_by_memid(exported, 0, &address);
  __writeeflags(__readeflags() & ~kTrapFlag);
  if (result != 0 || address != desc.addr) return 1;
  printf("%u\n", handled);
  return obmm_unexport(exported, 0);
}
