#include "carriers/udp/nat.hpp"

#include "carriers/flat_eid.hpp"
#include "carriers/socket_address.hpp"
#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

// Linux forgets a UDP flow after 30 s of silence at the soonest.
constexpr Duration keepalive_period = 10s;
constexpr std::size_t udp_icrc_size = 4;

}  // namespace

Nat::Nat(Address own, Send send)
    : own_(own), possible_(!is_loopback(own)), send_(std::move(send)) {}

bool Nat::learn_own(Address peer, Address seen, Instant now) {
  // With the peer's address for its own, it would accept its own messages if they were sent back.
  if (!possible_ || seen == 0 || seen == as_ipv4(peer) || seen == as_ipv4(own_at(peer))) {
    return false;
  }
  if (seen_as_.empty()) next_keepalive_ = now + keepalive_period;
  forget(peer);
  // One that is dropped is learned again when it is next needed.
  if (seen_as_.size() >= max_translated) seen_as_.erase(seen_as_.begin());
  if (seen != as_ipv4(own_)) seen_as_[peer] = seen;
  return true;
}

void Nat::tick(Instant now) {
  if (!is_due(deadline(), now)) return;
  next_keepalive_ = now + keepalive_period;
  for (const auto& [peer, seen] : seen_as_) {
    send_(peer, {.kind = ExchangeMessage::refusal, .reason = Loss::keepalive, .seen = seen}, now);
  }
}

Address Nat::address_of(Eid peer) const { return peers_.find(peer).value_or(flat_address(peer)); }

void Nat::on_setup(Address from, Eid peer) {
  if (possible_ && (from != flat_address(peer) || peers_.find(peer))) peers_.set(peer, from);
}

bool Nat::explain(Address from, ByteView datagram, Instant now) {
  Packet packet;
  if (!possible_ || datagram.size() < udp_icrc_size ||
      decode(datagram.first(datagram.size() - udp_icrc_size), Framing::bare, packet) !=
          DecodeResult::ok ||
      !is_setup(packet) || flat_address(packet.entity.source) == from) {
    return false;
  }
  report(from, now);
  return true;
}

// The NAT may have forgotten the flow, and given it another port.
void Nat::on_keepalive(Address from, const ExchangeMessage& keepalive, Instant now) {
  if (possible_ && keepalive.seen != 0 && keepalive.seen != as_ipv4(from)) report(from, now);
}

void Nat::report(Address to, Instant now) {
  send_(to, {.kind = ExchangeMessage::refusal, .reason = Loss::translated, .seen = as_ipv4(to)},
        now);
}

}  // namespace softub
