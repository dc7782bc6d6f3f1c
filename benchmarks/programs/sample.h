// One sample of writes into another process's heap: the processes, the clock and the check.
// A program is run as: PROGRAM BYTES SECONDS CPU HOME_CPU, and prints the seconds per write.
#pragma once

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) require(condition, #condition)

typedef struct {
  size_t size;
  double seconds;
  pid_t home;  // 0 in the Home itself.
  int channel;
  uint8_t* buffer;  // The source, or in the Home the destination.
} Sample;

static inline void require(bool condition, const char* text) {
  if (condition) return;
  fprintf(stderr, "not true: %s (errno: %s)\n", text, strerror(errno));
  exit(1);
}

static inline void tell(const Sample* sample, const void* data, size_t size) {
  REQUIRE(send(sample->channel, data, size, 0) == (ssize_t)size);
}

static inline void hear(const Sample* sample, void* data, size_t size) {
  REQUIRE(recv(sample->channel, data, size, MSG_WAITALL) == (ssize_t)size);
}

// It has no short period, so a piece at the wrong offset does not compare equal.
static inline uint8_t pattern(size_t offset) { return ((offset + 1) * 0x9E3779B97F4A7C15U) >> 56; }

// Returns twice, as fork does. Each side is pinned before it has any other thread.
static inline Sample start_sample(int argc, char** argv) {
  require(argc == 5, "the arguments are BYTES SECONDS CPU HOME_CPU");
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  Sample sample = {.size = strtoull(argv[1], NULL, 10), .seconds = atof(argv[2]), .home = fork()};
  REQUIRE(sample.home >= 0);
  const bool is_home = sample.home == 0;
  sample.channel = ends[is_home];
  close(ends[!is_home]);
  if (is_home) prctl(PR_SET_PDEATHSIG, SIGKILL);

  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(atoi(argv[is_home ? 4 : 3]), &cpus);
  REQUIRE(sched_setaffinity(0, sizeof cpus, &cpus) == 0);

  REQUIRE(posix_memalign((void**)&sample.buffer, 4096, sample.size) == 0);
  memset(sample.buffer, 0xFF, sample.size);
  return sample;
}

// The Home sleeps until the writes are over, and then reads its own memory.
static inline void check_at_home(const Sample* sample) {
  char over = 0;
  hear(sample, &over, 1);
  for (size_t i = 0; i < sample->size; ++i)
    require(sample->buffer[i] == pattern(i), "the Home's memory holds the expected bytes");
}

static inline double time_each(void (*write_once)(void*), void* state, long count) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (long i = 0; i < count; ++i) write_once(state);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9) / count;
}

static inline void measure(const Sample* sample, void (*write_once)(void*), void* state) {
  write_once(state);  // The first one connects, so it says nothing about speed.
  double cost = 0;
  for (long count = 1; (cost = time_each(write_once, state, count)) * count < 0.04;) count *= 2;

  // Only now, so that what the warm-up delivered cannot pass the check.
  for (size_t i = 0; i < sample->size; ++i) sample->buffer[i] = pattern(i);
  cost = time_each(write_once, state, 2 + (long)(sample->seconds / cost));

  tell(sample, "", 1);
  int status = 0;
  REQUIRE(waitpid(sample->home, &status, 0) == sample->home && status == 0);
  printf("%.6e\n", cost);
}
