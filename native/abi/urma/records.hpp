#pragma once

#include <cstdio>

#include "abi/urma/handles.hpp"

namespace softub::urma {

// A record can only say that no acknowledgement came, so the cause is printed, once.
[[gnu::cold]] inline void explain_key_mismatch(Loss loss) {
  static std::atomic_flag said;
  if (said.test_and_set()) return;
  std::fprintf(
      stderr, "softub: a request failed because %s; set SOFTUB_KEY to one file at both ends\n",
      loss == Loss::wrong_key      ? "the peer has another fabric key"
      : loss == Loss::key_required ? "the peer has a fabric key and this program has none"
                                   : "this program has a fabric key and the peer has none");
}

inline urma_cr_t to_record(const Completion& completion) {
  if (is_about_keys(completion.loss)) explain_key_mismatch(completion.loss);
  urma_cr_t record{
      .status = static_cast<urma_cr_status_t>(completion.status),
      .user_ctx = completion.tag,
      .completion_len = static_cast<std::uint32_t>(completion.length),
      .local_id = completion.local_id,
      .user_data = reinterpret_cast<std::uintptr_t>(untagged(completion.user)),
  };
  record.flag.bs.jetty = is_jetty(completion.user) ? 1 : 0;
  record.flag.bs.suspend_done = completion.status == Status::suspend_done ? 1 : 0;
  record.flag.bs.flush_err_done = completion.status == Status::flush_done ? 1 : 0;
  if (!completion.is_receive) return record;

  record.flag.bs.s_r = 1;
  record.remote_id = {to_urma(completion.source), 0, completion.source_id};
  record.imm_data = completion.immediate;
  if (completion.invalidated) {
    record.opcode = URMA_CR_OPC_SEND_WITH_INV;
  } else if (completion.opcode == Opcode::send_immediate) {
    record.opcode = URMA_CR_OPC_SEND_WITH_IMM;
  } else if (completion.opcode == Opcode::write_immediate) {
    record.opcode = URMA_CR_OPC_WRITE_WITH_IMM;
  }
  return record;
}

}  // namespace softub::urma
