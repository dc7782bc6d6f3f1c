// Preloaded, it lets a process move its own monotonic clock forward.
#include <errno.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static atomic_long skipped;

void skip_seconds(int seconds) { skipped += seconds; }

int clock_gettime(clockid_t clock, struct timespec* now) {
  const int result = (int)syscall(SYS_clock_gettime, clock, now);
  if (result == 0 && (clock == CLOCK_MONOTONIC || clock == CLOCK_BOOTTIME)) now->tv_sec += skipped;
  return result;
}

// Python sleeps until a time by that clock.
int clock_nanosleep(clockid_t clock, int flags, const struct timespec* until,
                    struct timespec* left) {
  struct timespec real = *until;
  if (clock == CLOCK_MONOTONIC && flags == TIMER_ABSTIME) real.tv_sec -= skipped;
  return syscall(SYS_clock_nanosleep, clock, flags, &real, left) == 0 ? 0 : errno;
}
