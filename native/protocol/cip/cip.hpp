#pragma once

#include <vector>

#include "protocol/cip/association.hpp"
#include "protocol/cip/exchange.hpp"

namespace softub {

// The associations of one socket, by peer, and the key exchange that makes them.
//
// It has no timer: a message is repeated when its carrier next has something to send, which a
// transport or a link that gets no answer soon has. Without a key, it only tells those who have
// one that it does not.
class Cip {
 public:
  class Carrier {
   public:
    virtual ~Carrier() = default;
    virtual void send_exchange(Address to, ByteView datagram, Instant now) = 0;
    // A frame that was given to hold() can now be sealed.
    virtual void release(Association& /*keys*/, Address /*to*/, ByteView /*frame*/,
                         Instant /*now*/) {}
    // Nothing proves that the peer said so.
    virtual void on_refusal(Address /*peer*/, Loss /*reason*/, Instant /*now*/) {}

    // For a carrier that passes source NAT.
    virtual bool may_be_translated() const { return false; }
    virtual Address own_at(Address /*peer*/, Address own) const { return own; }
    // The peer sees this end at `seen`. Returns whether that is news.
    virtual bool learn_own(Address /*peer*/, Address /*seen*/, Instant /*now*/) { return false; }
    virtual void on_translation(Address /*from*/, const ExchangeMessage& /*message*/,
                                Instant /*now*/) {}
  };

  // `random` is the system's source, and not a generator that a forked child would inherit.
  Cip(SharedKey key, Address own, Carrier& carrier, Counters& counters, std::uint64_t (*random)());

  bool keyed() const { return key_ != nullptr; }

  // What to seal with. While there is nothing, it works toward an association.
  Association* toward(Address peer, Instant now);
  // Keeps a frame for which toward() has just given nothing, or drops it if too many wait.
  void hold(Address peer, Bytes frame);

  // Takes the datagram if it belongs to a key exchange.
  bool exchange(Address from, ByteView datagram, Instant now);
  // As Association::open, for a datagram with a CIPH after `clear` bytes.
  std::optional<ByteSpan> open(Address from, ByteSpan datagram, std::size_t clear,
                               std::uint32_t channel, Instant now);
  // Tells the sender of a packet that was not sealed that it needs the key.
  void demand_key(Address from, Instant now);

 private:
  struct Attempt {
    // A request, or once a challenge has come, a proof.
    ExchangeMessage message;
    Instant began;
    Deadline sent;
    std::vector<Bytes> held;
    std::size_t held_bytes = 0;
  };
  struct Contact {
    // The last is the one to send with.
    std::vector<std::unique_ptr<Association>> associations;
    std::optional<Attempt> attempt;
    std::optional<ExchangeMessage> last_grant;
  };
  struct CookieKey {
    Secret secret;
    Deadline made;
  };

  Contact* find(Address peer);
  Contact& contact_for(Address peer, Instant now);
  void sweep(Instant now);
  void initiate(Address peer, Contact& contact, Instant now);
  void on_refusal(Address from, const ExchangeMessage& refusal, Instant now);
  void on_offer(Address from, const ExchangeMessage& offer, Instant now);
  void on_answer(Address from, const ExchangeMessage& answer, Instant now);
  Nonce cookie(const CookieKey& key, Address from, const ExchangeMessage& offer);
  bool has_good_cookie(Address from, const ExchangeMessage& proof, Instant now);
  void associate(Address peer, Contact& contact, const ExchangeMessage& grant,
                 Association::Terms terms, Instant now);
  void send(Address to, ExchangeMessage message, Instant now);
  void refuse(Address to, Loss reason, const Nonce& nonce, Instant now);
  void randomise(ByteSpan bytes) const;

  SharedKey key_;
  Address own_;
  Carrier& carrier_;
  Counters& counters_;
  std::uint64_t (*random_)();
  Secret exchange_key_;
  // The one that makes cookies, and the one before it.
  std::array<CookieKey, 2> cookie_keys_;
  std::unordered_map<Address, Contact> contacts_;
  Deadline swept_;
};

}  // namespace softub
