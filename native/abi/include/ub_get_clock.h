// The CPU's constant-rate counter, and its rate from liburma_common.

#ifndef SOFTUB_UB_GET_CLOCK_H_
#define SOFTUB_UB_GET_CLOCK_H_

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

static inline uint64_t get_cycles(void) {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
  uint64_t ticks;
  // Without the barrier the read may move ahead of the code being timed.
  __asm__ volatile("isb\n\tmrs %0, cntvct_el0" : "=r"(ticks));
  return ticks;
#else
#error "softub supports x86-64 and aarch64"
#endif
}

// Ticks of get_cycles() per microsecond, which need not be the core's clock rate. `warn` is unused.
double get_cpu_mhz(bool warn);

#ifdef __cplusplus
}
#endif

#endif  // SOFTUB_UB_GET_CLOCK_H_
