// Times a sleep with get_cycles. Prints that in microseconds, between the bounds that the system
// clock puts on it, which hold however the program is preempted.

#include <stdio.h>
#include <time.h>
#include <ub_get_clock.h>
#include <unistd.h>

static double now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_RAW, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(void) {
  const double before_start = now_us();
  const uint64_t start = get_cycles();
  const double after_start = now_us();
  usleep(50000);
  const double before_end = now_us();
  const uint64_t end = get_cycles();
  const double after_end = now_us();

  printf("%f %f %f\n", before_end - after_start, (end - start) / get_cpu_mhz(false),
         after_end - before_start);
  return 0;
}
