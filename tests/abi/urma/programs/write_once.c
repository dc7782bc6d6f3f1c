// write_once EID TOKEN_ID TOKEN ADDRESS writes 8 bytes there, and exits with its record's status.
#include "side.h"

int main(int count, char** arguments) {
  EQUAL(count, 5);
  Side side = open_side("udma0", URMA_TM_RM);
  urma_jetty_id_t jetty = {.id = 1024};
  OK(urma_str_to_eid(arguments[1], &jetty.eid));
  side.peer = import_queue(&side, jetty, URMA_JETTY, TOKEN);
  const urma_seg_t seg = {{jetty.eid, 0, strtoull(arguments[4], NULL, 10)},
                          8,
                          .token_id = strtoul(arguments[2], NULL, 10)};
  side.remote = import_seg(&side, seg, strtoul(arguments[3], NULL, 10));
  memcpy(side.memory, "from C.", 8);
  return run(&side, request(&side, URMA_OPC_WRITE, 0, 0, 8, 1));
}
