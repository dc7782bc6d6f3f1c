#pragma once

#include "protocol/base/fifo.hpp"
#include "protocol/host.hpp"

namespace softub {

class Fence;

// The transaction state of one Jetty. It holds requests back for fences, and for SO in ROI mode,
// and passes the rest to its lane toward each peer.
class SendQueue {
 public:
  static constexpr std::uint8_t retry_for_ever = 7;

  SendQueue(Context& context, std::uint32_t rcid, Mode service, std::uint8_t retries)
      : id(rcid), mode(service), rnr_retries(retries), context_(context) {}
  SendQueue(const SendQueue&) = delete;
  SendQueue& operator=(const SendQueue&) = delete;

  void post(Request& request, Instant now);
  void complete(Request& request, Instant now);
  // Stops every request at once. Their buffers are not touched again, and `fence` tells when what
  // was already sent can no longer be executed.
  void cancel(Fence& fence);
  // Completes the cancelled requests as flushed. Nothing may be posted in between.
  void flush();

  bool idle() const { return oldest_ == nullptr; }

  const std::uint32_t id;
  const Mode mode;
  // How often a request that finds no receive is sent again.
  const std::uint8_t rnr_retries;
  // If set, such a request is given up after this long instead.
  std::optional<Duration> rnr_timeout;
  // The peers that have a lane for this queue.
  std::vector<Peer*> peers;

 private:
  void admit(Instant now);
  void unlink(Request& request);
  bool follows_ordered(const Request& request) const;

  Context& context_;
  // Every unfinished request, in posting order.
  Request* oldest_ = nullptr;
  Request* newest_ = nullptr;
  // The first that has not passed the fences.
  Request* unadmitted_ = nullptr;
  // Admitted SO requests that wait for earlier ones. Others overtake them.
  Fifo<Request*> held_;
  std::uint32_t admitted_fetches_ = 0;
};

}  // namespace softub
