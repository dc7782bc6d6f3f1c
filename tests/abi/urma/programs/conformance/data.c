// Every opcode between two processes. Each case keeps a model of both memories, and compares the
// whole of them at its end, so a byte too many fails like a byte too few.
#include "cases.h"

static const uint64_t IMMEDIATE = 0xFEDCBA9876543210;
static uint8_t here[MEMORY_SIZE], there[MEMORY_SIZE];

static void copy_memory(void* out) { memcpy(out, b.memory, MEMORY_SIZE); }
static void take_record(void* out) { *(urma_cr_t*)out = next_record(b.received); }
static void post_receive(void* range) { receive(&b, ((int*)range)[0], ((int*)range)[1], 77); }

static void peer_receives(int offset, int length) {
  on_peer(post_receive, (int[]){offset, length}, 2 * sizeof(int));
}

static urma_cr_t peer_record(urma_cr_opcode_t opcode, uint32_t length) {
  urma_cr_t record = {0};
  on_peer(take_record, &record, sizeof record);
  OK(record.status);
  EQUAL(record.user_ctx, 77);
  EQUAL(record.flag.bs.s_r, 1);
  EQUAL(record.opcode, opcode);
  EQUAL(record.completion_len, length);
  CHECK(memcmp(&record.remote_id.eid, &a.ctx->eid, sizeof(urma_eid_t)) == 0);
  return record;
}

static void begin(void) {
  open_two_processes();
  memcpy(here, a.memory, MEMORY_SIZE);
  on_peer(copy_memory, there, MEMORY_SIZE);
  CHECK(memcmp(here, there, 16) != 0);
}

static void compare(void) {
  static uint8_t found[MEMORY_SIZE];
  on_peer(copy_memory, found, MEMORY_SIZE);
  CHECK(memcmp(found, there, MEMORY_SIZE) == 0);
  CHECK(memcmp(a.memory, here, MEMORY_SIZE) == 0);
}

static void end(void) {
  compare();
  close_two_processes();
}

static const uint32_t SIZES[] = {0, 1, 7, 64, 65, 1000, 4097, 16385, 65536, 65537, 700001};

static bool fits_a_send(uint32_t size) { return size <= (mode == URMA_TM_UM ? 1024 : 65536); }

CASE_IN_EACH_MODE(writes) {
  begin();
  for (size_t i = 0; i < COUNT(SIZES); ++i) {
    post(&a, request(&a, URMA_OPC_WRITE, 3 * i, 5 * i + 1, SIZES[i], i));
    const urma_cr_t record = RECORD(a.sent, i, URMA_CR_SUCCESS);
    EQUAL(record.completion_len, SIZES[i]);
    EQUAL(record.flag.value, ((urma_cr_flag_t){.bs.jetty = 1}).value);
    EQUAL(record.local_id, a.jetty->jetty_id.id);
    EQUAL(record.user_data, a.jetty);
    memcpy(there + 5 * i + 1, here + 3 * i, SIZES[i]);
    compare();
  }
  end();
}

CASE_IN_EACH_MODE(reads) {
  begin();
  for (size_t i = 0; i < COUNT(SIZES); ++i) {
    post(&a, request(&a, URMA_OPC_READ, 3 * i, 5 * i + 1, SIZES[i], i));
    EQUAL(RECORD(a.sent, i, URMA_CR_SUCCESS).completion_len, SIZES[i]);
    memcpy(here + 3 * i, there + 5 * i + 1, SIZES[i]);
    compare();
  }
  end();
}

CASE_IN_EACH_MODE(sends_with_and_without_an_immediate) {
  begin();
  for (size_t i = 0; fits_a_send(SIZES[i]); ++i) {
    for (int with = 0; with < 2; ++with) {
      peer_receives(i + 9 * with, 65536);
      urma_jfs_wr_t* wr = request(&a, with ? URMA_OPC_SEND_IMM : URMA_OPC_SEND, 3, 0, SIZES[i], i);
      wr->send.imm_data = IMMEDIATE;
      OK(run(&a, wr));
      const urma_cr_t record =
          peer_record(with ? URMA_CR_OPC_SEND_WITH_IMM : URMA_CR_OPC_SEND, SIZES[i]);
      EQUAL(record.imm_data, with ? IMMEDIATE : 0);
      EQUAL(record.remote_id.id, a.jetty->jetty_id.id);
      EQUAL(record.local_id, a.peer->id.id);
      memcpy(there + i + 9 * with, here + 3, SIZES[i]);
      compare();
    }
  }
  end();
}

CASE_IN_EACH_MODE(writes_with_an_immediate) {
  begin();
  for (size_t i = 0; i < COUNT(SIZES); ++i) {
    peer_receives(0, 8);
    urma_jfs_wr_t* wr = request(&a, URMA_OPC_WRITE_IMM, i, 100, SIZES[i], i);
    wr->rw.notify_data = IMMEDIATE + i;
    OK(run(&a, wr));
    EQUAL(peer_record(URMA_CR_OPC_WRITE_WITH_IMM, SIZES[i]).imm_data, IMMEDIATE + i);
    memcpy(there + 100, here + i, SIZES[i]);
    compare();
  }
  end();
}

CASE_IN_EACH_MODE(writes_with_a_notify_word) {
  begin();
  for (size_t i = 0; i < COUNT(SIZES); ++i) {
    urma_jfs_wr_t* wr = request(&a, URMA_OPC_WRITE_NOTIFY, i, 1000, SIZES[i], i);
    wr->rw.dst.sge[wr->rw.dst.num_sge++] = remote_sge(&a, 8 * i, 8);
    wr->rw.notify_data = IMMEDIATE + i;
    OK(run(&a, wr));
    memcpy(there + 1000, here + i, SIZES[i]);
    memcpy(there + 8 * i, &wr->rw.notify_data, 8);
    compare();
  }
  end();
}

CASE_IN_EACH_MODE(fetch_and_add) {
  begin();
  for (uint32_t width = 4; width <= 8; width *= 2) {
    urma_jfs_wr_t* wr = request(&a, URMA_OPC_FADD, 8 * width, 16 * width, width, 1);
    wr->faa.operand = IMMEDIATE;
    OK(run(&a, wr));
    uint64_t sum = 0;
    memcpy(here + 8 * width, there + 16 * width, width);
    memcpy(&sum, there + 16 * width, width);
    sum += IMMEDIATE;
    memcpy(there + 16 * width, &sum, width);
  }
  end();
}

CASE_IN_EACH_MODE(compare_and_swap_of_4_8_and_16_bytes) {
  begin();
  for (uint32_t width = 4; width <= 16; width *= 2) {
    for (int matches = 0; matches < 2; ++matches) {
      uint64_t expected[2] = {0}, desired[2] = {IMMEDIATE, ~IMMEDIATE};
      memcpy(expected, there + 16 * width, width);
      ((uint8_t*)expected)[width - 1] ^= !matches;
      urma_jfs_wr_t* wr =
          request(&a, URMA_OPC_CAS, 64 * width + 16 * matches, 16 * width, width, 1);
      wr->cas.cmp_data = width == 16 ? (uintptr_t)expected : expected[0];
      wr->cas.swap_data = width == 16 ? (uintptr_t)desired : desired[0];
      OK(run(&a, wr));
      memcpy(here + 64 * width + 16 * matches, there + 16 * width, width);
      if (matches) memcpy(there + 16 * width, desired, width);
      compare();
    }
  }
  end();
}

// Pieces in falling order of address, one of them empty. Gives their total length.
static uint32_t scatter(urma_sg_t* list, uint32_t count, uint32_t size) {
  list->num_sge = count;
  for (uint32_t i = 0; i < count; ++i)
    list->sge[i] = local_sge(&a, (count - i) * (size + 11), i == 1 ? 0 : size);
  return (count - 1) * size;
}

static void model_list(urma_sg_t list, uint8_t* remote, bool reading) {
  for (uint32_t i = 0; i < list.num_sge; remote += list.sge[i++].len) {
    uint8_t* local = here + (list.sge[i].addr - (uintptr_t)a.memory);
    memcpy(reading ? local : remote, reading ? remote : local, list.sge[i].len);
  }
}

CASE_IN_EACH_MODE(sge_lists_in_writes_and_reads) {
  begin();
  for (uint32_t size = 3; size < 50000; size *= 23) {
    urma_jfs_wr_t* wr = request(&a, URMA_OPC_WRITE, 0, 1, 0, 1);
    wr->rw.dst.sge->len = scatter(&wr->rw.src, 13, size);
    OK(run(&a, wr));
    model_list(wr->rw.src, there + 1, false);

    wr = request(&a, URMA_OPC_READ, 0, 600001, 0, 2);
    wr->rw.src.sge->len = scatter(&wr->rw.dst, 6, size);
    OK(run(&a, wr));
    model_list(wr->rw.dst, there + 600001, true);
    compare();
  }
  end();
}

static void post_split_receive(void* unused) {
  (void)unused;
  urma_sge_t sges[] = {local_sge(&b, 5000, 100), local_sge(&b, 0, 0), local_sge(&b, 10, 2000)};
  urma_jfr_wr_t wr = {{sges, COUNT(sges)}, 77, NULL}, *bad;
  OK(urma_post_jfr_wr(b.jfr, &wr, &bad));
}

CASE_IN_EACH_MODE(sge_lists_in_sends_and_receives) {
  begin();
  on_peer(post_split_receive, &(char){0}, 1);
  urma_jfs_wr_t* wr = request(&a, URMA_OPC_SEND, 0, 0, 0, 1);
  const uint32_t length = scatter(&wr->send.src, 13, 70);
  OK(run(&a, wr));
  peer_record(URMA_CR_OPC_SEND, length);
  uint8_t message[1024];
  model_list(wr->send.src, message, false);
  memcpy(there + 5000, message, 100);
  memcpy(there + 10, message + 100, length - 100);
  end();
}

CASE_IN_EACH_MODE(inline_data_is_copied_at_once_from_unregistered_memory) {
  begin();
  const urma_opcode_t opcodes[] = {URMA_OPC_WRITE, URMA_OPC_WRITE, URMA_OPC_WRITE_IMM,
                                   URMA_OPC_SEND};
  for (size_t i = 0; i < COUNT(opcodes); ++i) {
    uint8_t data[208];
    fill(data, sizeof data, i);
    memcpy(there + 1000 * i, data, sizeof data);
    if (opcodes[i] != URMA_OPC_WRITE) peer_receives(1000 * i, sizeof data);
    urma_jfs_wr_t* wr = request(&a, opcodes[i], 0, 1000 * i, sizeof data, i);
    urma_sg_t* source = opcodes[i] == URMA_OPC_SEND ? &wr->send.src : &wr->rw.src;
    source->sge[0] = (urma_sge_t){.addr = (uintptr_t)data, .len = 8};
    source->sge[source->num_sge++] = (urma_sge_t){.addr = (uintptr_t)data + 8, .len = 200};
    wr->flag.bs.inline_flag = 1;
    post(&a, wr);
    explicit_bzero(data, sizeof data);
    RECORD(a.sent, i, URMA_CR_SUCCESS);
  }
  peer_record(URMA_CR_OPC_WRITE_WITH_IMM, 208);
  peer_record(URMA_CR_OPC_SEND, 208);
  end();
}

CASE_IN_EACH_MODE(a_signalled_nop_frees_the_slots_of_unsignalled_writes) {
  begin();
  for (int round = 0; round < 4; ++round) {
    for (int i = 0; i < DEPTH - 1; ++i) {
      urma_jfs_wr_t* wr = request(&a, URMA_OPC_WRITE, round, 3000 * i, 2000, i);
      wr->flag.bs.complete_enable = 0;
      post(&a, wr);
      memcpy(there + 3000 * i, here + round, 2000);
    }
    OK(run(&a, request(&a, URMA_OPC_NOP, 0, 0, 0, 100)));
    compare();
  }
  CHECK(stays_empty(a.sent));
  end();
}

CASE_IN_EACH_MODE(a_fenced_write_carries_what_the_read_before_it_fetched) {
  begin();
  enum { SIZE = 300000 };
  urma_jfs_wr_t* wr = request(&a, URMA_OPC_READ, 0, 0, SIZE, 1);
  wr->next = request(&a, URMA_OPC_WRITE, 0, SIZE, SIZE, 2);
  wr->next->flag.bs.fence = 1;
  post(&a, wr);
  RECORD(a.sent, 1, URMA_CR_SUCCESS);
  RECORD(a.sent, 2, URMA_CR_SUCCESS);
  memcpy(here, there, SIZE);
  memcpy(there + SIZE, there, SIZE);
  end();
}

CASE_IN_EACH_MODE(user_tseg_stands_in_for_an_import) {
  begin();
  urma_user_tseg_t named = {a.remote->seg.attr, a.remote->seg.token_id, {TOKEN}};
  for (int reading = 0; reading < 2; ++reading) {
    urma_jfs_wr_t* wr =
        request(&a, reading ? URMA_OPC_READ : URMA_OPC_WRITE, 9000 * reading, 50, 5000, 1);
    urma_sge_t* remote = reading ? wr->rw.src.sge : wr->rw.dst.sge;
    remote->tseg = NULL;
    remote->user_tseg = &named;
    OK(run(&a, wr));
    ++named.token_value.token;
    EQUAL(run(&a, wr), URMA_CR_REM_ACCESS_ABORT_ERR);
    --named.token_value.token;
  }
  memcpy(there + 50, here, 5000);
  memcpy(here + 9000, here, 5000);
  end();
}

CASE_IN_EACH_MODE(send_invalidate_revokes_the_token_id) {
  begin();
  OK(run(&a, request(&a, URMA_OPC_WRITE, 0, 500, 10, 1)));
  memcpy(there + 500, here, 10);
  peer_receives(0, 100);
  urma_jfs_wr_t* wr = request(&a, URMA_OPC_SEND_INVALIDATE, 0, 0, 100, 2);
  wr->send.tseg = a.remote;
  OK(run(&a, wr));
  EQUAL(peer_record(URMA_CR_OPC_SEND_WITH_INV, 100).invalid_token.token_id, a.remote->seg.token_id);
  memcpy(there, here, 100);
  EQUAL(run(&a, request(&a, URMA_OPC_WRITE, 0, 600, 10, 3)), URMA_CR_REM_ACCESS_ABORT_ERR);
  end();
}

static void flat_receive(void* id) {
  OK(urma_recv(b.jfr, b.seg, (uintptr_t)b.memory + 7000, 500, 77));
  *(urma_jfr_id_t*)id = b.jfr->jfr_id;
}

CASE(the_flat_calls_on_a_bare_jfs_and_jfr) {
  begin();
  urma_jfs_cfg_t cfg = jetty_config(&a).jfs_cfg;
  urma_jfs_t* jfs = urma_create_jfs(a.ctx, &cfg);
  urma_rjfr_t remote = {.trans_mode = mode};
  on_peer(flat_receive, &remote.jfr_id, sizeof remote.jfr_id);
  urma_target_jetty_t* jfr = urma_import_jfr(a.ctx, &remote, &(urma_token_t){TOKEN});
  OK(urma_advise_jfr(jfs, jfr));

  const urma_jfs_wr_flag_t flag = {.bs.complete_enable = 1};
  const uint64_t local = (uintptr_t)a.memory, base = a.remote->seg.ubva.va;
  OK(urma_write(jfs, jfr, a.remote, a.seg, base + 1, local + 2, 300, flag, 0));
  OK(urma_read(jfs, jfr, a.seg, a.remote, local + 1000, base + 2000, 400, flag, 1));
  OK(urma_send(jfs, jfr, a.seg, local + 3000, 500, flag, 2));
  for (int i = 0; i < 3; ++i) {
    const urma_cr_t record = RECORD(a.sent, i, URMA_CR_SUCCESS);
    EQUAL(record.flag.value, 0);
    EQUAL(record.user_data, jfs);
  }
  const urma_cr_t record = peer_record(URMA_CR_OPC_SEND, 500);
  EQUAL(record.flag.bs.jetty, 0);
  EQUAL(record.local_id, remote.jfr_id.id);
  EQUAL(record.remote_id.id, jfs->jfs_id.id);
  memcpy(there + 1, here + 2, 300);
  memcpy(here + 1000, there + 2000, 400);
  memcpy(there + 7000, here + 3000, 500);
  OK(urma_unimport_jfr(jfr));
  OK(urma_delete_jfs(jfs));
  end();
}

CASE(the_ping_responder_echoes) {
  begin();
  Side pinger = a;
  pinger.peer = import_queue(&a, (urma_jetty_id_t){a.peer->id.eid, 0, 5}, URMA_JETTY, 0);
  // The responder knows no token.
  urma_jfr_cfg_t open = jfr_config(&a);
  open.flag.bs.token_policy = URMA_TOKEN_NONE;
  pinger.jfr = urma_create_jfr(a.ctx, &open);
  pinger.jetty = new_jetty(&a, jetty_config(&pinger));
  // More pings than it has buffers.
  for (uint32_t i = 0; i <= 128; ++i) {
    receive(&pinger, 8192, 4096, i);
    urma_jfs_wr_t* wr = request(&pinger, URMA_OPC_SEND_IMM, i, 0, 32 * i, i);
    wr->send.imm_data = IMMEDIATE + i;
    OK(run(&pinger, wr));
    const urma_cr_t echo = RECORD(a.received, i, URMA_CR_SUCCESS);
    EQUAL(echo.imm_data, IMMEDIATE + i);
    EQUAL(echo.completion_len, 32 * i);
    EQUAL(echo.remote_id.id, 5);
    memcpy(here + 8192, here + i, 32 * i);
  }
  OK(urma_delete_jetty(pinger.jetty));
  OK(urma_delete_jfr(pinger.jfr));
  OK(urma_unimport_jetty(pinger.peer));
  end();
}
