// A load that survives SIGBUS.
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>

static sigjmp_buf before;
static void* refused;

static void go_back(int number, siginfo_t* info, void* context) {
  refused = info->si_addr;
  siglongjmp(before, 1);
}

// The byte, or -1 if it got SIGBUS for that address.
int try_load(void* address) {
  const struct sigaction action = {.sa_sigaction = go_back, .sa_flags = SA_SIGINFO};
  sigaction(SIGBUS, &action, NULL);
  if (sigsetjmp(before, 1) != 0) return refused == address ? -1 : -2;
  return *(volatile unsigned char*)address;
}
