// Writes through liburma between registered heap buffers, each polled to its completion.
#include <urma_api.h>

#include "sample.h"

typedef struct {
  urma_seg_t segment;
  urma_jfr_id_t jfr;
} Offer;

typedef struct {
  urma_jfs_t* jfs;
  urma_jfc_t* jfc;
  urma_jfs_wr_t wr;
} Writer;

static void write_once(void* state) {
  Writer* writer = state;
  urma_jfs_wr_t* bad = NULL;
  REQUIRE(urma_post_jfs_wr(writer->jfs, &writer->wr, &bad) == URMA_SUCCESS);
  urma_cr_t record;
  int count = 0;
  while (count == 0) count = urma_poll_jfc(writer->jfc, 1, &record);
  REQUIRE(count == 1 && record.status == URMA_CR_SUCCESS);
}

static void lend(const Sample* sample, urma_context_t* context, urma_jfc_t* jfc,
                 urma_target_seg_t* local) {
  urma_jfr_cfg_t config = {.depth = 1, .trans_mode = URMA_TM_RM, .max_sge = 1, .jfc = jfc};
  const urma_jfr_t* jfr = urma_create_jfr(context, &config);
  REQUIRE(jfr != NULL);
  const Offer offer = {local->seg, jfr->jfr_id};
  tell(sample, &offer, sizeof offer);
  check_at_home(sample);
}

static void initiate(const Sample* sample, urma_context_t* context, urma_jfc_t* jfc,
                     urma_target_seg_t* local) {
  Offer offer;
  hear(sample, &offer, sizeof offer);
  urma_token_t token = {0};
  const urma_import_seg_flag_t flag = {.bs.access = URMA_ACCESS_READ | URMA_ACCESS_WRITE};
  urma_target_seg_t* remote = urma_import_seg(context, &offer.segment, &token, 0, flag);
  urma_rjfr_t rjfr = {.jfr_id = offer.jfr, .trans_mode = URMA_TM_RM, .tp_type = URMA_RTP};
  urma_target_jetty_t* target = urma_import_jfr(context, &rjfr, &token);
  urma_jfs_cfg_t config = {
      .depth = 1, .trans_mode = URMA_TM_RM, .max_sge = 1, .err_timeout = 17, .jfc = jfc};
  urma_jfs_t* jfs = urma_create_jfs(context, &config);
  REQUIRE(remote != NULL && target != NULL && jfs != NULL);

  urma_sge_t from = {.addr = (uintptr_t)sample->buffer, .len = sample->size, .tseg = local};
  urma_sge_t to = {.addr = offer.segment.ubva.va, .len = sample->size, .tseg = remote};
  Writer writer = {.jfs = jfs,
                   .jfc = jfc,
                   .wr = {.opcode = URMA_OPC_WRITE,
                          .flag.bs.complete_enable = 1,
                          .tjetty = target,
                          .rw = {.src = {&from, 1}, .dst = {&to, 1}}}};
  measure(sample, write_once, &writer);
}

int main(int argc, char** argv) {
  const Sample sample = start_sample(argc, argv);
  REQUIRE(urma_init(NULL) == URMA_SUCCESS);
  urma_context_t* context = urma_create_context(urma_get_device_by_name("udma0"), 0);
  REQUIRE(context != NULL);
  urma_jfc_t* jfc = urma_create_jfc(context, &(urma_jfc_cfg_t){.depth = 1});
  urma_seg_cfg_t config = {.va = (uintptr_t)sample.buffer,
                           .len = sample.size,
                           .flag.bs.access = URMA_ACCESS_READ | URMA_ACCESS_WRITE};
  urma_target_seg_t* local = urma_register_seg(context, &config);
  REQUIRE(jfc != NULL && local != NULL);
  (sample.home == 0 ? lend : initiate)(&sample, context, jfc, local);
  return 0;
}
