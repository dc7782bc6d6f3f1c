#pragma once

#include "carriers/network.hpp"
#include "carriers/udp_runs.hpp"

namespace softub {

// The cables from one host's part of a fabric to the others, over UDP. A datagram that goes missing
// counts as a damaged block, so link retry keeps a trunk lossless and its credits true.
class Trunks {
 public:
  static constexpr std::uint8_t version = 1;

  // `count` cables will share the socket's buffer.
  Trunks(Network& network, Address address, std::uint32_t count);

  // Both ends must give the cable the same number.
  void add(std::uint32_t number, Node& node, std::uint16_t port, const Cable& cable, Address peer);

  UdpSocket& socket() { return socket_; }
  // Returns whether anything came.
  bool receive();
  void flush() { runs_.flush(); }

 private:
  struct Trunk {
    Node* node = nullptr;
    std::uint16_t port = 0;
    std::uint32_t number = 0;
    Address peer = 0;
    // The most bytes of a frame that one datagram holds.
    std::size_t piece = 0;
    std::uint32_t sent = 0;
    std::uint32_t expected = 0;
    std::optional<std::uint16_t> far_run;
    FramePtr arriving;
  };

  void send(Trunk& trunk, Frame& frame);
  void on_datagram(Address from, ByteView datagram);

  Network& network_;
  UdpSocket socket_;
  std::uint64_t send_errors_ = 0;
  RunWriter runs_{socket_, send_errors_};
  // Tells this process's sequence numbers from those of the one before it.
  const std::uint16_t run_ = secure_random();
  LinkOptions link_;
  Bytes incoming_{64 << 10};
  std::unordered_map<std::uint32_t, Trunk> trunks_;
};

}  // namespace softub
