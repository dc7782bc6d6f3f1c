// Requests that are refused when posted, and those that fail for a real cause.
#include <signal.h>
#include <sys/wait.h>

#include "cases.h"

// Between two good requests, `wr` must stop the chain.
static void check_stops_chain(urma_jfs_wr_t* wr, const char* field) {
  fill(a.memory, 16, (uintptr_t)wr);
  urma_jfs_wr_t *first = request(&a, URMA_OPC_WRITE, 0, 0, 8, 1), *bad = NULL;
  first->next = wr;
  wr->next = request(&a, URMA_OPC_WRITE, 8, 8, 8, 3);
  REFUSED(urma_post_jetty_send_wr(a.jetty, first, &bad), URMA_EINVAL, field);
  CHECK(bad == wr);
  RECORD(a.sent, 1, URMA_CR_SUCCESS);
  OK(run(&a, request(&a, URMA_OPC_NOP, 0, 0, 0, 4)));
  CHECK(memcmp(a.memory, b.memory, 8) == 0);
  CHECK(memcmp(a.memory + 8, b.memory + 8, 8) != 0);
}

CASE(bad_wr_is_the_first_refused_request) {
  open_pair();
  const urma_opcode_t lacking[] = {URMA_OPC_SWAP, URMA_OPC_FSUB, URMA_OPC_FAND,
                                   URMA_OPC_FOR,  URMA_OPC_FXOR, URMA_OPC_LAST};
  for (size_t i = 0; i < COUNT(lacking); ++i)
    check_stops_chain(request(&a, lacking[i], 0, 0, 8, 2), "opcode");
  check_stops_chain(request(&a, URMA_OPC_CAS, 0, 0, 2, 2), "src->len");
  check_stops_chain(request(&a, URMA_OPC_FADD, 0, 0, 16, 2), "src->len");

  const int too_many[][2] = {{URMA_OPC_WRITE, 14},
                             {URMA_OPC_WRITE_IMM, 13},
                             {URMA_OPC_WRITE_NOTIFY, 12},
                             {URMA_OPC_READ, 7}};
  for (size_t i = 0; i < COUNT(too_many); ++i) {
    urma_jfs_wr_t* wr = request(&a, too_many[i][0], 0, 0, 8, 2);
    (wr->opcode == URMA_OPC_READ ? &wr->rw.dst : &wr->rw.src)->num_sge = too_many[i][1];
    check_stops_chain(wr, "num_sge");
  }

  urma_jfs_wr_t* wr = request(&a, URMA_OPC_SEND, 0, 0, 209, 2);
  wr->flag.bs.inline_flag = 1;
  check_stops_chain(wr, "inline");
  wr = request(&a, URMA_OPC_WRITE, 0, 0, 8, 2);
  wr->tjetty = NULL;
  check_stops_chain(wr, "tjetty");
  wr = request(&a, URMA_OPC_WRITE, 0, 0, 8, 2);
  wr->flag.bs.place_order = 3;
  check_stops_chain(wr, "place_order");
  REFUSED(urma_post_jetty_send_wr(a.jetty, wr, NULL), URMA_EINVAL, "bad_wr");
}

CASE(a_send_slot_is_freed_only_by_polling) {
  open_pair();
  urma_jfs_wr_t *chain[DEPTH + 2] = {0}, *bad = NULL;
  for (int i = DEPTH; i >= 0; --i) {
    chain[i] = request(&a, URMA_OPC_WRITE, 0, 0, 8, i);
    chain[i]->next = chain[i + 1];
  }
  urma_log_set_level(URMA_VLOG_LEVEL_DEBUG);
  REFUSED(urma_post_jetty_send_wr(a.jetty, chain[0], &bad), URMA_ENOMEM, "jfs_cfg.depth");
  CHECK(bad == chain[DEPTH]);
  usleep(1000 * QUIET_MS);
  EQUAL(urma_post_jetty_send_wr(a.jetty, bad, &bad), URMA_ENOMEM);
  RECORD(a.sent, 0, URMA_CR_SUCCESS);
  post(&a, bad);
  for (int i = 1; i <= DEPTH; ++i) RECORD(a.sent, i, URMA_CR_SUCCESS);
}

CASE(bad_wr_of_receives) {
  open_pair();
  urma_sge_t sges[5] = {local_sge(&b, 0, 8)};
  urma_jfr_wr_t chain[DEPTH + 1], *bad = NULL;
  for (int i = 0; i <= DEPTH; ++i)
    chain[i] = (urma_jfr_wr_t){{sges, i == 2 ? 5 : 1}, i, i < DEPTH ? &chain[i + 1] : NULL};
  REFUSED(urma_post_jfr_wr(b.jfr, chain, &bad), URMA_EINVAL, "num_sge");
  CHECK(bad == &chain[2]);
  bad->src.num_sge = 1;
  EQUAL(urma_post_jfr_wr(b.jfr, bad, &bad), URMA_ENOMEM);
  CHECK(bad == &chain[DEPTH]);
  for (int i = 0; i < DEPTH; ++i) {
    OK(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, i)));
    RECORD(b.received, i, URMA_CR_SUCCESS);
  }
}

CASE(unregistered_local_memory_fails_even_unsignalled) {
  open_pair();
  uint8_t outside[8] = {0};
  urma_jfs_wr_t* wr = request(&a, URMA_OPC_READ, 0, 0, 8, 1);
  wr->rw.dst.sge->addr = (uintptr_t)outside;
  wr->flag.bs.complete_enable = 0;
  REFUSED(run(&a, wr), URMA_CR_LOC_ACCESS_ERR, "sge.addr");
  CHECK(memcmp(outside, (uint8_t[8]){0}, 8) == 0);
  EQUAL(run(&a, request(&a, URMA_OPC_WRITE, MEMORY_SIZE - 7, 0, 8, 2)), URMA_CR_LOC_ACCESS_ERR);

  receive(&b, MEMORY_SIZE - 7, 8, 3);
  EQUAL(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 4)), URMA_CR_REM_ACCESS_ABORT_ERR);
  RECORD(b.received, 3, URMA_CR_LOC_ACCESS_ERR);
  check_write_works();
}

CASE(a_send_above_the_limit) {
  open_pair();
  receive(&b, 0, MEMORY_SIZE, 1);
  REFUSED(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 65537, 1)), URMA_CR_LOC_LEN_ERR, "send.src");
  CHECK(stays_empty(b.received));
}

CASE(a_receive_that_is_too_short) {
  open_pair();
  const uint8_t beyond = b.memory[10];
  a.memory[10] = ~beyond;
  receive(&b, 0, 10, 1);
  EQUAL(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 11, 2)), URMA_CR_REM_UNSUPPORTED_REQ_ERR);
  RECORD(b.received, 1, URMA_CR_LOC_LEN_ERR);
  EQUAL(b.memory[10], beyond);
}

CASE(a_misaligned_atomic) {
  open_pair();
  REFUSED(run(&a, request(&a, URMA_OPC_FADD, 0, 4, 8, 1)), URMA_CR_REM_UNSUPPORTED_REQ_ERR,
          "dst->addr");
}

CASE(tokens_ranges_and_rights_guard_remote_memory) {
  open_pair();
  static uint8_t before[MEMORY_SIZE];
  memcpy(before, b.memory, MEMORY_SIZE);
  const urma_cr_status_t denied = URMA_CR_REM_ACCESS_ABORT_ERR;
  EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 0, MEMORY_SIZE - 200000, 200001, 1)), denied);
  EQUAL(run(&a, request(&a, URMA_OPC_READ, 0, MEMORY_SIZE, 1, 1)), denied);
  EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 0, -1, 2, 1)), denied);

  const struct {
    uint32_t access, token;
    urma_cr_status_t read, write, atomic;
  } grants[] = {
      {ALL_ACCESS, TOKEN + 1, denied, denied, denied},
      {URMA_ACCESS_LOCAL_ONLY, TOKEN, denied, denied, denied},
      {URMA_ACCESS_READ, TOKEN, URMA_CR_SUCCESS, denied, denied},
      {URMA_ACCESS_READ | URMA_ACCESS_WRITE, TOKEN, URMA_CR_SUCCESS, URMA_CR_SUCCESS, denied},
  };
  for (size_t i = 0; i < COUNT(grants); ++i) {
    CHECK(memcmp(before, b.memory, MEMORY_SIZE) == 0);
    urma_target_seg_t* seg = new_seg(&b, seg_config(b.memory, 4096, grants[i].access));
    a.remote = import_seg(&a, seg->seg, grants[i].token);
    EQUAL(run(&a, request(&a, URMA_OPC_READ, 0, 0, 8, 1)), grants[i].read);
    EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 8, 0, 8, 2)), grants[i].write);
    EQUAL(run(&a, request(&a, URMA_OPC_FADD, 0, 0, 8, 3)), grants[i].atomic);
    OK(urma_unregister_seg(seg));
    EQUAL(run(&a, request(&a, URMA_OPC_READ, 0, 0, 8, 4)), denied);
  }
}

CASE(policy_none_ignores_the_token) {
  open_pair();
  urma_seg_cfg_t cfg = seg_config(b.memory, 4096, ALL_ACCESS);
  cfg.flag.bs.token_policy = URMA_TOKEN_NONE;
  a.remote = import_seg(&a, new_seg(&b, cfg)->seg, TOKEN + 1);
  check_write_works();
}

CASE(the_jfr_token_guards_sends_and_immediates) {
  open_pair();
  receive(&b, 0, 8, 1);
  a.peer = import_queue(&a, b.jetty->jetty_id, URMA_JETTY, TOKEN + 1);
  EQUAL(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 1)), URMA_CR_REM_ACCESS_ABORT_ERR);
  EQUAL(run(&a, request(&a, URMA_OPC_WRITE_IMM, 0, 0, 8, 2)), URMA_CR_REM_ACCESS_ABORT_ERR);
  CHECK(stays_empty(b.received));
  CHECK(memcmp(a.memory, b.memory, 8) != 0);
}

CASE(a_send_waits_for_a_receive_as_rnr_retry_says) {
  open_pair();
  post(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 1));
  CHECK(stays_empty(a.sent));
  receive(&b, 0, 8, 2);
  RECORD(a.sent, 1, URMA_CR_SUCCESS);
  RECORD(b.received, 2, URMA_CR_SUCCESS);

  urma_jetty_cfg_t cfg = jetty_config(&a);
  for (cfg.jfs_cfg.rnr_retry = 0; cfg.jfs_cfg.rnr_retry < 7; cfg.jfs_cfg.rnr_retry += 6) {
    replace_jetty(&a, cfg);
    EQUAL(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 3)), URMA_CR_RNR_RETRY_CNT_EXC_ERR);
    check_write_works();
  }
}

CASE(um_drops_a_send_that_finds_no_receive) {
  mode = URMA_TM_UM;
  open_pair();
  OK(run(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, 1)));
  CHECK(stays_empty(b.received));
}

CASE(a_dead_peer_gives_ack_timeout) {
  setenv("SOFTUB_TIMEOUT", "3", 1);
  const pid_t peer = open_two_processes();
  OK(run(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, 1)));
  OK(kill(peer, SIGKILL));
  EQUAL(waitpid(peer, NULL, 0), peer);
  EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, 2)), URMA_CR_ACK_TIMEOUT_ERR);
  close_side(&a);
}

CASE(unregistering_fails_only_the_receives_that_lose_their_memory) {
  open_pair();
  new_seg(&b, seg_config(b.memory + 4096, 4096, ALL_ACCESS));
  for (int i = 0; i < 3; ++i) receive(&b, 4096 * i, 4096, i);
  OK(urma_unregister_seg(b.seg));
  for (int i = 0; i < 3; ++i) {
    post(&a, request(&a, URMA_OPC_SEND, 0, 0, 8, i));
    RECORD(b.received, i, i == 1 ? URMA_CR_SUCCESS : URMA_CR_LOC_ACCESS_ERR);
    EQUAL(memcmp(a.memory, b.memory + 4096 * i, 8) == 0, i == 1);
  }
}
