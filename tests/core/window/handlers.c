// A library with a SIGSEGV handler that passes nothing on.
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static void leave(int number) { _exit(number + 100); }

__attribute__((constructor)) static void when_loaded(void) { signal(SIGSEGV, leave); }

void install(void) {
  const struct sigaction action = {.sa_handler = leave};
  sigaction(SIGSEGV, &action, 0);
}

static void* load(void* address) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, 0);
  return (void*)(long)*(volatile unsigned char*)address;
}

long load_with_signals_blocked(void* address) {
  pthread_t thread;
  void* value;
  pthread_create(&thread, 0, load, address);
  pthread_join(thread, &value);
  return (long)value;
}
