// The state machines, their markers and the flush calls.
#include "cases.h"

static urma_jetty_state_t state_of(urma_jetty_t* jetty) {
  urma_jetty_attr_t attr;
  OK(urma_query_jetty(jetty, &(urma_jetty_cfg_t){0}, &attr));
  return attr.state;
}

static urma_status_t move_jfr(urma_jfr_state_t state) {
  return urma_modify_jfr(b.jfr, &(urma_jfr_attr_t){.mask = JFR_STATE, .state = state});
}

// The first send waits for its path, so only later ones start as they are posted.
static void connect_for_sends(void) {
  receive(&b, 0, 8, 0);
  OK(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 0)));
}

static void expect_marker(urma_cr_status_t status) {
  const urma_cr_t marker = next_record(a.sent);
  EQUAL(marker.status, status);
  EQUAL(marker.local_id, a.jetty->jetty_id.id);
  CHECK(stays_empty(a.sent));
}

// The flush must give the requests tagged from `first` to `last`, one call at a time, and no more.
static void expect_unhandled(uint64_t first, uint64_t last) {
  urma_cr_t records[DEPTH];
  for (uint64_t tag = first; tag <= last; ++tag) {
    EQUAL(urma_flush_jetty(a.jetty, 1, records), 1);
    EQUAL(records->status, URMA_CR_WR_UNHANDLED);
    EQUAL(records->user_ctx, tag);
  }
  EQUAL(urma_flush_jetty(a.jetty, DEPTH, records), 0);
}

CASE(every_jetty_transition) {
  // In the order RESET, READY, SUSPENDED, ERROR.
  const bool allowed[4][4] = {{1, 1, 0, 0}, {1, 1, 1, 1}, {0, 1, 1, 1}, {1, 0, 0, 1}};
  a = open_side("udma0", mode);
  for (urma_jetty_state_t from = 0; from < 4; ++from) {
    for (urma_jetty_state_t to = 0; to < 4; ++to) {
      replace_jetty(&a, jetty_config(&a));
      EQUAL(state_of(a.jetty), URMA_JETTY_STATE_READY);
      OK(move_jetty(a.jetty, from));
      EQUAL(move_jetty(a.jetty, to), allowed[from][to] ? URMA_SUCCESS : URMA_FAIL);
      EQUAL(state_of(a.jetty), allowed[from][to] ? to : from);
    }
  }
  REFUSED(urma_modify_jetty(a.jetty, &(urma_jetty_attr_t){0}), URMA_EINVAL, "mask");
}

CASE(an_idle_jetty_gives_one_marker_for_each_state) {
  open_pair();
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_SUSPENDED));
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_SUSPENDED));
  expect_marker(URMA_CR_WR_SUSPEND_DONE);
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_ERROR));
  expect_marker(URMA_CR_WR_FLUSH_ERR_DONE);
  expect_unhandled(1, 0);
  REFUSED(urma_flush_jetty(a.jetty, 0, &(urma_cr_t){0}), -EINVAL, "cr_cnt");
  REFUSED(urma_flush_jetty(a.jetty, DEPTH + 1, &(urma_cr_t){0}), -EINVAL, "cr_cnt");
}

CASE(suspending_lets_started_requests_finish_before_the_marker) {
  open_pair();
  connect_for_sends();
  post(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 1));
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_SUSPENDED));
  for (int tag = 2; tag <= 4; ++tag) post(&a, request(&a, URMA_OPC_WRITE, 200, 200, 8, tag));
  CHECK(stays_empty(a.sent));
  expect_unhandled(1, 0);
  receive(&b, 0, 8, 0);
  RECORD(a.sent, 1, URMA_CR_SUCCESS);
  expect_marker(URMA_CR_WR_SUSPEND_DONE);
  expect_unhandled(2, 4);
  CHECK(memcmp(a.memory + 200, b.memory + 200, 8) != 0);
}

CASE(resuming_runs_what_waited) {
  open_pair();
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_SUSPENDED));
  post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, 1));
  expect_marker(URMA_CR_WR_SUSPEND_DONE);
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_READY));
  RECORD(a.sent, 1, URMA_CR_SUCCESS);
  CHECK(memcmp(a.memory, b.memory, 8) == 0);
}

CASE(error_flushes_started_requests_and_reset_recovers) {
  mode = URMA_TM_RC;
  open_pair();
  connect_for_sends();
  for (int tag = 1; tag <= 2; ++tag) post(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, tag));
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_ERROR));
  for (int tag = 3; tag <= 5; ++tag) post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, tag));
  for (int tag = 1; tag <= 2; ++tag) RECORD(a.sent, tag, URMA_CR_WR_FLUSH_ERR);
  expect_marker(URMA_CR_WR_FLUSH_ERR_DONE);
  expect_unhandled(3, 5);

  receive(&a, 0, 8, 6);
  EQUAL(run(&b, request(&b, URMA_OPC_SEND, 0, 0, 8, 7)), URMA_CR_REM_ACCESS_ABORT_ERR);
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_RESET));
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_READY));
  OK(run(&b, request(&b, URMA_OPC_SEND, 0, 0, 8, 8)));
  RECORD(a.received, 6, URMA_CR_SUCCESS);
  check_write_works();
  for (int i = 0; i < DEPTH; ++i) post(&a, request(&a, URMA_OPC_NOP, 0, 0, 0, i));
}

CASE(error_suspend_stops_the_queue_at_a_failure) {
  open_pair();
  urma_jetty_cfg_t cfg = jetty_config(&a);
  cfg.jfs_cfg.flag.bs.error_suspend = 1;
  replace_jetty(&a, cfg);
  EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 0, MEMORY_SIZE, 8, 1)), URMA_CR_REM_ACCESS_ABORT_ERR);
  EQUAL(state_of(a.jetty), URMA_JETTY_STATE_SUSPENDED);
  post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, 2));
  expect_marker(URMA_CR_WR_SUSPEND_DONE);
  expect_unhandled(2, 2);
  OK(move_jetty(a.jetty, URMA_JETTY_STATE_READY));
  check_write_works();
}

CASE(a_bare_jfs_has_the_same_states) {
  open_pair();
  urma_jfs_cfg_t cfg = jetty_config(&a).jfs_cfg;
  urma_jfs_t* jfs = urma_create_jfs(a.ctx, &cfg);
  urma_jfs_attr_t attr = {JFS_STATE, URMA_JETTY_STATE_ERROR};
  urma_jfs_wr_t* bad;
  OK(urma_modify_jfs(jfs, &attr));
  OK(urma_post_jfs_wr(jfs, request(&a, URMA_OPC_WRITE, 0, 0, 8, 1), &bad));
  urma_cr_t record = next_record(a.sent);
  EQUAL(record.status, URMA_CR_WR_FLUSH_ERR_DONE);
  EQUAL(record.local_id, jfs->jfs_id.id);
  EQUAL(urma_flush_jfs(jfs, 1, &record), 1);
  EQUAL(record.status, URMA_CR_WR_UNHANDLED);
  attr.state = URMA_JETTY_STATE_READY;
  EQUAL(urma_modify_jfs(jfs, &attr), URMA_FAIL);
  OK(urma_query_jfs(jfs, &cfg, &attr));
  EQUAL(attr.state, URMA_JETTY_STATE_ERROR);
}

CASE(a_jfr_in_error_flushes_its_receives) {
  open_pair();
  receive(&b, 0, 8, 1);
  OK(move_jfr(URMA_JFR_STATE_ERROR));
  receive(&b, 0, 8, 2);
  for (int tag = 1; tag <= 2; ++tag)
    EQUAL(RECORD(b.received, tag, URMA_CR_WR_FLUSH_ERR).flag.bs.s_r, 1);
  EQUAL(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 3)), URMA_CR_REM_ACCESS_ABORT_ERR);
  REFUSED(move_jfr(URMA_JFR_STATE_READY), URMA_FAIL, "attr->state");
  OK(move_jfr(URMA_JFR_STATE_RESET));
  OK(move_jfr(URMA_JFR_STATE_READY));
  receive(&b, 0, 8, 4);
  OK(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 5)));
  RECORD(b.received, 4, URMA_CR_SUCCESS);
}

CASE(deleting_a_jetty_removes_its_records_and_no_others) {
  open_pair();
  Side other = a;
  other.jetty = new_jetty(&a, jetty_config(&a));
  post(&a, request(&a, URMA_OPC_NOP, 0, 0, 0, 1));
  post(&other, request(&a, URMA_OPC_NOP, 0, 0, 0, 2));
  post(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 3));
  OK(urma_delete_jetty(a.jetty));
  RECORD(a.sent, 2, URMA_CR_SUCCESS);
  CHECK(stays_empty(a.sent));
}
