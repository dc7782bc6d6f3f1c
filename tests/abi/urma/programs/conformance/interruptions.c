// One thing goes wrong while others are under way.
#include <signal.h>
#include <sys/wait.h>

#include "cases.h"

CASE(a_stopped_peer_does_not_fail_requests_to_another) {
  setenv("SOFTUB_TIMEOUT", "1", 1);
  const pid_t peer = open_two_processes();
  OK(kill(peer, SIGSTOP));
  EQUAL(waitpid(peer, NULL, WUNTRACED), peer);
  post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, 1));

  const Side healthy = open_side("udma1", mode);
  meet(&a, card_of(&healthy));
  post(&a, request(&a, URMA_OPC_WRITE, 0, 0, 8, 2));
  const urma_cr_status_t to_stopped = next_record(a.sent).status;
  OK(kill(peer, SIGKILL));

  EQUAL(to_stopped, URMA_CR_ACK_TIMEOUT_ERR);
  RECORD(a.sent, 2, URMA_CR_SUCCESS);
  CHECK(memcmp(a.memory, healthy.memory, 8) == 0);
}

CASE(a_half_received_message_stops_when_its_memory_is_unregistered) {
  enum { SIZE = 65536 };
  // Loss and delay leave a long gap between a message's first packet and its last.
  setenv("SOFTUB_FAULTS", "loss=0.2,delay=2ms,seed=1", 1);
  setenv("SOFTUB_PATH", "wire", 1);
  open_pair();
  memset(a.memory, 7, SIZE);
  int cut_short = 0;
  for (int round = 0; round < 50 && cut_short < 2; ++round) {
    volatile uint8_t* memory = calloc(1, SIZE);
    urma_target_seg_t* seg = new_seg(&b, seg_config((void*)memory, SIZE, ALL_ACCESS));
    OK(urma_recv(b.jfr, seg, (uintptr_t)memory, SIZE, round));
    post(&a, request(&a, URMA_OPC_SEND, 0, 0, SIZE, round));
    for (const int64_t end = now_ms() + MAX_WAIT_MS; memory[0] == 0; usleep(50))
      CHECK(now_ms() < end);

    OK(urma_unregister_seg(seg));
    const bool whole = memory[SIZE - 1] != 0;
    RECORD(b.received, round, whole ? URMA_CR_SUCCESS : URMA_CR_LOC_ACCESS_ERR);
    RECORD(a.sent, round, whole ? URMA_CR_SUCCESS : URMA_CR_REM_ACCESS_ABORT_ERR);
    EQUAL(memory[SIZE - 1] != 0, whole);
    cut_short += !whole;
    free((void*)memory);
  }
  EQUAL(cut_short, 2);
}
