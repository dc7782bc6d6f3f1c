#include "carriers/udp_carrier.hpp"

#include <algorithm>

#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

constexpr std::uint32_t burst = 56;
// These bound how long one call keeps the device to itself.
constexpr int runs_per_receive = 4;
constexpr std::size_t bytes_per_transmit = 256 << 10;
constexpr std::size_t max_held_bytes = 64 << 20;
// More than this in flight only pushes the data out of the cache on its way.
constexpr std::uint32_t max_window = 2 << 20;

}  // namespace

UdpCarrier::UdpCarrier(UdpSocket socket, Endpoint& endpoint, const Faults& faults)
    : socket_(std::move(socket)),
      endpoint_(endpoint),
      port_(endpoint.add_port(socket_.address(), burst)) {
  if (faults.any()) faults_.emplace(faults, 200us);
}

RouteLimits UdpCarrier::limits(Address peer) const {
  const std::uint32_t room = path_mtu(peer);
  const auto fits = [&](std::uint32_t mtu) {
    return mtu + max_upper_overhead + ip_udp_size <= room;
  };
  const std::uint32_t mtu = fits(8192) ? 8192 : fits(4096) ? 4096 : 1024;
  return {.mtu = mtu, .window = std::clamp(socket_.buffer_size() / 2, mtu, max_window)};
}

bool UdpCarrier::receive(Instant now) {
  int runs = 0;
  while (runs < runs_per_receive) {
    const auto run = socket_.receive(incoming_.span());
    if (!run) {
      // Only now, so that a peer's last words are heard before its death.
      while (const auto dead = socket_.take_unreachable()) {
        endpoint_.lose_route({port_, *dead}, Loss::unreachable, now);
        ++runs;
      }
      break;
    }
    ++runs;
    ByteView rest = run->bytes;
    do {
      const std::size_t size = std::min(run->segment, rest.size());
      deliver(run->peer, rest.first(size), now);
      rest = rest.subspan(size);
    } while (!rest.empty());
    // A lone short packet is usually being waited for, so answer before looking for more.
    if (run->bytes.size() < 256) break;
  }
  return runs != 0;
}

void UdpCarrier::deliver(Address from, ByteView frame, Instant now) {
  Packet packet;
  packet.network.source = from;
  packet.network.destination = socket_.address();
  const DecodeResult result = decode(frame, Framing::udp, packet);
  if (result == DecodeResult::ok) {
    endpoint_.receive(port_, packet, now);
  } else {
    Counters& counters = endpoint_.counters;
    ++(result == DecodeResult::bad_icrc ? counters.icrc_errors : counters.malformed);
  }
}

bool UdpCarrier::transmit(Instant now) {
  std::size_t bytes = 0;
  while (is_due(deadline(), now)) {
    const Held held = std::move(held_.extract(held_.begin()).mapped());
    std::ranges::copy(held.frame.view(), runs_.add(held.to, held.frame.size()).begin());
    held_bytes_ -= held.frame.size();
    bytes += held.frame.size();
  }
  // Stop only where a run is full, or the next call would start with a short one.
  while (endpoint_.may_send(port_) && (bytes < bytes_per_transmit || runs_.has_room())) {
    Packet packet;
    if (!endpoint_.pull(port_, now, packet)) break;
    send(packet, now);
    bytes += packet.payload.size + 64;
    if (bytes >= 2 * bytes_per_transmit) break;
  }
  runs_.flush();
  return bytes != 0;
}

void UdpCarrier::send(const Packet& packet, Instant now) {
  const Address to = packet.network.destination;
  const std::uint32_t size = encoded_size(packet, Framing::udp);
  const auto fate = faults_ ? faults_->draw(endpoint_.counters) : FaultInjector::Fate{};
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
    encode(packet, Framing::udp, frame.data());
    if (fate.corrupt && copy == 0) faults_->flip_a_bit(frame);
  }
}

}  // namespace softub
