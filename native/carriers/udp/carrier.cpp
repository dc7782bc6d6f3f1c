#include "carriers/udp/carrier.hpp"

#include <sys/socket.h>

#include <algorithm>

#include "carriers/udp/cip.hpp"

namespace softub {
namespace {

constexpr std::uint32_t burst = 56;
// These bound how long one call keeps the device to itself.
constexpr int runs_per_receive = 4;
constexpr std::size_t bytes_per_transmit = 256 << 10;
constexpr std::size_t max_held_bytes = 64 << 20;
// More than this in flight only pushes the data out of the cache on its way.
constexpr std::uint32_t max_window = 2 << 20;
// Of a gigabit link. What is on its way needs no room in the peer's socket.
constexpr std::uint32_t path_bytes_per_us = 125;
constexpr std::uint8_t max_service_level = 15;

// Whether a new process on a known port could begin with this packet, and get an answer.
bool may_be_first(const Packet& packet) {
  const Transport mode = packet.transport.mode;
  return mode != Transport::rtp && (mode != Transport::utp || is_setup(packet));
}

}  // namespace

UdpCarrier::UdpCarrier(UdpSocket socket, Endpoint& endpoint, StallGuard& stall_guard,
                       const Faults& faults, SharedKey key, bool trusted,
                       std::unique_ptr<UdpCapture> capture, Fd listener)
    : socket_(std::move(socket)),
      endpoint_(endpoint),
      stall_guard_(stall_guard),
      port_(endpoint.add_port(socket_.address(), burst)),
      cip_(key, socket_.address(), *this, endpoint.counters, secure_random),
      capture_(std::move(capture)) {
  if (faults.any()) faults_.emplace(faults, 200us);
  const bool one_user = !cip_.keyed() && !trusted;
  if (listener && listen(listener.get(), SOMAXCONN) == 0) {
    tcp_.emplace(std::move(listener), endpoint, stall_guard,
                 TcpCarrier::Options{port_, std::move(key), one_user});
  }
  if (!one_user) return;
  users_.emplace(socket_);
  endpoint_.ummu.admits_tokenless = [this] {
    return sender_ == 0 || users_->admits(sender_, arrival_, "a request with no token from");
  };
}

RouteLimits UdpCarrier::limits(Address peer) {
  const std::uint32_t room = path_mtu(peer);
  const auto fits = [&](std::uint32_t mtu) {
    return mtu + max_upper_overhead + (cip_.keyed() ? cip_overhead : 0) + ip_udp_size <= room;
  };
  const std::uint32_t mtu = fits(8192) ? 8192 : fits(4096) ? 4096 : 1024;
  return {.mtu = mtu,
          .window = std::clamp(socket_.buffer_size() / 2, mtu, max_window),
          // A channel cannot change its MTU, and a network can, without a word.
          .max_channel_mtu = mtu > 1024 && !is_own_host(peer) ? 1024 : mtu,
          .window_per_us = path_bytes_per_us,
          .streams = tcp()};
}

bool UdpCarrier::receive(Instant now) {
  bool drained = false;
  bool worked = receive_datagrams(now, drained);
  const bool streamed = tcp_ && tcp_->has_connections() && tcp_->receive(now);
  worked = worked || streamed;
  // Only now, so that a peer's last words are heard before its death.
  if (!drained || streamed) return worked;
  while (const auto dead = socket_.take_unreachable()) {
    nat_.forget(*dead);
    endpoint_.lose_route({port_, *dead}, Loss::unreachable, now);
    worked = true;
  }
  return worked;
}

bool UdpCarrier::receive_datagrams(Instant now, bool& drained) {
  int runs = 0;
  // It goes on to the next run while stores have yet to land.
  std::optional<StallGuard::Scope> scope;
  while (runs < runs_per_receive) {
    const auto run = socket_.receive(incoming_);
    drained = !run;
    if (drained) break;
    arrival_level_ = run->dscp <= max_service_level ? run->dscp : 0;
    ++runs;
    ByteSpan rest = std::span(incoming_).first(run->bytes.size());
    if (capture_) capture_->add(CaptureFile::inbound, run->peer, rest, run->segment);
    now = scope ? monotonic_now() : scope.emplace(stall_guard_, now).now;
    do {
      const std::size_t size = std::min(run->segment, rest.size());
      if (cip_.keyed()) {
        take_sealed(run->peer, rest.first(size), now);
      } else {
        take_plain(run->peer, rest.first(size), now);
      }
      rest = rest.subspan(size);
    } while (!rest.empty());
    if (!endpoint_.is_storing()) scope.reset();
    // A lone short packet is usually being waited for, so answer before looking for more.
    if (run->bytes.size() < 256) break;
  }
  endpoint_.finish_receiving(now);
  return runs != 0;
}

DecodeResult UdpCarrier::deliver(Address from, ByteView frame, Framing framing, Instant now) {
  Packet packet;
  packet.network.source = from;
  packet.network.destination = nat_.own_at(from);
  const DecodeResult result = decode(frame, framing, packet);
  if (result != DecodeResult::ok) return result;
  // A channel answers at the priority of its hello.
  if (is_setup(packet)) packet.network.sl = arrival_level_;
  if (users_ && may_be_first(packet)) users_->forget(from);
  if (is_setup(packet)) nat_.on_setup(from, packet.entity.source);
  sender_ = from;
  arrival_ = now;
  endpoint_.receive(port_, packet, now);
  sender_ = 0;
  return result;
}

void UdpCarrier::take_plain(Address from, ByteSpan datagram, Instant now) {
  const DecodeResult result = deliver(from, datagram, Framing::udp, now);
  if (result == DecodeResult::ok || cip_.exchange(from, datagram, now)) return;
  if (result == DecodeResult::bad_icrc && nat_.explain(from, datagram, now)) return;
  // It cannot be opened, and its sender is told so.
  if (udp_cip::is_sealed(datagram)) udp_cip::open(cip_, from, datagram, now);
  Counters& counters = endpoint_.counters;
  ++(result == DecodeResult::bad_icrc ? counters.icrc_errors : counters.malformed);
}

void UdpCarrier::take_sealed(Address from, ByteSpan datagram, Instant now) {
  if (cip_.exchange(from, datagram, now)) return;
  if (udp_cip::is_sealed(datagram)) {
    const auto frame = udp_cip::open(cip_, from, datagram, now);
    if (frame && deliver(from, *frame, Framing::bare, now) != DecodeResult::ok) {
      ++endpoint_.counters.malformed;
    }
    return;
  }
  ++endpoint_.counters.auth_failures;
  Packet plain;
  plain.network = {.source = from, .destination = socket_.address()};
  const DecodeResult result = decode(datagram, Framing::udp, plain);
  if (result == DecodeResult::ok && is_setup(plain)) cip_.demand_key(from, now);
  if (result == DecodeResult::bad_icrc) nat_.explain(from, datagram, now);
}

bool UdpCarrier::transmit(Instant now) {
  nat_.tick(now);
  std::size_t bytes = 0;
  while (is_due(next_held(), now)) {
    const Held held = std::move(held_.extract(held_.begin()).mapped());
    copy_to(held.frame.view(), runs_.add(held.to, held.frame.size()).data());
    held_bytes_ -= held.frame.size();
    bytes += held.frame.size();
  }
  // Stop only where a run is full, or the next call would start with a short one.
  while (endpoint_.may_send(port_) && (bytes < bytes_per_transmit || runs_.has_room())) {
    Packet packet;
    if (!endpoint_.pull(port_, now, packet)) break;
    if (packet.network.streamed != 0) {
      tcp_->send(packet);
    } else {
      packet.network.source = nat_.own_at(packet.network.destination);
      cip_.keyed() ? send_sealed(packet, now) : send_plain(packet, now);
    }
    bytes += packet.payload.size + 64;
    sent_bulk_last_ = packet.network.streamed > 1;
    if (bytes >= 2 * bytes_per_transmit) break;
  }
  runs_.flush();
  if (tcp_) {
    tcp_->flush();
    tcp_->tick(now);
  }
  return bytes != 0;
}

template <typename Write>
void UdpCarrier::emit(Address to, std::size_t size, Instant now, Write write, std::uint8_t dscp) {
  const auto fate = faults_ ? faults_->draw(endpoint_.counters) : FaultInjector::Fate{};
  if (fate.copies == 1 && !fate.corrupt && fate.delay == Duration::zero()) {
    write(runs_.add(to, size, dscp));
    return;
  }
  Bytes datagram(size);
  write(datagram.span());
  emit_with_faults(to, datagram.view(), fate, now);
}

void UdpCarrier::emit_with_faults(Address to, ByteView datagram, const FaultInjector::Fate& fate,
                                  Instant now) {
  const std::size_t size = datagram.size();
  for (int copy = 0; copy < fate.copies; ++copy) {
    ByteSpan frame;
    if (fate.delay == Duration::zero()) {
      frame = runs_.add(to, size);
    } else if (held_bytes_ + size <= max_held_bytes) {
      frame = held_.emplace(now + fate.delay, Held{to, Bytes(size)})->second.frame.span();
      held_bytes_ += size;
    } else {
      ++endpoint_.counters.faults_lost;
      continue;
    }
    copy_to(datagram, frame.data());
    if (fate.corrupt && copy == 0) faults_->flip_a_bit(frame);
  }
}

void UdpCarrier::send_plain(const Packet& packet, Instant now) {
  emit(
      packet.network.destination, encoded_size(packet, Framing::udp), now,
      [&](ByteSpan out) { encode(packet, Framing::udp, out.data()); }, packet.network.sl);
}

void UdpCarrier::send_sealed(const Packet& packet, Instant now) {
  const Address to = packet.network.destination;
  Association* keys = cip_.toward(to, now);
  const ByteView payload = packet.payload.view();
  if (keys == nullptr || payload.size() != packet.payload.size) {
    Bytes frame(encoded_size(packet, Framing::bare));
    encode(packet, Framing::bare, frame.data());
    keys != nullptr ? release(*keys, to, frame.view(), now) : cip_.hold(to, std::move(frame));
    return;
  }
  // The cipher takes the payload from where it lies, and is the only pass over it.
  std::array<std::byte, max_upper_overhead> room;
  const ByteView head(room.data(), encode_head(packet, room));
  const ByteView pad = padding_for(head.size() + payload.size());
  emit(
      to, head.size() + payload.size() + pad.size() + cip_overhead, now,
      [&](ByteSpan out) { udp_cip::seal(*keys, head, payload, pad, out); }, packet.network.sl);
}

void UdpCarrier::release(Association& keys, Address to, ByteView frame, Instant now) {
  emit(to, frame.size() + cip_overhead, now,
       [&](ByteSpan out) { udp_cip::seal(keys, frame, {}, {}, out); });
  runs_.flush();
}

// At once, since a receive() need not be followed by a transmit().
void UdpCarrier::send_exchange(Address to, ByteView datagram, Instant now) {
  emit(to, datagram.size(), now, [&](ByteSpan out) { copy_to(datagram, out.data()); });
  runs_.flush();
}

// With a key, only a refusal that echoes a nonce is believed.
void UdpCarrier::on_translation(Address from, const ExchangeMessage& message, Instant now) {
  if (cip_.keyed()) return;
  if (message.reason == Loss::keepalive) {
    nat_.on_keepalive(from, message, now);
  } else if (nat_.own_at(from) != socket_.address() || !endpoint_.peers_on({port_, from}).empty()) {
    nat_.learn_own(from, message.seen, now);
  }
}

void UdpCarrier::on_refusal(Address peer, Loss reason, Instant now) {
  endpoint_.refuse_route({port_, peer}, reason, now);
}

}  // namespace softub
