// Programs for threads that share memory, in plain C11. They know nothing of softub.
// Every node calls the same one, which fills `seen` and returns false if it has waited in vain.

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <threads.h>
#include <time.h>

typedef _Atomic uint64_t Atomic;

typedef struct {
  // A barrier's count, and then a flag that ends `contend`.
  Atomic* control;
  char* memory;
  // From one variable to the next.
  uint64_t stride;
  uint64_t node;
  uint64_t nodes;
  uint64_t rounds;
  uint64_t timeout_seconds;
  uint64_t* seen;
} Run;

static void* variable(const Run* run, uint64_t index) { return run->memory + index * run->stride; }

// Unlike a yield, it does not lose a whole time slice on a busy machine.
static void nap(void) { thrd_sleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

static bool await(const Run* run, Atomic* word, uint64_t least) {
  const time_t end = time(NULL) + (time_t)run->timeout_seconds;
  while (atomic_load_explicit(word, memory_order_acquire) < least) {
    if (time(NULL) > end) return false;
    nap();
  }
  return true;
}

static bool meet(const Run* run) {
  const uint64_t arrival = atomic_fetch_add(run->control, 1);
  return await(run, run->control, (arrival / run->nodes + 1) * run->nodes);
}

// Sees what each add returned. A node would otherwise make all its adds in one turn with the page.
bool counter(const Run* run) {
  if (!meet(run)) return false;
  for (uint64_t round = 0; round < run->rounds; ++round) {
    run->seen[round] = atomic_fetch_add((Atomic*)variable(run, 0), 1);
    nap();
  }
  return true;
}

// Sees a plain count, which it increments under the lock.
bool ticket_lock(const Run* run) {
  Atomic* next = variable(run, 0);
  Atomic* serving = variable(run, 1);
  uint64_t* count = variable(run, 2);
  if (!meet(run)) return false;
  for (uint64_t round = 0; round < run->rounds; ++round) {
    const uint64_t ticket = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
    if (!await(run, serving, ticket)) return false;
    run->seen[round] = *count;
    nap();
    *count = run->seen[round] + 1;
    atomic_store_explicit(serving, ticket + 1, memory_order_release);
  }
  return true;
}

// Node 0 puts 1, 2, 3 and so on in a ring of plain slots. Each of the others sees them all.
bool ring(const Run* run) {
  enum { capacity = 4, first_tail = capacity };
  Atomic* head = variable(run, first_tail);
  for (uint64_t round = 0; round < run->rounds; ++round) {
    uint64_t* slot = variable(run, round % capacity);
    if (run->node == 0) {
      for (uint64_t other = 1; other < run->nodes && round >= capacity; ++other) {
        if (!await(run, variable(run, first_tail + other), round + 1 - capacity)) return false;
      }
      *slot = run->seen[round] = round + 1;
    } else {
      if (!await(run, head, round + 1)) return false;
      run->seen[round] = *slot;
    }
    Atomic* own = variable(run, first_tail + run->node);
    atomic_store_explicit(own, round + 1, memory_order_release);
  }
  return true;
}

// The nodes take turns to store plain data and then a flag. Each sees the data after the flag.
bool message_passing(const Run* run) {
  uint64_t* data = variable(run, 0);
  Atomic* flag = variable(run, 1);
  for (uint64_t round = 0; round < run->rounds; ++round) {
    if (!meet(run)) return false;
    if (round % run->nodes == run->node) {
      *data = round + 1;
      atomic_store_explicit(flag, round + 1, memory_order_release);
    }
    if (!await(run, flag, round + 1)) return false;
    run->seen[round] = *data;
  }
  return true;
}

// Each node stores to its own variable and then loads the others'. It sees a bit for each store.
bool store_buffering(const Run* run) {
  for (uint64_t round = 0; round < run->rounds; ++round) {
    if (!meet(run)) return false;
    atomic_store((Atomic*)variable(run, run->node), round + 1);
    for (uint64_t other = 0; other < run->nodes; ++other) {
      const uint64_t is_new = atomic_load((Atomic*)variable(run, other)) > round;
      run->seen[round] |= is_new << other;
    }
  }
  return true;
}

// Stores 1, 2, 3 and so on at `offset`, which need not be aligned, until some node has had `rounds`
// turns. It sees its turns and its stores. A turn is a store after another node's to the same page,
// in which a word says who was last. Here `stride` is the size of a page.
bool contend(const Run* run, uint64_t offset) {
  // One instruction, even across two pages.
  typedef uint64_t __attribute__((aligned(1))) Unaligned;
  Atomic* first = (Atomic*)variable(run, offset / run->stride) + 1;
  Atomic* last = (Atomic*)variable(run, (offset + sizeof(Unaligned) - 1) / run->stride) + 1;
  Atomic* stop = run->control + 1;
  uint64_t turns = 0, stores = 0;
  if (!meet(run)) return false;
  const time_t end = time(NULL) + (time_t)run->timeout_seconds;
  while (!atomic_load(stop)) {
    *(volatile Unaligned*)(run->memory + offset) = ++stores;
    const uint64_t before_first = atomic_exchange(first, run->node);
    const uint64_t before_last = atomic_exchange(last, run->node);
    turns += before_first != run->node || before_last != run->node;
    if (turns == run->rounds) atomic_store(stop, 1);
    if (time(NULL) > end) return false;
    thrd_yield();
  }
  run->seen[0] = turns;
  run->seen[1] = stores;
  return true;
}
