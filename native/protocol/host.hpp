#pragma once

#include "protocol/base/counters.hpp"
#include "protocol/coherence/use.hpp"
#include "protocol/transaction/atomics.hpp"
#include "protocol/transaction/reductions.hpp"
#include "protocol/transaction/request.hpp"
#include "protocol/transaction/staging.hpp"
#include "protocol/ummu/bars.hpp"
#include "protocol/ummu/ummu.hpp"

namespace softub {

class Endpoint;
struct Path;
struct Peer;

// What the protocol needs from the device around it. These calls may not call back into it.
class Host {
 public:
  virtual ~Host() = default;

  virtual void on_complete(Request& request) = 0;

  // Finds a receive for a Send or a Write_with_immediate, after checking the queue's token and
  // the source that `arrival` names.
  virtual Response take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                                const Arrival& arrival, Receive& receive) = 0;
  // False if the message is refused after all.
  virtual bool on_receive(Receive& receive, const Arrival& arrival) = 0;
  // The sender gave up in mid-message.
  virtual void return_receive(Receive& receive) = 0;

  // See is_question. The answer has the length that the header states.
  virtual Response answer(Eid /*source*/, const TransactionHeader& /*header*/,
                          ByteView /*operands*/, Bytes& /*result*/) {
    return {Response::error, Response::unsupported};
  }
  // See CacheDirectory::admit. Unless a use is pinned, it is asked only while Context::has_caches.
  virtual Response admit(Eid /*source*/, std::span<const Use> /*uses*/, bool /*end*/) { return {}; }
  virtual bool is_cached(Span /*span*/) { return false; }
  virtual void on_new_channel(Eid /*source*/, Address /*address*/) {}
  // Requests are waiting for a peer that has been silent for that long.
  virtual void on_silence(Eid /*peer*/, Duration /*length*/) {}

  // A device keeps these two atomic with what others do to the same memory. An atomic that returns
  // false has done nothing, and must be sent again.
  virtual bool run_atomic(Opcode opcode, AtomicFunction function, ByteSpan memory,
                          const std::byte* operands, std::byte* old) {
    execute_atomic(opcode, function, memory, operands, old);
    return true;
  }
  virtual void run_reduction(Reduction reduction, const Buffers& memory, Payload from) {
    reduction.apply(memory, 0, from);
  }

  virtual RouteLimits limits(const Route& route) = 0;
  // The port for a route that names none.
  virtual std::uint16_t egress(const Route& /*route*/) { return 0; }
  // A simulation can set channels up in no time, by naming the endpoint at the far end and the
  // route from there to here.
  virtual Endpoint* instant_setup(const Route& /*route*/, Route& /*back*/) { return nullptr; }
};

// What the parts of one endpoint share.
class Context {
 public:
  Context(Eid own_eid, const Profile& own_profile, Host& own_host)
      : eid(own_eid), profile(own_profile), host(own_host) {}
  virtual ~Context() = default;

  // The peer has requests to issue, so its channels are needed.
  virtual void activate(Peer& peer, Instant now) = 0;
  // The path may have a packet to send.
  virtual void wake(Path& path) = 0;
  // The peer's next deadline may have come closer.
  virtual void schedule(Peer& peer) = 0;

  // See Staging::land.
  bool land() const { return staging == nullptr || staging->land(); }
  // False if the memory is an accelerator's, and that has failed.
  bool scatter(const Buffers& to, std::uint64_t offset, Payload payload) const {
    if (to.on_accelerator()) return staging->store(to, offset, payload);
    to.scatter(offset, payload);
    return true;
  }

  const Eid eid;
  // Only its timeout changes, and only upward.
  Profile profile;
  Host& host;
  Counters counters;
  Ummu ummu;
  Bars bars;
  // Whether the host's CacheDirectory has a say in some of its memory.
  bool has_caches = false;
  // Set before any accelerator's memory is granted or posted.
  Staging* staging = nullptr;
  // Holds the payload of the packet last pulled, when that is not contiguous in memory.
  std::vector<std::byte> scratch;
};

}  // namespace softub
