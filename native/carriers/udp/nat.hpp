// Source NAT. The ICRC and the tags of a key exchange cover addresses, so a device behind one must
// use the address that its peer sees. The peer tells it which that is.
#pragma once

#include <functional>
#include <unordered_map>

#include "protocol/base/recent_map.hpp"
#include "protocol/cip/exchange.hpp"

namespace softub {

class Nat {
 public:
  using Send = std::function<void(Address to, const ExchangeMessage& message, Instant now)>;

  Nat(Address own, Send send);

  // Nothing is translated on its way to or from loopback, where senders need not be trusted.
  bool is_possible() const { return possible_; }

  // For the end that is behind the NAT.

  Address own_at(Address peer) const {
    const auto found = seen_as_.find(peer);
    return found != seen_as_.end() ? found->second : own_;
  }
  // Returns whether that is news.
  bool learn_own(Address peer, Address seen, Instant now);
  void forget(Address peer) { seen_as_.erase(peer); }
  // Sends keepalives, so that those peers can still begin a channel after any silence.
  void tick(Instant now);
  Deadline deadline() const { return seen_as_.empty() ? Deadline{} : next_keepalive_; }

  // For the other end.

  Address address_of(Eid peer) const;
  // A set-up packet has been accepted.
  void on_setup(Address from, Eid peer);
  // If translation explains the datagram's bad ICRC, tells its sender so and returns true.
  bool explain(Address from, ByteView datagram, Instant now);
  void on_keepalive(Address from, const ExchangeMessage& keepalive, Instant now);

 private:
  static constexpr std::size_t max_translated = 32768;

  void report(Address to, Instant now);

  Address own_;
  bool possible_;
  Send send_;
  std::unordered_map<Address, Address> seen_as_;
  Deadline next_keepalive_;
  RecentMap<Eid, Address, max_translated> peers_;
};

}  // namespace softub
