// Failures on demand.
#include "cases.h"

#define INJECT(side, ...)                       \
  do {                                          \
    char rules[200];                            \
    snprintf(rules, sizeof rules, __VA_ARGS__); \
    OK(softub_inject((side).ctx, rules));       \
  } while (0)

// In the order of their numbers, from 1.
static const char* const STATUSES[] = {
    "unsupported_opcode", "loc_len",          "loc_operation",
    "loc_access",         "rem_resp_len",     "rem_unsupported_req",
    "rem_operation",      "rem_access_abort", "URMA_CR_ACK_TIMEOUT_ERR",
    "rnr_retry_cnt_exc",  "wr_flush",         "wr_suspend_done",
    "wr_flush_err_done",  "wr_unhandled",     "loc_data_poison",
    "rem_data_poison"};

static urma_cr_status_t try_write(const Side* side) {
  return run(side, request(side, URMA_OPC_WRITE, 200, 200, 8, 1));
}

CASE(every_status_on_a_request) {
  open_pair();
  for (size_t i = 0; i < COUNT(STATUSES); ++i) {
    INJECT(a, "status=%s", STATUSES[i]);
    EQUAL(try_write(&a), i + 1);
    check_write_works();
  }
  CHECK(memcmp(a.memory + 200, b.memory + 200, 8) != 0);
}

CASE(every_status_on_a_receive) {
  open_pair();
  for (size_t i = 0; i < COUNT(STATUSES); ++i) {
    INJECT(b, "status=%s,on=recv", STATUSES[i]);
    receive(&b, 0, 8, i);
    EQUAL(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, i)), URMA_CR_REM_ACCESS_ABORT_ERR);
    RECORD(b.received, i, i + 1);
  }
}

CASE(rules_from_the_environment) {
  setenv("SOFTUB_INJECT", "status=rem_operation,after=2,count=2; event=dev_fatal", 1);
  open_pair();
  expect_event(&a, URMA_EVENT_DEV_FATAL);
  for (int i = 0; i < 6; ++i)
    EQUAL(try_write(&a), i == 2 || i == 3 ? URMA_CR_REM_OPERATION_ERR : URMA_CR_SUCCESS);
}

CASE(a_rule_strikes_only_its_jetty_until_it_is_removed) {
  open_pair();
  Side other = a;
  other.jetty = new_jetty(&a, jetty_config(&a));
  INJECT(a, "status=loc_operation,count=all,jetty=%u", other.jetty->jetty_id.id);
  for (int i = 0; i < 3; ++i) {
    OK(try_write(&a));
    EQUAL(try_write(&other), URMA_CR_LOC_OPERATION_ERR);
  }
  INJECT(a, "none");
  OK(try_write(&other));
}

CASE(a_bad_rule_is_refused) {
  setenv("SOFTUB_INJECT", "stauts=loc_len", 1);
  REFUSED(urma_init(NULL), URMA_EINVAL, "SOFTUB_INJECT");
  unsetenv("SOFTUB_INJECT");
  open_pair();
  REFUSED(softub_inject(a.ctx, "status=loc_len;status=bad"), URMA_EINVAL, "ack_timeout");
  REFUSED(softub_inject(a.ctx, "after=3"), URMA_EINVAL, "nothing happen");
  check_write_works();
}

CASE(every_event) {
  a = open_side("udma0", mode);
  urma_jetty_grp_cfg_t group = {"group", {{URMA_TOKEN_PLAIN_TEXT}}, {TOKEN}, .id = 0};
  urma_jetty_cfg_t cfg = jetty_config(&a);
  cfg.jetty_grp = urma_create_jetty_grp(a.ctx, &group);
  replace_jetty(&a, cfg);
  urma_jfs_t* jfs = urma_create_jfs(a.ctx, &cfg.jfs_cfg);
  // In the order of their numbers.
  const struct {
    const char* name;
    void* about;
  } events[] = {{"jfc_err", a.sent},
                {"jfs_err", jfs},
                {"jfr_err", a.jfr},
                {"jfr_limit", a.jfr},
                {"jetty_err", a.jetty},
                {"jetty_limit", a.jetty},
                {"jetty_grp_err", cfg.jetty_grp},
                {"port_active", NULL},
                {"port_down", NULL},
                {"dev_fatal", NULL},
                {"eid_change", NULL},
                {"elr_err", NULL},
                {"elr_done", NULL}};
  for (size_t i = 0; i < COUNT(events); ++i) {
    const uint32_t id = events[i].about == jfs ? jfs->jfs_id.id : a.jetty->jetty_id.id;
    INJECT(a, "event=%s,jetty=%u", events[i].name, id);
    EQUAL(expect_event(&a, i).element.jfc, events[i].about);
    CHECK(!readable(a.ctx->async_fd, 0));
  }
  OK(urma_delete_jfs(jfs));
  OK(urma_delete_jetty(a.jetty));
  OK(urma_delete_jetty_grp(cfg.jetty_grp));
}

CASE(an_event_after_some_requests) {
  open_pair();
  INJECT(a, "event=jetty_err,after=2");
  for (int i = 0; i < 3; ++i) {
    CHECK(!readable(a.ctx->async_fd, 0));
    OK(try_write(&a));
  }
  EQUAL(expect_event(&a, URMA_EVENT_JETTY_ERR).element.jetty, a.jetty);
}

CASE(a_late_completion_holds_back_those_after_it) {
  open_pair();
  INJECT(a, "late=80ms");
  OK(urma_rearm_jfc(a.sent, false));
  const int64_t start = now_ms();
  for (int tag = 1; tag <= 2; ++tag) post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, tag));
  CHECK(readable(a.jfce->fd, MAX_WAIT_MS));
  CHECK(now_ms() - start >= 79);
  for (int tag = 1; tag <= 2; ++tag) RECORD(a.sent, tag, URMA_CR_SUCCESS);
  CHECK(memcmp(a.memory, b.memory, 8) == 0);
}

static urma_port_state_t port_state(const Side* side) {
  urma_device_attr_t attr;
  OK(urma_query_device(side->ctx->dev, &attr));
  return attr.port_attr[0].state;
}

CASE(the_local_port_goes_down_and_up) {
  open_pair();
  INJECT(a, "event=port_down,after=1");
  check_write_works();
  EQUAL(try_write(&a), URMA_CR_ACK_TIMEOUT_ERR);
  expect_event(&a, URMA_EVENT_PORT_DOWN);
  EQUAL(port_state(&a), URMA_PORT_DOWN);
  INJECT(a, "event=port_active");
  expect_event(&a, URMA_EVENT_PORT_ACTIVE);
  EQUAL(port_state(&a), URMA_PORT_ACTIVE);
  check_write_works();
}

CASE(the_remote_port_goes_down_and_up) {
  setenv("SOFTUB_TIMEOUT", "2", 1);
  open_pair();
  check_write_works();
  INJECT(b, "event=port_down");
  EQUAL(try_write(&a), URMA_CR_ACK_TIMEOUT_ERR);
  CHECK(memcmp(a.memory + 200, b.memory + 200, 8) != 0);
  INJECT(b, "event=port_active");
  check_write_works();
}
