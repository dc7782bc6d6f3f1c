// What softub's liburma has beyond URMA.

#ifndef SOFTUB_SOFTUB_URMA_H_
#define SOFTUB_SOFTUB_URMA_H_

#include <string.h>

#include "urma_api.h"

// An opcode of urma_user_ctl. `addr` and `len` give rules such as "status=ack_timeout,after=3".
#define SOFTUB_USER_CTL_INJECT 0x50F70001U

// Makes the context's device fail as the rules say. "none" removes those that are still waiting.
static inline urma_status_t softub_inject(urma_context_t* ctx, const char* rules) {
  urma_user_ctl_in_t in = {(uint64_t)(uintptr_t)rules, (uint32_t)strlen(rules),
                           SOFTUB_USER_CTL_INJECT};
  urma_user_ctl_out_t out = {0, 0, 0};
  return urma_user_ctl(ctx, &in, &out);
}

#endif  // SOFTUB_SOFTUB_URMA_H_
