#pragma once

#include <cstdint>

// Every counter of a device. docs/python.md says what each one means.
#define SOFTUB_COUNTERS(X) \
  X(requests)              \
  X(requests_failed)       \
  X(access_denied)         \
  X(receiver_not_ready)    \
  X(packets_sent)          \
  X(packets_received)      \
  X(bytes_sent)            \
  X(bytes_received)        \
  X(retransmits)           \
  X(timeouts)              \
  X(window_reductions)     \
  X(duplicates)            \
  X(out_of_order)          \
  X(placed_early)          \
  X(icrc_errors)           \
  X(malformed)             \
  X(unexpected)            \
  X(send_errors)           \
  X(channels_opened)       \
  X(channels_closed)       \
  X(peers_lost)            \
  X(faults_lost)           \
  X(faults_reordered)      \
  X(faults_duplicated)     \
  X(faults_corrupted)      \
  X(faults_delayed)

namespace softub {

struct Counters {
#define SOFTUB_DECLARE(name) std::uint64_t name = 0;
  SOFTUB_COUNTERS(SOFTUB_DECLARE)
#undef SOFTUB_DECLARE

  template <typename Visitor>
  void for_each(Visitor visit) const {
#define SOFTUB_VISIT(name) visit(#name, name);
    SOFTUB_COUNTERS(SOFTUB_VISIT)
#undef SOFTUB_VISIT
  }
};

}  // namespace softub
