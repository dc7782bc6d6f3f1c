#include <pthread.h>
#include <time.h>

#include "ub_get_clock.h"

// The rate is measured, because /proc/cpuinfo gives the core's clock, which varies with load.

enum { kTriesPerReading = 16, kIntervalNs = 20 * 1000 * 1000 };

struct reading {
  uint64_t ticks;
  int64_t ns;
};

static double ticks_per_us;

// Keeps the try that took least time, since being preempted between the two clocks skews the pair.
static struct reading read_both_clocks(void) {
  struct reading best = {0, 0};
  uint64_t best_span = UINT64_MAX;
  for (int i = 0; i < kTriesPerReading; ++i) {
    struct timespec now;
    const uint64_t before = get_cycles();
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    const uint64_t span = get_cycles() - before;
    if (span >= best_span) continue;
    best_span = span;
    best = (struct reading){before + span / 2, now.tv_sec * 1000000000 + now.tv_nsec};
  }
  return best;
}

static void measure(void) {
  const struct reading start = read_both_clocks();
  struct reading end = start;
  // A signal may cut the sleep short.
  while (end.ns - start.ns < kIntervalNs) {
    nanosleep(&(struct timespec){.tv_nsec = kIntervalNs - (end.ns - start.ns)}, NULL);
    end = read_both_clocks();
  }
  ticks_per_us = 1000.0 * (double)(end.ticks - start.ticks) / (double)(end.ns - start.ns);
}

double get_cpu_mhz(bool warn) {
  (void)warn;
  // Benchmarks ask again in the middle of a timed run, where a sleep would spoil the result.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, measure);
  return ticks_per_us;
}
