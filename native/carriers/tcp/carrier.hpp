#pragma once

#include <map>

#include "carriers/stall_guard.hpp"
#include "carriers/tcp/framer.hpp"
#include "carriers/tcp/socket.hpp"
#include "protocol/endpoint.hpp"

namespace softub {

// The streams of one port's channels, each a TCP connection to the same port number as the peer's
// datagrams go to. The end that opened a channel connects when it first has bulk data.
//
// It sends a greeting, which names the channel. The other end answers with one of its own and a
// proof, and the first with its proof. Their nonces give the connection keys of its own.
class TcpCarrier final : public StreamSource {
 public:
  struct Options {
    std::uint16_t port = 0;
    SharedKey key;
    // Whether it refuses a connection whose other end is not this user's.
    bool one_user = false;
  };

  // `listener` is listening.
  TcpCarrier(Fd listener, Endpoint& endpoint, StallGuard& stall_guard, Options options);

  std::shared_ptr<ByteStream> attach(const Route& route, const Terms& terms, bool opens) override;

  // Returns whether a socket had news.
  bool receive(Instant now);
  // The packet leaves by flush() at the latest.
  void send(const Packet& packet);
  void flush(bool more = false);
  void tick(Instant now);
  Deadline deadline() const;

  // Readable when receive() has work.
  int fd() const { return epoll_.get(); }
  bool has_connections() const { return !connections_.empty(); }

 private:
  struct Connection;
  struct Greeting;
  class ChannelStream;
  using Shared = std::shared_ptr<Connection>;

  void connect(ChannelStream& stream, Instant now);
  void accept(Instant now);
  Shared add(Fd fd, Instant now);
  void serve(Connection& connection, std::uint32_t events, Instant now);
  bool take_bytes(Connection& connection, ByteSpan bytes, Instant now);
  bool take_greeting(Connection& connection, ByteView bytes, Instant now);
  bool take_frame(Connection& connection, ByteSpan frame, Instant now);
  bool take_proof(Connection& connection, Instant now);
  static void send_proof(Connection& connection);
  void follow_backlog(Connection& connection);
  void drop(Connection& connection, Instant now);
  void remove(Connection& connection);
  ChannelStream* find(std::uint32_t tpn);

  Fd listener_;
  const StandIn controls_ = set_bbr_aside(listener_);
  Fd epoll_;
  Endpoint& endpoint_;
  StallGuard& stall_guard_;
  const Options options_;
  const std::size_t max_connections_;

  // By local TPN. Their channels own them.
  NumberMap<ChannelStream*> streams_;
  // By serial number. 0 stands for the listener.
  std::unordered_map<std::uint64_t, Shared> connections_;
  std::uint64_t last_serial_ = 0;
  // When each connection that has yet to be proved is given up.
  std::map<std::uint64_t, Instant> unproved_;

  // All connections share these, so that what passes through them stays in the cache.
  Bytes incoming_;
  Bytes outgoing_;
  std::size_t outgoing_size_ = 0;
  Shared writing_;
};

}  // namespace softub
