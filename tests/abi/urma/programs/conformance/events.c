// Completion events and asynchronous events.
#include <fcntl.h>

#include "cases.h"

// Sleeps on the descriptor, so the device must get there with no help from this thread.
static void expect_wake_up(const Side* side, urma_jfc_t* wanted) {
  urma_jfc_t* fired[2];
  CHECK(readable(side->jfce->fd, MAX_WAIT_MS));
  EQUAL(urma_wait_jfc(side->jfce, 2, 0, fired), 1);
  CHECK(fired[0] == wanted);
  CHECK(!readable(side->jfce->fd, 0));
  urma_ack_jfc(fired, &(uint32_t){1}, 1);
}

static void send_to_b(bool solicited) {
  receive(&b, 0, 8, 1);
  urma_jfs_wr_t* wr = request(&a, URMA_OPC_SEND, 0, 0, 8, 1);
  wr->flag.bs.solicited_enable = solicited;
  OK(run(&a, wr));
}

static bool b_sleeps(void) { return !readable(b.jfce->fd, QUIET_MS); }

CASE(arming_gives_one_event) {
  open_pair();
  urma_jfc_t* fired;
  EQUAL(urma_wait_jfc(b.jfce, 0, 0, &fired), -1);
  OK(urma_rearm_jfc(b.received, false));
  EQUAL(urma_wait_jfc(b.jfce, 1, QUIET_MS, &fired), 0);
  send_to_b(false);
  expect_wake_up(&b, b.received);
  send_to_b(false);
  CHECK(b_sleeps());
  // Arming a queue that is not empty fires at once.
  OK(urma_rearm_jfc(b.received, false));
  expect_wake_up(&b, b.received);

  OK(urma_rearm_jfc(a.sent, false));
  post(&a, request(&a, URMA_OPC_READ, 0, 0, MEMORY_SIZE, 2));
  expect_wake_up(&a, a.sent);
  CHECK(memcmp(a.memory, b.memory, MEMORY_SIZE) == 0);
}

CASE(an_event_is_never_spurious) {
  open_pair();
  urma_jfc_t* fired;
  OK(urma_rearm_jfc(b.received, false));
  send_to_b(false);
  RECORD(b.received, 1, URMA_CR_SUCCESS);
  EQUAL(urma_wait_jfc(b.jfce, 1, 0, &fired), 0);
  send_to_b(false);
  expect_wake_up(&b, b.received);
}

CASE(solicited_only_fires_for_solicited_receives_and_errors) {
  open_pair();
  OK(urma_rearm_jfc(b.received, true));
  send_to_b(false);
  CHECK(b_sleeps());
  send_to_b(true);
  expect_wake_up(&b, b.received);
  for (int i = 0; i < 2; ++i) RECORD(b.received, 1, URMA_CR_SUCCESS);

  OK(urma_rearm_jfc(b.received, true));
  CHECK(b_sleeps());
  receive(&b, 0, 1, 2);
  post(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 2));
  expect_wake_up(&b, b.received);
}

CASE(moderation_by_count) {
  open_pair();
  OK(urma_modify_jfc(b.received, &(urma_jfc_attr_t){JFC_MODERATE_COUNT, 3, 0}));
  OK(urma_rearm_jfc(b.received, false));
  for (int i = 0; i < 3; ++i) {
    CHECK(b_sleeps());
    send_to_b(false);
  }
  expect_wake_up(&b, b.received);
}

CASE(moderation_by_period) {
  open_pair();
  const uint32_t both = JFC_MODERATE_COUNT | JFC_MODERATE_PERIOD;
  OK(urma_modify_jfc(b.received, &(urma_jfc_attr_t){both, 100, 60000}));
  OK(urma_rearm_jfc(b.received, false));
  const int64_t start = now_ms();
  send_to_b(false);
  expect_wake_up(&b, b.received);
  CHECK(now_ms() - start >= 59);
}

CASE(a_jfc_stays_until_its_events_are_acknowledged) {
  open_pair();
  urma_jetty_cfg_t cfg = jetty_config(&a);
  urma_jfc_t *jfc = cfg.jfs_cfg.jfc = new_jfc(&a, 4), *fired;
  replace_jetty(&a, cfg);
  OK(urma_rearm_jfc(jfc, false));
  post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, 1));
  EQUAL(urma_wait_jfc(a.jfce, 1, -1, &fired), 1);
  OK(urma_delete_jetty(a.jetty));
  REFUSED(urma_delete_jfc(jfc), URMA_EAGAIN, "acknowledged");
  urma_ack_jfc(&fired, &(uint32_t){1}, 1);
  OK(urma_delete_jfc(jfc));
}

static atomic_int waiter;

static bool waiter_sleeps(void) {
  char path[64], state = 0;
  snprintf(path, sizeof path, "/proc/self/task/%d/stat", waiter);
  FILE* file = fopen(path, "r");
  if (file == NULL) return false;
  EQUAL(fscanf(file, "%*d %*s %c", &state), 1);
  fclose(file);
  return state == 'S';
}

static void* wait_for_ever(void* jfce) {
  urma_jfc_t* fired;
  // The first call may sleep for other reasons, such as loading.
  EQUAL(urma_wait_jfc(jfce, 1, 0, &fired), 0);
  waiter = gettid();
  urma_wait_jfc(jfce, 1, -1, &fired);
  return NULL;
}

CASE(a_thread_can_be_cancelled_while_it_waits_on_a_deleted_jfce) {
  urma_jfce_t* jfce = urma_create_jfce(open_context("udma0", 0));
  urma_context_t* ctx = jfce->urma_ctx;
  pthread_t thread;
  void* result;
  OK(pthread_create(&thread, NULL, wait_for_ever, jfce));
  while (!waiter_sleeps()) usleep(1000);
  OK(urma_delete_jfce(jfce));
  OK(urma_delete_context(ctx));
  // Long enough for the wait to go round again.
  usleep(250000);
  OK(pthread_cancel(thread));
  OK(pthread_join(thread, &result));
  CHECK(result == PTHREAD_CANCELED);
}

CASE(a_threshold_raises_one_event) {
  open_pair();
  for (int of_jetty = 0; of_jetty < 2; ++of_jetty) {
    for (int i = 0; i < 4; ++i) receive(&b, 0, 8, i);
    urma_jetty_attr_t attr = {JETTY_RX_THRESHOLD | JETTY_STATE, 2, URMA_JETTY_STATE_READY};
    OK(of_jetty ? urma_modify_jetty(b.jetty, &attr)
                : urma_modify_jfr(b.jfr, &(urma_jfr_attr_t){JFR_RX_THRESHOLD, 2, 0}));
    for (int left = 3; left >= 0; --left) {
      OK(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 1)));
      if (left == 1 && of_jetty)
        EQUAL(expect_event(&b, URMA_EVENT_JETTY_LIMIT).element.jetty, b.jetty);
      if (left == 1 && !of_jetty) EQUAL(expect_event(&b, URMA_EVENT_JFR_LIMIT).element.jfr, b.jfr);
      CHECK(!readable(b.ctx->async_fd, 0));
    }
  }
  close_side(&b);
}

CASE(overflowing_a_jfc_raises_one_event_and_loses_only_records) {
  open_pair();
  urma_jetty_cfg_t cfg = jetty_config(&a);
  a.sent = cfg.jfs_cfg.jfc = new_jfc(&a, 2);
  replace_jetty(&a, cfg);
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < DEPTH; ++i) post(&a, request(&a, URMA_OPC_NOP, 0, 0, 0, i));
    EQUAL(expect_event(&a, URMA_EVENT_JFC_ERR).element.jfc, a.sent);
    CHECK(!readable(a.ctx->async_fd, 0));
    for (int i = 0; i < 2; ++i) RECORD(a.sent, i, URMA_CR_SUCCESS);
    CHECK(stays_empty(a.sent));
  }
}

CASE(events_about_a_deleted_jetty_are_dropped) {
  a = open_side("udma0", mode);
  char rule[64];
  snprintf(rule, sizeof rule, "event=jetty_err,jetty=%u", a.jetty->jetty_id.id);
  OK(softub_inject(a.ctx, rule));
  CHECK(readable(a.ctx->async_fd, 0));
  OK(urma_delete_jetty(a.jetty));
  CHECK(!readable(a.ctx->async_fd, 0));
  OK(fcntl(a.ctx->async_fd, F_SETFL, O_NONBLOCK));
  EQUAL(urma_get_async_event(a.ctx, &(urma_async_event_t){0}), URMA_FAIL);
  EQUAL(errno, EAGAIN);
}
