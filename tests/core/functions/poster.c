// Posts one request for each line of its input, and prints the status that it completes with.

#include <assert.h>
#include <stdio.h>
#include <urma_api.h>

int main(void) {
  assert(urma_init(NULL) == URMA_SUCCESS);
  urma_context_t* ctx = urma_create_context(urma_get_device_by_name("udma0"), 0);
  assert(ctx);
  urma_jfc_t* jfc = urma_create_jfc(ctx, &(urma_jfc_cfg_t){.depth = 8});
  urma_jfs_cfg_t cfg = {.depth = 8, .trans_mode = URMA_TM_RM, .max_sge = 1, .jfc = jfc};
  urma_jfs_t* jfs = urma_create_jfs(ctx, &cfg);
  assert(jfs);

  for (char line[16]; fgets(line, sizeof line, stdin) != NULL; fflush(stdout)) {
    urma_jfs_wr_t wr = {.opcode = URMA_OPC_NOP, .flag.bs.complete_enable = 1};
    urma_jfs_wr_t* bad = NULL;
    assert(urma_post_jfs_wr(jfs, &wr, &bad) == URMA_SUCCESS);
    urma_cr_t cr;
    while (urma_poll_jfc(jfc, 1, &cr) == 0) {
    }
    printf("%d\n", cr.status);
  }
  return 0;
}
