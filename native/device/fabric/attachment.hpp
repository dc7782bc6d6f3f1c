// What joins a live device to its node: a Unix socket for questions and wake-ups, and shared memory
// for packets, LPH to ICRC. The device opens with the text "attach <version>" and its settings.
// The node answers with a Welcome, or with "refused <why>" and a last line "kind=<exception>".
#pragma once

#include "carriers/ring/ring.hpp"
#include "device/fabric/terms.hpp"
#include "protocol/link/lanes.hpp"

namespace softub {

// Covers all of this file, and FabricTerms.
inline constexpr std::uint32_t attachment_version = 1;

struct AttachmentMemory {
  using Ring = BasicRing<1 << 20>;
  // The bytes that the node holds for the device on each lane. So it can always empty the ring, and
  // a lane that is held up does not block the others.
  static constexpr std::uint32_t allowance = 512 << 10;

  Ring to_node;
  Ring to_device;
  // The bytes that have ever left the node's buffer.
  alignas(Ring::line) std::array<std::atomic<std::uint32_t>, virtual_lanes> freed;
};

// The node's first message, which passes the memory.
struct Welcome {
  std::uint32_t version = attachment_version;
  FabricTerms terms;
};

struct AttachmentMessage {
  // The last two are locations too, of a peer that will not take this device's requests.
  enum Kind : std::uint64_t { doorbell, question, location, wrong_partition, not_allowed };

  Kind kind = doorbell;
  Eid eid;
  // See EidCache::learn.
  Address from = 0;
  Address to = 0;
};

// Neither end is woken when the other makes room, so one that needs it looks again this often.
inline constexpr Duration blocked_nap = 100us;

}  // namespace softub
