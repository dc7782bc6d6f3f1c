// Offers a segment and a Jetty that check no token. It prints its EID, the Jetty's id, and the
// segment's TokenID and address. After a line of input, it prints what has reached each of them.
#include <inttypes.h>

#include "side.h"

int main(void) {
  Side side = open_side("udma0", URMA_TM_RM);
  urma_jfr_cfg_t queue = jfr_config(&side);
  queue.flag.bs.token_policy = URMA_TOKEN_NONE;
  CHECK(side.jfr = urma_create_jfr(side.ctx, &queue));
  side.jetty = new_jetty(&side, jetty_config(&side));
  memset(side.memory, 0, 64);
  receive(&side, 0, 63, 1);

  static char memory[64] = "untouched";
  urma_seg_cfg_t segment = seg_config(memory, sizeof memory, ALL_ACCESS);
  segment.flag.bs.token_policy = URMA_TOKEN_NONE;
  dprintf(STDOUT_FILENO, EID_FMT " %u %u %" PRIuPTR "\n", EID_ARGS(side.ctx->eid),
          side.jetty->jetty_id.id, new_seg(&side, segment)->seg.token_id, (uintptr_t)memory);

  CHECK(getchar() == '\n');
  dprintf(STDOUT_FILENO, "%s,%s\n", memory, (char*)side.memory);
  return 0;
}
