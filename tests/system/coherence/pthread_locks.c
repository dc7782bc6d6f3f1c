// The C11 programs, and two that use a pthread lock without sleeping on a futex.

#define _GNU_SOURCE
#include <pthread.h>

#include "programs.c"

typedef struct {
  pthread_spinlock_t spin;
  pthread_mutex_t mutex;
} Locks;

static bool count_under(const Run* run, bool spins) {
  Locks* locks = variable(run, 0);
  uint64_t* count = variable(run, 2);
  if (run->node == 0) {
    pthread_mutexattr_t shared;
    pthread_mutexattr_init(&shared);
    pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&locks->mutex, &shared);
    pthread_spin_init(&locks->spin, PTHREAD_PROCESS_SHARED);
  }
  if (!meet(run)) return false;
  for (uint64_t round = 0; round < run->rounds; ++round) {
    if (spins) pthread_spin_lock(&locks->spin);
    while (!spins && pthread_mutex_trylock(&locks->mutex) != 0) nap();
    run->seen[round] = *count;
    nap();
    *count = run->seen[round] + 1;
    spins ? pthread_spin_unlock(&locks->spin) : pthread_mutex_unlock(&locks->mutex);
  }
  return true;
}

bool spin_lock(const Run* run) { return count_under(run, true); }

bool polled_mutex(const Run* run) { return count_under(run, false); }
