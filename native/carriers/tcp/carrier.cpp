#include "carriers/tcp/carrier.hpp"

#include <sys/epoll.h>
#include <sys/resource.h>

#include <algorithm>

#include "os/socket_table.hpp"

namespace softub {
namespace {

constexpr std::size_t read_size = 256 << 10;
constexpr std::size_t write_size = 128 << 10;
// This bounds how long one call keeps the device to itself.
constexpr int sockets_per_receive = 4;
constexpr std::size_t max_unproved = 128;
constexpr Duration proof_timeout = 5s;
// A connection that has lasted this long says that the path is sound.
constexpr Duration trial_period = 1min;

Duration wait_after(std::uint32_t failures) {
  return std::min<Duration>(50ms * (1 << std::min(failures, 10U)), 30s);
}

// A path may drop long packets and say nothing. Every IPv6 path takes the first size, and every
// IPv4 path the second.
int segment_size_after(std::uint32_t losses) { return losses == 0 ? 0 : losses < 3 ? 1220 : 536; }

// The program needs descriptors too. Channels beyond this keep to datagrams.
std::size_t share_of_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / 4;
}

bool watch_socket(const Fd& epoll, int how, int fd, std::uint64_t serial, std::uint32_t events) {
  epoll_event event{events, {.u64 = serial}};
  return epoll_ctl(epoll.get(), how, fd, &event) == 0;
}

}  // namespace

struct TcpCarrier::Greeting {
  static constexpr std::uint32_t version_1 = 0x55425401;  // "UBT" and 1
  static constexpr std::size_t size = 28;

  template <typename Cursor>
  void lay_out(Cursor& c) {
    whole<4>(c, version);
    whole<4>(c, sender_tpn);
    whole<4>(c, receiver_tpn);
    for (std::uint64_t& half : nonce) whole<8>(c, half);
  }
  void send_on(TcpSocket& socket) {
    std::array<std::byte, size> bytes;
    BitWriter writer(bytes.data());
    lay_out(writer);
    socket.send(bytes);
  }

  std::uint32_t version = version_1;
  std::uint32_t sender_tpn = 0;
  std::uint32_t receiver_tpn = 0;
  std::array<std::uint64_t, 2> nonce{};
};

struct TcpCarrier::Connection {
  Connection(Fd fd, const StandIn& controls, std::uint64_t number)
      : socket(std::move(fd), controls), serial(number) {}

  TcpSocket socket;
  const std::uint64_t serial;
  enum class Awaits : std::uint8_t { greeting, proof, packets } awaits = Awaits::greeting;
  // This end's, with the TPNs of its channel once those are known.
  Greeting greeting{.nonce = {secure_random(), secure_random()}};
  Framer framer;
  // An accepted connection has none until its proof.
  ChannelStream* stream = nullptr;
  bool awaits_room = false;
};

class TcpCarrier::ChannelStream final : public ByteStream {
 public:
  ChannelStream(TcpCarrier& carrier, const Route& way, const Terms& terms, bool opener)
      : route(way),
        local_tpn(terms.local_tpn),
        remote_tpn(terms.remote_tpn),
        opens(opener),
        carrier_(carrier) {
    carrier_.streams_.set(local_tpn, this);
  }
  ChannelStream(const ChannelStream&) = delete;
  ChannelStream& operator=(const ChannelStream&) = delete;
  ~ChannelStream() override {
    if (connection != nullptr) carrier_.remove(*connection);
    carrier_.streams_.erase(local_tpn);
  }

  void on_bulk(Instant now) override {
    if (opens && connection == nullptr && (!retry_at || *retry_at <= now)) {
      carrier_.connect(*this, now);
    }
  }
  void on_stall(Instant now) override {
    if (connection == nullptr) return;
    connection->socket.reset_on_close();
    carrier_.drop(*connection, now);
  }

  const Route route;
  const std::uint32_t local_tpn;
  const std::uint32_t remote_tpn;
  const bool opens;
  Connection* connection = nullptr;
  Instant opened_at;
  Deadline retry_at;
  // Connections that have ended, and those of them that had been open, since one last lasted.
  std::uint32_t failures = 0;
  std::uint32_t losses = 0;

 private:
  TcpCarrier& carrier_;
};

TcpCarrier::TcpCarrier(Fd listener, Endpoint& endpoint, StallGuard& stall_guard, Options options)
    : listener_(std::move(listener)),
      epoll_(checked(epoll_create1(EPOLL_CLOEXEC), "making an epoll")),
      endpoint_(endpoint),
      stall_guard_(stall_guard),
      options_(std::move(options)),
      max_connections_(share_of_descriptors()) {
  // By edge, so that a connection which there is no descriptor for does not keep this busy.
  checked(watch_socket(epoll_, EPOLL_CTL_ADD, listener_.get(), 0, EPOLLIN | EPOLLET) ? 0 : -1,
          "watching the TCP port");
}

std::shared_ptr<ByteStream> TcpCarrier::attach(const Route& route, const Terms& terms, bool opens) {
  return std::make_shared<ChannelStream>(*this, route, terms, opens);
}

TcpCarrier::ChannelStream* TcpCarrier::find(std::uint32_t tpn) {
  ChannelStream** found = streams_.find(tpn & psn_mask);
  return found != nullptr ? *found : nullptr;
}

void TcpCarrier::connect(ChannelStream& stream, Instant now) {
  stream.retry_at = now + wait_after(++stream.failures);
  if (connections_.size() >= max_connections_) return;
  const Shared connection =
      add(TcpSocket::connect(endpoint_.address(options_.port), stream.route.address,
                             segment_size_after(stream.losses)),
          now);
  if (!connection) return;
  connection->stream = &stream;
  stream.connection = connection.get();
  connection->greeting.sender_tpn = stream.local_tpn;
  connection->greeting.receiver_tpn = stream.remote_tpn;
  connection->greeting.send_on(connection->socket);
  follow_backlog(*connection);
}

void TcpCarrier::accept(Instant now) {
  while (Fd fd = TcpSocket::accept(listener_)) {
    const bool crowded =
        unproved_.size() >= max_unproved || connections_.size() >= max_connections_;
    if (crowded && unproved_.empty()) continue;
    if (crowded) drop(*connections_.at(unproved_.begin()->first), now);
    add(std::move(fd), now);
  }
}

TcpCarrier::Shared TcpCarrier::add(Fd fd, Instant now) {
  if (!fd || !watch_socket(epoll_, EPOLL_CTL_ADD, fd.get(), ++last_serial_, EPOLLIN))
    return nullptr;
  if (incoming_.empty()) {
    outgoing_ = Bytes(write_size + Framer::max_size);
    incoming_ = Bytes(read_size + Framer::max_size);
  }
  unproved_.emplace(last_serial_, now + proof_timeout);
  return connections_[last_serial_] =
             std::make_shared<Connection>(std::move(fd), controls_, last_serial_);
}

bool TcpCarrier::receive(Instant now) {
  std::array<epoll_event, sockets_per_receive> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    const std::uint64_t serial = events[i].data.u64;
    if (serial == 0) {
      accept(now);
    } else if (const auto found = connections_.find(serial); found != connections_.end()) {
      const Shared held = found->second;
      serve(*held, events[i].events, now);
    }
  }
  return count > 0;
}

void TcpCarrier::serve(Connection& connection, std::uint32_t events, Instant now) {
  bool alive = true;
  if (events != EPOLLOUT) {
    const std::optional<ByteSpan> bytes = connection.socket.receive(incoming_.span());
    const StallGuard::Scope scope(stall_guard_, now);
    alive = bytes && take_bytes(connection, *bytes, scope.now);
    endpoint_.finish_receiving(scope.now);
  }
  if (!connection.socket.is_open()) return;
  if ((events & EPOLLOUT) != 0 && connection.socket.has_backlog()) connection.socket.send_backlog();
  alive ? follow_backlog(connection) : drop(connection, now);
}

// This and the three that follow are false if the connection must end.
bool TcpCarrier::take_bytes(Connection& connection, ByteSpan bytes, Instant now) {
  using Awaits = Connection::Awaits;
  if (connection.awaits == Awaits::greeting && bytes.size() >= Greeting::size) {
    if (!take_greeting(connection, bytes, now)) return false;
    bytes = bytes.subspan(Greeting::size);
  }
  while (connection.awaits != Awaits::greeting && bytes.size() >= Framer::prefix_size) {
    const std::size_t size = Framer::size_of(bytes);
    if (size > Framer::max_size) return false;
    if (size > bytes.size()) break;
    if (!take_frame(connection, bytes.first(size), now) || !connection.socket.is_open())
      return false;
    bytes = bytes.subspan(size);
  }
  connection.socket.put_back(bytes);
  return true;
}

bool TcpCarrier::take_greeting(Connection& connection, ByteView bytes, Instant now) {
  Greeting theirs;
  BitReader reader(bytes);
  theirs.lay_out(reader);
  const bool accepted = connection.stream == nullptr;
  const ChannelStream* stream = find(theirs.receiver_tpn);
  if (theirs.version != Greeting::version_1 || stream == nullptr ||
      stream->remote_tpn != theirs.sender_tpn ||
      (accepted ? stream->opens : stream != connection.stream)) {
    ++endpoint_.counters.unexpected;
    return false;
  }
  if (options_.one_user &&
      SocketTable(connection.socket.fd()).owner_of_peer(accepted) != Owner::this_user) {
    return false;
  }

  Greeting& own = connection.greeting;
  own.sender_tpn = stream->local_tpn;
  own.receiver_tpn = stream->remote_tpn;
  if (options_.key) {
    const std::array nonces{accepted ? theirs.nonce : own.nonce,
                            accepted ? own.nonce : theirs.nonce};
    const Association::Terms terms{std::bit_cast<std::array<std::byte, 32>>(nonces), !accepted,
                                   stream->local_tpn, stream->remote_tpn};
    connection.framer.use_key(*options_.key, terms, endpoint_.counters, now);
  }
  connection.awaits = Connection::Awaits::proof;
  connection.socket.set_priority(stream->route.sl);
  if (accepted) {
    own.send_on(connection.socket);
    send_proof(connection);
  }
  return true;
}

bool TcpCarrier::take_frame(Connection& connection, ByteSpan frame, Instant now) {
  Packet packet;
  const DecodeResult result = connection.framer.read(frame, packet);
  Counters& counters = endpoint_.counters;
  if (result == DecodeResult::bad_icrc) {
    if (!options_.key) ++counters.icrc_errors;
    return false;
  }
  const bool is_proof = packet.network.streamed == 0;
  if (result != DecodeResult::ok || is_proof != (connection.awaits == Connection::Awaits::proof) ||
      (!is_proof && (packet.transport.mode != Transport::rtp ||
                     packet.transport.destination_tpn != connection.stream->local_tpn))) {
    ++counters.malformed;
    return false;
  }
  if (is_proof) return take_proof(connection, now);
  packet.network.source = connection.stream->route.address;
  endpoint_.receive(options_.port, packet, now);
  return true;
}

bool TcpCarrier::take_proof(Connection& connection, Instant now) {
  ChannelStream* stream = find(connection.greeting.sender_tpn);
  if (stream == nullptr || stream->remote_tpn != connection.greeting.receiver_tpn) return false;
  if (stream->opens) {
    send_proof(connection);
  } else {
    // The other end may have given up an earlier one, whose reset did not get here.
    stream->on_stall(now);
  }
  unproved_.erase(connection.serial);
  connection.awaits = Connection::Awaits::packets;
  connection.stream = stream;
  stream->connection = &connection;
  stream->open = true;
  stream->opened_at = now;
  ++endpoint_.counters.streams_opened;
  endpoint_.wake_channel(stream->local_tpn);
  return true;
}

void TcpCarrier::send_proof(Connection& connection) {
  std::array<std::byte, Framer::prefix_size + cip_overhead> proof;
  connection.socket.send({proof.data(), connection.framer.write_proof(proof.data())});
}

void TcpCarrier::send(const Packet& packet) {
  Connection& connection = *find(packet.transport.source_tpn)->connection;
  if (writing_.get() != &connection || outgoing_size_ >= write_size) {
    const Shared next = connections_.at(connection.serial);
    flush(writing_ == next);
    writing_ = next;
  }
  outgoing_size_ += connection.framer.write(packet, outgoing_.data() + outgoing_size_);
  if (packet.has_transaction()) endpoint_.counters.bytes_streamed += packet.payload.size;
}

void TcpCarrier::flush(bool more) {
  const Shared connection = std::exchange(writing_, nullptr);
  const ByteView frames = outgoing_.view().first(std::exchange(outgoing_size_, 0));
  if (!connection || !connection->socket.is_open()) return;
  connection->socket.send(frames, more);
  follow_backlog(*connection);
}

void TcpCarrier::follow_backlog(Connection& connection) {
  const bool full = connection.socket.has_backlog();
  if (std::exchange(connection.awaits_room, full) == full) return;
  watch_socket(epoll_, EPOLL_CTL_MOD, connection.socket.fd(), connection.serial,
               full ? EPOLLIN | EPOLLOUT : EPOLLIN);
  if (connection.stream == nullptr) return;
  connection.stream->full = full;
  if (!full) endpoint_.wake_channel(connection.stream->local_tpn);
}

void TcpCarrier::drop(Connection& connection, Instant now) {
  ChannelStream* stream = connection.stream;
  remove(connection);
  if (stream == nullptr) return;
  stream->connection = nullptr;
  stream->full = stream->heard = false;
  if (std::exchange(stream->open, false)) {
    if (now - stream->opened_at >= trial_period) stream->failures = stream->losses = 0;
    ++stream->losses;
    stream->lost = true;
    endpoint_.wake_channel(stream->local_tpn);
  } else {
    ++endpoint_.counters.streams_failed;
  }
  stream->retry_at = now + wait_after(stream->failures);
}

void TcpCarrier::remove(Connection& connection) {
  // A child that is being forked may still have the socket, which would keep it in the set.
  watch_socket(epoll_, EPOLL_CTL_DEL, connection.socket.fd(), 0, 0);
  connection.socket.close();
  connection.stream = nullptr;
  const std::uint64_t serial = connection.serial;
  unproved_.erase(serial);
  connections_.erase(serial);
}

Deadline TcpCarrier::deadline() const {
  return unproved_.empty() ? Deadline{} : unproved_.begin()->second;
}

void TcpCarrier::tick(Instant now) {
  while (is_due(deadline(), now)) drop(*connections_.at(unproved_.begin()->first), now);
}

}  // namespace softub
