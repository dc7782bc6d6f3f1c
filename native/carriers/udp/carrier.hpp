#pragma once

#include <map>
#include <vector>

#include "carriers/faults.hpp"
#include "carriers/stall_guard.hpp"
#include "carriers/tcp/carrier.hpp"
#include "carriers/udp/nat.hpp"
#include "carriers/udp/runs.hpp"
#include "carriers/udp/user_filter.hpp"
#include "protocol/cip/cip.hpp"
#include "protocol/endpoint.hpp"
#include "protocol/packet/codec.hpp"

namespace softub {

// One port of an endpoint, as UB over Ethernet on a UDP socket. With a key, every packet is
// sealed. With none, and unless `trusted`, only this user's peers reach what has no token. Faults
// act on what it sends. Given a `listener`, its channels send bulk data by TCP.
class UdpCarrier final : Cip::Carrier {
 public:
  UdpCarrier(UdpSocket socket, Endpoint& endpoint, StallGuard& stall_guard, const Faults& faults,
             SharedKey key, bool trusted, std::unique_ptr<UdpCapture> capture, Fd listener);
  ~UdpCarrier() override { endpoint_.ummu.admits_tokenless = nullptr; }
  UdpCarrier(const UdpCarrier&) = delete;
  UdpCarrier& operator=(const UdpCarrier&) = delete;

  // Each returns whether it moved a packet.
  bool receive(Instant now);
  bool transmit(Instant now);

  Deadline deadline() const {
    return earliest(earliest(next_held(), nat_.deadline()), tcp_ ? tcp_->deadline() : Deadline{});
  }
  RouteLimits limits(Address peer);
  // Null if there are no streams.
  TcpCarrier* tcp() { return tcp_ ? &*tcp_ : nullptr; }
  bool sent_bulk_last() const { return sent_bulk_last_; }
  UdpSocket& socket() { return socket_; }
  // Its own, unless it is behind NAT.
  Address address_of(Eid peer) const { return nat_.address_of(peer); }
  std::uint16_t port() const { return port_; }
  // With a key, or if trusted, every peer counts as this user's.
  Owner owner_at(Address peer) const { return users_ ? users_->owner_at(peer) : Owner::this_user; }

 private:
  struct Held {
    Address to = 0;
    Bytes frame;
  };

  // When a packet that a fault delayed is due to leave.
  Deadline next_held() const { return held_.empty() ? Deadline{} : held_.begin()->first; }
  bool receive_datagrams(Instant now, bool& drained);
  DecodeResult deliver(Address from, ByteView frame, Framing framing, Instant now);
  void take_plain(Address from, ByteSpan datagram, Instant now);
  void take_sealed(Address from, ByteSpan datagram, Instant now);
  void send_plain(const Packet& packet, Instant now);
  void send_sealed(const Packet& packet, Instant now);
  // `write` fills in a datagram of `size` bytes, once.
  template <typename Write>
  void emit(Address to, std::size_t size, Instant now, Write write, std::uint8_t dscp = 0);
  void emit_with_faults(Address to, ByteView datagram, const FaultInjector::Fate& fate,
                        Instant now);

  void send_exchange(Address to, ByteView datagram, Instant now) override;
  void release(Association& keys, Address to, ByteView frame, Instant now) override;
  void on_refusal(Address peer, Loss reason, Instant now) override;
  bool may_be_translated() const override { return nat_.is_possible(); }
  Address own_at(Address peer, Address /*own*/) const override { return nat_.own_at(peer); }
  bool learn_own(Address peer, Address seen, Instant now) override {
    return nat_.learn_own(peer, seen, now);
  }
  void on_translation(Address from, const ExchangeMessage& message, Instant now) override;

  UdpSocket socket_;
  Endpoint& endpoint_;
  StallGuard& stall_guard_;
  std::uint16_t port_;
  Cip cip_;
  Nat nat_{socket_.address(), [this](Address to, const auto& message, Instant now) {
             send_exchange(to, message.encode().view(), now);
           }};
  std::optional<UserFilter> users_;
  std::optional<TcpCarrier> tcp_;
  // The sender of the packet that the endpoint is taking from here, or 0, and when it came.
  Address sender_ = 0;
  Instant arrival_;
  std::uint8_t arrival_level_ = 0;
  std::optional<FaultInjector> faults_;
  std::multimap<Instant, Held> held_;
  std::size_t held_bytes_ = 0;

  std::unique_ptr<UdpCapture> capture_;
  // The kernel copies fastest to the start of a cache line.
  alignas(64) std::array<std::byte, 1 << 16> incoming_;
  RunWriter runs_{socket_, [this](Address) { ++endpoint_.counters.send_errors; }, capture_.get()};
  bool sent_bulk_last_ = false;
};

}  // namespace softub
