/*
 * Two URMA contexts meet, and one writes into the other's memory. They would usually be two
 * processes, which swap the segment's and the Jetty's descriptors over a socket.
 *
 *   eval "$(softub env)"
 *   cc examples/urma_hello.c $(pkg-config --cflags --libs urma) -o hello
 *   softub run --devices udma0,udma1 -- ./hello
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <urma_api.h>

enum { kSize = 4096, kDepth = 16, kToken = 0xACE };

typedef struct {
  urma_context_t* context;
  urma_jfc_t* completions;
  urma_jetty_t* jetty;
  urma_target_seg_t* segment;
  char* memory;
} Side;

static void* made(void* handle, const char* what) {
  if (!handle) err(1, "%s", what);
  return handle;
}

static Side open_side(char* name) {
  Side side;
  side.context = made(urma_create_context(made(urma_get_device_by_name(name), name), 0), name);

  urma_jfc_cfg_t jfc = {.depth = kDepth};
  side.completions = made(urma_create_jfc(side.context, &jfc), "urma_create_jfc");

  urma_jfr_cfg_t jfr = {
      .depth = kDepth, .trans_mode = URMA_TM_RM, .max_sge = 1, .jfc = side.completions};
  urma_jetty_cfg_t jetty = {
      .flag.bs.share_jfr = 1,
      .jfs_cfg = {.depth = kDepth, .trans_mode = URMA_TM_RM, .max_sge = 1, .jfc = side.completions},
      .shared.jfr = made(urma_create_jfr(side.context, &jfr), "urma_create_jfr")};
  side.jetty = made(urma_create_jetty(side.context, &jetty), "urma_create_jetty");

  side.memory = memset(made(aligned_alloc(kSize, kSize), "aligned_alloc"), 0, kSize);
  urma_seg_cfg_t segment = {.va = (uintptr_t)side.memory,
                            .len = kSize,
                            .token_value = {kToken},
                            .flag.bs.token_policy = URMA_TOKEN_PLAIN_TEXT,
                            .flag.bs.access = URMA_ACCESS_READ | URMA_ACCESS_WRITE};
  side.segment = made(urma_register_seg(side.context, &segment), "urma_register_seg");
  return side;
}

int main(void) {
  if (urma_init(NULL) != URMA_SUCCESS) errx(1, "urma_init failed");
  const Side user = open_side("udma0"), home = open_side("udma1");

  urma_token_t token = {kToken};
  urma_rjetty_t peer = {
      .jetty_id = home.jetty->jetty_id, .trans_mode = URMA_TM_RM, .type = URMA_JETTY};
  urma_target_jetty_t* target =
      made(urma_import_jetty(user.context, &peer, &token), "urma_import_jetty");
  urma_target_seg_t* remote = made(
      urma_import_seg(user.context, &home.segment->seg, &token, 0, (urma_import_seg_flag_t){0}),
      "urma_import_seg");

  strcpy(user.memory, "hello from another device");
  urma_sge_t from = {.addr = (uintptr_t)user.memory, .len = kSize, .tseg = user.segment};
  urma_sge_t to = {.addr = remote->seg.ubva.va, .len = kSize, .tseg = remote};
  urma_jfs_wr_t write = {.opcode = URMA_OPC_WRITE,
                         .flag.bs.complete_enable = 1,
                         .tjetty = target,
                         .rw = {.src = {&from, 1}, .dst = {&to, 1}}};
  urma_jfs_wr_t* refused;
  if (urma_post_jetty_send_wr(user.jetty, &write, &refused) != URMA_SUCCESS) errx(1, "post failed");

  /* Every request completes: one to a silent peer does so with ACK_TIMEOUT_ERR. */
  urma_cr_t record;
  int count = 0;
  while (count == 0) count = urma_poll_jfc(user.completions, 1, &record);
  if (count < 0) errx(1, "urma_poll_jfc failed");
  if (record.status != URMA_CR_SUCCESS) errx(1, "the write failed with status %d", record.status);

  puts(home.memory);
  return 0;
}
