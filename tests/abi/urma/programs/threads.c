// liburma under several threads: `threads wake-ups|senders|stress`.
#include <semaphore.h>
#include <unistd.h>

#include "side.h"

static Side a, b;

static pthread_t start(void* (*body)(void*), uintptr_t argument) {
  pthread_t thread;
  OK(pthread_create(&thread, NULL, body, (void*)argument));
  return thread;
}

// Sleeps in the library or on the descriptor until the JFC fires, and takes one record.
static urma_cr_t sleep_for_record(const Side* side, urma_jfc_t* jfc, bool on_descriptor) {
  urma_jfc_t* fired;
  urma_cr_t record;
  OK(urma_rearm_jfc(jfc, false));
  if (on_descriptor) CHECK(readable(side->jfce->fd, MAX_WAIT_MS));
  EQUAL(urma_wait_jfc(side->jfce, 1, on_descriptor ? 0 : MAX_WAIT_MS, &fired), 1);
  CHECK(fired == jfc);
  urma_ack_jfc(&fired, &(uint32_t){1}, 1);
  EQUAL(urma_poll_jfc(jfc, 1, &record), 1);
  return record;
}

// Only one completion is ever on its way, so no later one can make up for a lost wake-up.

enum { RACES = 100000 };
static sem_t next_race;

static bool is_a_receive(uint64_t race) { return race % 16 < 2; }

static void dawdle(unsigned* seed) {
  for (volatile int spins = rand_r(seed) % 1000; spins > 0; --spins) {
  }
}

static void* post_races(void* unused) {
  unsigned seed = 1;
  for (uint64_t race = 0; race < RACES; ++race) {
    OK(sem_wait(&next_race));
    dawdle(&seed);
    if (is_a_receive(race)) {
      receive(&a, 8, 8, race);
      post(&b, request(&b, URMA_OPC_SEND, 8, 0, 8, race));
      OK(sleep_for_record(&b, b.sent, false).status);
    } else {
      post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, race));
    }
  }
  return unused;
}

static void wake_ups(void) {
  unsigned seed = 2;
  OK(sem_init(&next_race, 0, 0));
  const pthread_t poster = start(post_races, 0);
  for (uint64_t race = 0; race < RACES; ++race) {
    // Busy cores make each race cost time slices, so a race has a time limit and the run has none.
    alarm(2 * MAX_WAIT_MS / 1000);
    OK(sem_post(&next_race));
    dawdle(&seed);
    const urma_cr_t record =
        sleep_for_record(&a, is_a_receive(race) ? a.received : a.sent, race % 2);
    OK(record.status);
    EQUAL(record.user_ctx, race);
  }
  OK(pthread_join(poster, NULL));
}

// Every sender keeps sending until the slowest has been heard enough, so one that starves fails.

enum { SENDERS = 64, RECEIVES = 4, ENOUGH = 20 };

static void send_number(const Side* sender, uint64_t index, uint64_t number) {
  memcpy(a.memory + 8 * index, &number, 8);
  urma_jfs_wr_t* wr = request(sender, URMA_OPC_SEND_IMM, 8 * index, 0, 8, index);
  wr->send.imm_data = index;
  post(sender, wr);
}

static void many_senders(void) {
  Side senders[SENDERS];
  uint64_t sent[SENDERS] = {0}, heard[SENDERS] = {0};
  for (int i = 0; i < RECEIVES; ++i) receive(&b, 8 * i, 8, i);
  for (int i = 0; i < SENDERS; ++i) {
    senders[i] = a;
    senders[i].jetty = new_jetty(&a, jetty_config(&a));
    send_number(&senders[i], i, sent[i]++);
  }
  const int64_t deadline = now_ms() + 2 * MAX_WAIT_MS;
  for (int satisfied = 0; satisfied < SENDERS;) {
    CHECK(now_ms() < deadline);
    urma_cr_t record;
    while (urma_poll_jfc(a.sent, 1, &record) == 1) {
      OK(record.status);
      send_number(&senders[record.user_ctx], record.user_ctx, sent[record.user_ctx]++);
    }
    if (urma_poll_jfc(b.received, 1, &record) != 1) continue;
    OK(record.status);
    EQUAL(((uint64_t*)b.memory)[record.user_ctx], heard[record.imm_data]);
    satisfied += ++heard[record.imm_data] == ENOUGH;
    receive(&b, 8 * record.user_ctx, 8, record.user_ctx);
  }
  for (int i = 0; i < SENDERS; ++i) OK(urma_delete_jetty(senders[i].jetty));
}

// Workers make, use and delete their own queues on two shared contexts, while others share a Jetty.

enum { WORKERS = 3, LIVES = 12, SHARERS = 2, ADDS = 500, LONG_COPY = 100000 };

static void exchange(const Side* user, const Side* home, uint64_t seed) {
  const uint32_t size = seed % 2 ? LONG_COPY : 100;
  fill(user->memory, size, seed);
  OK(run(user, request(user, URMA_OPC_WRITE, 0, 0, size, 1)));
  post(user, request(user, URMA_OPC_READ, LONG_COPY, 0, size, 2));
  OK(sleep_for_record(user, user->sent, seed % 3 == 0).status);
  CHECK(memcmp(user->memory, user->memory + LONG_COPY, size) == 0);

  post(user, request(user, URMA_OPC_SEND, 0, 0, 100, 3));
  receive(home, 2 * LONG_COPY, 100, 4);
  OK(sleep_for_record(home, home->received, seed % 3 == 1).status);
  RECORD(user->sent, 3, URMA_CR_SUCCESS);
  CHECK(memcmp(user->memory, home->memory + 2 * LONG_COPY, 100) == 0);
}

static void* post_long_writes(void* side) {
  for (int i = 0; i < DEPTH; ++i) post(side, request(side, URMA_OPC_WRITE, 0, 0, LONG_COPY, i));
  return NULL;
}

// However the race goes, each request must come back once, in order.
static void interrupt_writes(const Side* user) {
  const pthread_t poster = start(post_long_writes, (uintptr_t)user);
  RECORD(user->sent, 0, URMA_CR_SUCCESS);
  OK(move_jetty(user->jetty, URMA_JETTY_STATE_ERROR));
  OK(pthread_join(poster, NULL));
  uint64_t tag = 1;
  urma_cr_t record;
  while ((record = next_record(user->sent)).status != URMA_CR_WR_FLUSH_ERR_DONE)
    EQUAL(record.user_ctx, tag++);
  while (urma_flush_jetty(user->jetty, 1, &record) == 1) EQUAL(record.user_ctx, tag++);
  EQUAL(tag, DEPTH);
}

static void* work(void* index) {
  for (uint64_t life = 0; life < LIVES; ++life) {
    const urma_transport_mode_t mode = life % 2 ? URMA_TM_RC : URMA_TM_RM;
    Side user = side_on((uintptr_t)index % 2 ? a.ctx : b.ctx, mode);
    Side home = side_on((uintptr_t)index % 2 ? b.ctx : a.ctx, mode);
    meet(&user, card_of(&home));
    for (uint64_t seed = 0; seed < 6; ++seed) exchange(&user, &home, seed + 6 * life);
    if (life % 3 == 0) {
      post_long_writes(&user);
    } else {
      interrupt_writes(&user);
    }
    clear_side(&home);
    clear_side(&user);
  }
  return NULL;
}

// A thread may poll another's record, but each has posted one more than it has polled.
static void* add(void* unused) {
  static atomic_int places;
  for (int i = 0; i < ADDS; ++i) {
    urma_jfs_wr_t* wr = request(&a, URMA_OPC_FADD, 8 * places++, 0, 8, 0);
    wr->faa.operand = 1;
    OK(run(&a, wr));
  }
  return unused;
}

static void* raise_events(void* unused) {
  for (int i = 0; i < ADDS; ++i) {
    urma_async_event_t event;
    OK(softub_inject(a.ctx, "event=elr_done"));
    OK(urma_get_async_event(a.ctx, &event));
    urma_ack_async_event(&event);
    OK(urma_query_device(b.ctx->dev, &(urma_device_attr_t){0}));
    usleep(100);
  }
  return unused;
}

static void stress(void) {
  memset(b.memory, 0, 8);
  pthread_t threads[WORKERS + SHARERS + 1];
  for (size_t i = 0; i < COUNT(threads); ++i)
    threads[i] = start(i < WORKERS ? work : i < WORKERS + SHARERS ? add : raise_events, i);
  for (size_t i = 0; i < COUNT(threads); ++i) OK(pthread_join(threads[i], NULL));

  bool seen[SHARERS * ADDS] = {0};
  for (size_t i = 0; i < COUNT(seen); ++i) {
    const uint64_t old = ((uint64_t*)a.memory)[i];
    CHECK(old < COUNT(seen) && !seen[old]);
    seen[old] = true;
  }
}

int main(int argc, char** argv) {
  EQUAL(argc, 2);
  a = open_side("udma0", URMA_TM_RM);
  b = open_side("udma1", URMA_TM_RM);
  meet(&a, card_of(&b));
  meet(&b, card_of(&a));
  if (strcmp(argv[1], "wake-ups") == 0) {
    wake_ups();
  } else if (strcmp(argv[1], "senders") == 0) {
    many_senders();
  } else {
    CHECK(strcmp(argv[1], "stress") == 0);
    stress();
  }
  close_side(&a);
  close_side(&b);
  puts("passed");
  return 0;
}
