#pragma once

#include "device/coherence/session.hpp"
#include "protocol/coherence/directory.hpp"
#include "protocol/ummu/bars.hpp"

namespace softub {

// A device as the Home of coherent caches. It admits those whose tickets the UMMU accepts, and
// while some memory has any, it diverts that memory's direct users: their requests come as packets,
// and their shared windows become caches too, called guests. Every call needs the device's lock.
class CoherentHome final : Task {
 public:
  explicit CoherentHome(Device& device);
  ~CoherentHome() override;
  CoherentHome(const CoherentHome&) = delete;
  CoherentHome& operator=(const CoherentHome&) = delete;

  // See Host.
  Response answer(Eid source, const TransactionHeader& header, const CoherenceQuestion& question,
                  Bytes& result);
  Response admit(Eid source, std::span<const Use> uses, bool end);
  // Whether a lease on it must be diverted.
  bool is_cached(Span span) const;

  // For copying memory behind the directory. Whether a cache of it may have stores to write back.
  bool has_stores(Span span) const;
  std::vector<Span> poisoned(Span span) const { return directory_.poisoned().runs_in(span); }
  void poison(Span span);

  // Dismisses the caches whose tickets under this TokenID are no longer valid.
  void recheck(std::uint32_t token_id);
  void dismiss_all();
  // Whether one of those has yet to write back. An empty id asks about all.
  bool is_busy(std::optional<std::uint32_t> token_id) const;
  // The memory is about to be freed, so those are given up, and it is no longer poisoned.
  void forget(Span span);
  // Whether that device could still store to what `bar` covers. It then finds out if it is alive.
  bool has_writer(Eid user, const Bar& bar);

 private:
  class Client;

  std::uint8_t join(Eid source, const TransactionHeader& header, const CoherenceQuestion& question);
  std::vector<Client*> clients(Span span) const;
  void on_change(Span zone);
  void advance(Guard& guard) override;
  void settle(Span zone);

  Device& device_;
  CacheDirectory directory_;
  // By TokenID, those that the directory lists.
  std::set<std::pair<std::uint32_t, Client*>> by_token_;
  // Where direct users may have to stop being diverted.
  std::vector<Span> changed_;
};

}  // namespace softub
