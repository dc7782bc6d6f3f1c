#pragma once

#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "protocol/transaction/execution.hpp"

namespace softub {

// The target's side of one peer: it decides when each request may execute, and answers it.
class Responder {
 public:
  explicit Responder(Context& context) : context_(context) {}

  // Takes the next packet of a request. See ChannelUser::accept.
  Response accept(Path& path, const Packet& packet, bool placed);
  bool place_early(const Packet& packet);
  void clear();

 private:
  // An SO that came before its turn in ROT mode.
  struct Parked {
    Path* path = nullptr;
    std::vector<StoredPacket> packets;
    std::size_t cost = 0;
    bool whole = false;
  };
  // A sequence context: the order of one ROT send queue. It covers all that queue's TASSNs, so
  // an SO also waits for earlier NO requests.
  struct Sequence {
    std::uint32_t rcid = 0;
    std::uint16_t next = 0;
    std::set<std::uint16_t> done_early;
    std::map<std::uint16_t, Parked> parked;
  };

  void begin(Path& path, const Packet& packet);
  void park(Path& path, const Packet& packet);
  void drop_parked(Sequence& sequence, std::uint16_t tassn);
  void record(const TransactionHeader& request, Response response);
  Response finish(Path& path, Execution& execution, const TransactionHeader& request);
  void reply(Path& path, Execution& execution, const TransactionHeader& request);
  std::optional<std::uint16_t> grant_sequence(const TransactionHeader& request);
  Sequence* sequence_of(const TransactionHeader& request);
  void run_parked(Sequence& sequence);

  Context& context_;
  // ROL send queues with a refused request that has not come again. Their SOs are refused too.
  std::unordered_set<std::uint32_t> stalled_;
  std::unordered_map<std::uint16_t, Sequence> sequences_;
  std::uint16_t next_scid_ = 0;
  std::size_t parked_bytes_ = 0;
};

}  // namespace softub
