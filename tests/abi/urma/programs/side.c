#include "side.h"

#include <poll.h>
#include <sched.h>
#include <time.h>

void check(int64_t found, int64_t wanted, const char* text, const char* file, int line) {
  if (found == wanted) return;
  fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, text, (long long)found,
          (long long)wanted);
  _exit(1);
}

int64_t now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

bool readable(int fd, int timeout_ms) {
  return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

void fill(uint8_t* memory, size_t size, uint64_t seed) {
  for (size_t i = 0; i < size; ++i) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    memory[i] = seed >> 56;
  }
}

urma_context_t* open_context(const char* device, uint32_t eid_index) {
  const urma_status_t status = urma_init(NULL);
  CHECK(status == URMA_SUCCESS || status == URMA_EEXIST);
  urma_context_t* ctx = urma_create_context(urma_get_device_by_name((char*)device), eid_index);
  CHECK(ctx);
  return ctx;
}

urma_jfr_cfg_t jfr_config(const Side* side) {
  return (urma_jfr_cfg_t){.depth = DEPTH,
                          .flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT,
                          .trans_mode = side->mode,
                          .max_sge = 4,
                          .min_rnr_timer = 6,
                          .jfc = side->received,
                          .token_value = {TOKEN}};
}

urma_jetty_cfg_t jetty_config(const Side* side) {
  return (urma_jetty_cfg_t){.flag.bs.share_jfr = 1,
                            .jfs_cfg = {.depth = DEPTH,
                                        .trans_mode = side->mode,
                                        .max_sge = 13,
                                        .max_inline_data = 208,
                                        .rnr_retry = URMA_TYPICAL_RNR_RETRY,
                                        .err_timeout = URMA_TYPICAL_ERR_TIMEOUT,
                                        .jfc = side->sent},
                            .shared.jfr = side->jfr};
}

urma_seg_cfg_t seg_config(void* memory, uint64_t size, uint32_t access) {
  return (urma_seg_cfg_t){.va = (uintptr_t)memory,
                          .len = size,
                          .token_value = {TOKEN},
                          .flag.bs = {.token_policy = URMA_TOKEN_PLAIN_TEXT, .access = access}};
}

urma_jetty_t* new_jetty(const Side* side, urma_jetty_cfg_t cfg) {
  urma_jetty_t* jetty = urma_create_jetty(side->ctx, &cfg);
  CHECK(jetty);
  return jetty;
}

urma_jfc_t* new_jfc(const Side* side, uint32_t depth) {
  urma_jfc_cfg_t cfg = {.depth = depth, .flag.bs.non_blocking = 1, .jfce = side->jfce};
  urma_jfc_t* jfc = urma_create_jfc(side->ctx, &cfg);
  CHECK(jfc);
  return jfc;
}

urma_target_seg_t* new_seg(const Side* side, urma_seg_cfg_t cfg) {
  urma_target_seg_t* seg = urma_register_seg(side->ctx, &cfg);
  CHECK(seg);
  return seg;
}

urma_target_seg_t* import_seg(const Side* side, urma_seg_t seg, uint32_t token) {
  urma_target_seg_t* imported =
      urma_import_seg(side->ctx, &seg, &(urma_token_t){token}, 0, (urma_import_seg_flag_t){0});
  CHECK(imported);
  return imported;
}

urma_target_jetty_t* import_queue(const Side* side, urma_jetty_id_t id, urma_target_type_t type,
                                  uint32_t token) {
  urma_rjetty_t remote = {.jetty_id = id,
                          .trans_mode = side->mode,
                          .type = type,
                          .tp_type = side->mode == URMA_TM_UM ? URMA_UTP : URMA_RTP};
  urma_target_jetty_t* imported = urma_import_jetty(side->ctx, &remote, &(urma_token_t){token});
  CHECK(imported);
  return imported;
}

Side side_on(urma_context_t* ctx, urma_transport_mode_t mode) {
  Side side = {.mode = mode, .ctx = ctx};
  CHECK(side.jfce = urma_create_jfce(ctx));
  side.sent = new_jfc(&side, 1024);
  side.received = new_jfc(&side, 1024);
  urma_jfr_cfg_t cfg = jfr_config(&side);
  CHECK(side.jfr = urma_create_jfr(ctx, &cfg));
  side.jetty = new_jetty(&side, jetty_config(&side));
  CHECK(side.memory = aligned_alloc(sysconf(_SC_PAGESIZE), MEMORY_SIZE));
  fill(side.memory, MEMORY_SIZE, ctx->eid.in6.interface_id + side.jetty->jetty_id.id);
  side.seg = new_seg(&side, seg_config(side.memory, MEMORY_SIZE, ALL_ACCESS));
  return side;
}

Side open_side(const char* device, urma_transport_mode_t mode) {
  return side_on(open_context(device, 0), mode);
}

Card card_of(const Side* side) {
  urma_rjetty_t* jetty;
  urma_seg_t* seg;
  uint32_t size;
  OK(urma_get_rjetty(side->jetty, &jetty, &size));
  EQUAL(size, 48);
  OK(urma_get_seg_ctx(side->seg, &seg, &size));
  EQUAL(size, 48);
  const Card card = {*jetty, *seg};
  urma_put_rjetty(jetty);
  urma_put_seg_ctx(seg);
  return card;
}

void meet(Side* side, Card card) {
  CHECK(side->peer = urma_import_jetty(side->ctx, &card.jetty, &(urma_token_t){TOKEN}));
  side->remote = import_seg(side, card.seg, TOKEN);
  if (side->mode == URMA_TM_RC) OK(urma_bind_jetty(side->jetty, side->peer));
}

void clear_side(Side* side) {
  if (side->jetty->remote_jetty) OK(urma_unbind_jetty(side->jetty));
  OK(urma_delete_jetty(side->jetty));
  if (side->peer) OK(urma_unimport_jetty(side->peer));
  if (side->remote) OK(urma_unimport_seg(side->remote));
  OK(urma_delete_jfr(side->jfr));
  OK(urma_delete_jfc(side->sent));
  OK(urma_delete_jfc(side->received));
  OK(urma_delete_jfce(side->jfce));
  OK(urma_unregister_seg(side->seg));
  free(side->memory);
}

void close_side(Side* side) {
  clear_side(side);
  OK(urma_delete_context(side->ctx));
}

urma_sge_t local_sge(const Side* side, uint64_t offset, uint32_t length) {
  return (urma_sge_t){(uintptr_t)side->memory + offset, length, side->seg, NULL};
}

urma_sge_t remote_sge(const Side* side, uint64_t offset, uint32_t length) {
  return (urma_sge_t){side->remote->seg.ubva.va + offset, length, side->remote, NULL};
}

urma_jfs_wr_t* request(const Side* side, urma_opcode_t opcode, uint64_t local, uint64_t remote,
                       uint32_t length, uint64_t tag) {
  static _Thread_local struct Slot {
    urma_jfs_wr_t wr;
    urma_sge_t here[16], there[2];
  } slots[64];
  static _Thread_local size_t turn;
  struct Slot* slot = memset(&slots[turn++ % COUNT(slots)], 0, sizeof *slot);
  slot->here[0] = local_sge(side, local, length);
  slot->there[0] = remote_sge(side, remote, length);
  const urma_sg_t here = {slot->here, 1}, there = {slot->there, 1};

  urma_jfs_wr_t* wr = &slot->wr;
  wr->opcode = opcode;
  wr->flag.bs.complete_enable = 1;
  wr->tjetty = side->peer;
  wr->user_ctx = tag;
  if (opcode >= URMA_OPC_SEND) {
    wr->send.src = here;
  } else if (opcode >= URMA_OPC_CAS) {
    wr->cas.src = here.sge;
    wr->cas.dst = there.sge;
  } else {
    wr->rw.src = opcode == URMA_OPC_READ ? there : here;
    wr->rw.dst = opcode == URMA_OPC_READ ? here : there;
  }
  return wr;
}

void post(const Side* side, urma_jfs_wr_t* wr) {
  urma_jfs_wr_t* bad;
  OK(urma_post_jetty_send_wr(side->jetty, wr, &bad));
}

urma_cr_status_t run(const Side* side, urma_jfs_wr_t* wr) {
  post(side, wr);
  const urma_cr_t record = next_record(side->sent);
  EQUAL(record.user_ctx, wr->user_ctx);
  return record.status;
}

void receive(const Side* side, uint64_t offset, uint32_t length, uint64_t tag) {
  urma_sge_t sge = local_sge(side, offset, length);
  urma_jfr_wr_t wr = {{&sge, 1}, tag, NULL}, *bad;
  OK(urma_post_jetty_recv_wr(side->jetty, &wr, &bad));
}

static bool poll_for(urma_jfc_t* jfc, urma_cr_t* record, int timeout_ms) {
  for (const int64_t deadline = now_ms() + timeout_ms; now_ms() < deadline; sched_yield()) {
    const int count = urma_poll_jfc(jfc, 1, record);
    CHECK(count >= 0);
    if (count == 1) return true;
  }
  return false;
}

urma_cr_t next_record(urma_jfc_t* jfc) {
  urma_cr_t record;
  CHECK(poll_for(jfc, &record, MAX_WAIT_MS));
  return record;
}

urma_cr_t expect_record(urma_jfc_t* jfc, uint64_t tag, urma_cr_status_t status, const char* file,
                        int line) {
  urma_cr_t record;
  check(poll_for(jfc, &record, MAX_WAIT_MS), 1, "the number of records", file, line);
  check(record.status, status, "the record's status", file, line);
  check(record.user_ctx, tag, "the record's user_ctx", file, line);
  return record;
}

bool stays_empty(urma_jfc_t* jfc) { return !poll_for(jfc, &(urma_cr_t){0}, QUIET_MS); }

urma_status_t move_jetty(urma_jetty_t* jetty, urma_jetty_state_t state) {
  return urma_modify_jetty(jetty, &(urma_jetty_attr_t){.mask = JETTY_STATE, .state = state});
}
