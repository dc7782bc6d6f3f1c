// The C end of an exchange with Python. The two swap one line each: an EID, a Jetty's id and token,
// and a segment's TokenID, token and address. Python can also load this and call exchange().
#include <inttypes.h>

#include "side.h"

enum { SIZE = 100000, MESSAGE = 1000 };

int exchange(int in, int out) {
  Side side = open_side("udma0", URMA_TM_RM);
  receive(&side, SIZE, MESSAGE, 1);
  dprintf(out, EID_FMT " %u %u %u %u %" PRIuPTR "\n", EID_ARGS(side.ctx->eid),
          side.jetty->jetty_id.id, TOKEN, side.seg->seg.token_id, TOKEN, (uintptr_t)side.memory);

  char line[200] = "", eid[64];
  urma_jetty_id_t jetty = {0};
  uint32_t jetty_token, token_id, seg_token;
  uint64_t address;
  CHECK(read(in, line, sizeof line - 1) > 0);
  EQUAL(sscanf(line, "%63s %u %u %u %u %" SCNu64, eid, &jetty.id, &jetty_token, &token_id,
               &seg_token, &address),
        6);
  OK(urma_str_to_eid(eid, &jetty.eid));
  side.peer = import_queue(&side, jetty, URMA_JETTY, jetty_token);
  const urma_seg_t seg = {{jetty.eid, 0, address}, 2 * SIZE + 8, .token_id = token_id};
  side.remote = import_seg(&side, seg, seg_token);

  // Python has written the start of our memory by the time its message comes.
  const urma_cr_t message = RECORD(side.received, 1, URMA_CR_SUCCESS);
  OK(run(&side, request(&side, URMA_OPC_WRITE, 0, SIZE, SIZE, 2)));
  OK(run(&side, request(&side, URMA_OPC_READ, 2 * SIZE, 0, SIZE, 3)));
  urma_jfs_wr_t* wr = request(&side, URMA_OPC_FADD, 3 * SIZE, 2 * SIZE, 8, 4);
  wr->faa.operand = message.imm_data;
  OK(run(&side, wr));
  wr = request(&side, URMA_OPC_SEND_IMM, SIZE, 0, message.completion_len, 5);
  wr->send.imm_data = message.imm_data + 1;
  OK(run(&side, wr));

  CHECK(read(in, line, 1) == 1);
  close_side(&side);
  return 0;
}

int main(void) { return exchange(STDIN_FILENO, STDOUT_FILENO); }
