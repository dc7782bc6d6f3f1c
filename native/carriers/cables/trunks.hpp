#pragma once

#include "carriers/cables/network.hpp"
#include "carriers/udp/runs.hpp"
#include "carriers/udp/user_filter.hpp"
#include "protocol/cip/cip.hpp"

namespace softub {

// The cables from one host's part of a fabric to the others, over UDP. A datagram that goes missing
// counts as a damaged block, so link retry keeps a trunk lossless and its credits true. With a
// key every datagram is sealed, whatever kind of packet or block it has a piece of. With none,
// and unless `trusted`, the far parts must be this user's.
class Trunks final : Cip::Carrier {
 public:
  static constexpr std::uint8_t version = 1;

  // `count` cables will share the socket's buffer.
  Trunks(Network& network, Address address, std::uint32_t count, SharedKey key, bool trusted);

  // Both ends must give the cable the same number.
  void add(std::uint32_t number, Node& node, std::uint16_t port, const Cable& cable, Address peer);

  UdpSocket& socket() { return socket_; }
  // Returns whether anything came.
  bool receive();
  void flush() { runs_.flush(); }
  // Those of all the trunks to the part that this port leads to. Null unless it has a trunk.
  const Counters* counters(const Node& node, std::uint16_t port) const;

 private:
  struct FarPart {
    explicit FarPart(Trunks& trunks)
        : cip(trunks.key_, trunks.socket_.address(), trunks, counters, secure_random) {}

    Counters counters;
    Cip cip;
  };
  struct Trunk {
    Node* node = nullptr;
    std::uint16_t port = 0;
    std::uint32_t number = 0;
    Address peer = 0;
    FarPart* far = nullptr;
    // The most bytes of a frame that one datagram holds.
    std::size_t piece = 0;
    std::uint32_t sent = 0;
    std::uint32_t expected = 0;
    std::optional<std::uint16_t> far_run;
    FramePtr arriving;
  };

  bool admits(Address part, Instant now);
  void send(Trunk& trunk, Frame& frame);
  void on_datagram(Address from, ByteSpan datagram, Instant now);
  void send_exchange(Address to, ByteView datagram, Instant now) override;

  Network& network_;
  UdpSocket socket_;
  SharedKey key_;
  std::optional<UserFilter> users_;
  std::unordered_map<Address, FarPart> parts_;
  RunWriter runs_{socket_, [this](Address to) { ++parts_.at(to).counters.send_errors; }};
  // Tells this process's sequence numbers from those of the one before it.
  const std::uint16_t run_ = secure_random();
  LinkOptions link_;
  Bytes incoming_{64 << 10};
  std::unordered_map<std::uint32_t, Trunk> trunks_;
};

}  // namespace softub
