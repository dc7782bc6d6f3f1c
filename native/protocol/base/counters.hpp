#pragma once

#include <cstdint>

// Every counter of a device. docs/reference/python.md says what each one means.
#define SOFTUB_DEVICE_COUNTERS(X) \
  X(requests)                     \
  X(requests_failed)              \
  X(bytes_requested)              \
  X(access_denied)                \
  X(receiver_not_ready)           \
  X(packets_sent)                 \
  X(packets_received)             \
  X(bytes_sent)                   \
  X(bytes_received)               \
  X(bytes_streamed)               \
  X(streams_opened)               \
  X(streams_lost)                 \
  X(streams_failed)               \
  X(retransmits)                  \
  X(timeouts)                     \
  X(failovers)                    \
  X(window_reductions)            \
  X(congestion_signals)           \
  X(duplicates)                   \
  X(expired)                      \
  X(out_of_order)                 \
  X(placed_early)                 \
  X(icrc_errors)                  \
  X(malformed)                    \
  X(unexpected)                   \
  X(send_errors)                  \
  X(channels_opened)              \
  X(channels_closed)              \
  X(peers_lost)                   \
  X(registered_bytes)             \
  X(registrations_refused)        \
  X(queue_full)                   \
  X(completion_events)            \
  X(eid_cache_hits)               \
  X(eid_cache_misses)             \
  X(faults_lost)                  \
  X(faults_reordered)             \
  X(faults_duplicated)            \
  X(faults_corrupted)             \
  X(faults_delayed)               \
  SOFTUB_KEY_COUNTERS(X)

// Those of CIP, which a trunk has too.
#define SOFTUB_KEY_COUNTERS(X) \
  X(auth_failures)             \
  X(replays)                   \
  X(rekeys)                    \
  X(key_exchanges)             \
  X(key_mismatches)

// Those of a fabric's ports and nodes, which docs/reference/switches.md explains.
#define SOFTUB_PORT_COUNTERS(X) \
  X(packets_sent)               \
  X(packets_received)           \
  X(bytes_sent)                 \
  X(bytes_received)             \
  X(queued_bytes)               \
  X(peak_queued_bytes)          \
  X(credit_stalls)              \
  X(credit_blocks)              \
  X(marked)                     \
  X(link_retries)               \
  X(link_downs)                 \
  X(rerouted)                   \
  X(dropped)

#define SOFTUB_NODE_COUNTERS(X) \
  X(no_route)                   \
  X(out_of_layers)              \
  X(no_entity)                  \
  X(wrong_partition)            \
  X(no_ip_route)                \
  X(wrong_npi)                  \
  X(not_allowed)                \
  X(refused_from_entity)        \
  X(entity_stalled)

#define SOFTUB_NIC_COUNTERS(X) \
  X(packets_sent)              \
  X(packets_received)          \
  X(bytes_sent)                \
  X(bytes_received)            \
  X(send_stalls)               \
  X(marked)                    \
  X(multicast)                 \
  X(too_long)                  \
  X(malformed)                 \
  X(not_ip)                    \
  X(undelivered)

#define SOFTUB_DECLARE(name) std::uint64_t name = 0;
#define SOFTUB_VISIT(name) visit(#name, name);
#define SOFTUB_ADD(name) name += other.name;
#define SOFTUB_COUNTER_SET(Name, LIST)                      \
  struct Name {                                             \
    LIST(SOFTUB_DECLARE)                                    \
    void operator+=(const Name& other) { LIST(SOFTUB_ADD) } \
    template <typename Visitor>                             \
    void for_each(Visitor visit) const {                    \
      LIST(SOFTUB_VISIT)                                    \
    }                                                       \
  }

namespace softub {

SOFTUB_COUNTER_SET(Counters, SOFTUB_DEVICE_COUNTERS);
SOFTUB_COUNTER_SET(PortCounters, SOFTUB_PORT_COUNTERS);
SOFTUB_COUNTER_SET(NodeCounters, SOFTUB_NODE_COUNTERS);
SOFTUB_COUNTER_SET(NicCounters, SOFTUB_NIC_COUNTERS);

}  // namespace softub
