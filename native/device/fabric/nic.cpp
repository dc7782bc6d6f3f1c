#include "device/fabric/nic.hpp"

#include <unistd.h>

#include "os/unix_socket.hpp"
#include "protocol/packet/cci.hpp"

namespace softub {
namespace {

constexpr int nic_packets_per_round = 64;
// A NIC that stays held up looks for room less and less often, down to this.
constexpr Duration longest_nic_nap = 2ms;

}  // namespace

Nic::Nic(Fd tun, Attachment attachment, std::uint32_t npi, std::uint8_t service_level)
    : terms(attachment.terms),
      tun_(std::move(tun)),
      attachment_(std::move(attachment)),
      npi_(npi),
      lane_(lane_of(service_level, terms.layers)),
      thread_(start_thread("softub-nic", [this] {
        const State end = run();
        attachment_ = {};
        tun_ = {};
        state_ = end;
        stopped_.set();
      })) {}

void Nic::close() {
  closing_.set();
  std::call_once(joined_, [this] { thread_.join(); });
}

NicCounters Nic::counters() const {
  const std::scoped_lock guard(counters_mutex_);
  return published_;
}

AttachmentMemory& Nic::memory() const {
  return *reinterpret_cast<AttachmentMemory*>(attachment_.mapping.data());
}

Nic::State Nic::run() {
  Duration nap = blocked_nap;
  bool readable = false;
  while (true) {
    const bool received = reader_.drain([this](ByteView frame) { deliver(frame); });
    // The kernel answers many packets within the write that delivers them.
    const bool sent = (readable || received) && transmit();
    const bool blocked = !may_send();
    if (blocked && sent) ++counted_.send_stalls;
    nap = blocked && !sent ? std::min(2 * nap, longest_nic_nap) : blocked_nap;
    {
      const std::scoped_lock guard(counters_mutex_);
      published_ = counted_;
    }

    Deadline until;
    if (blocked) until = monotonic_now() + nap;
    if (!reader_.fall_asleep()) until = monotonic_now();
    std::array<pollfd, 3> fds{{{closing_.fd(), POLLIN, 0},
                               {attachment_.socket.get(), POLLIN, 0},
                               {blocked ? -1 : tun_.get(), POLLIN, 0}}};
    poll_until(fds, until);
    reader_.wake_up();
    if (fds[0].revents != 0) return State::closed;
    if (fds[1].revents != 0 && !serve_socket()) return State::fabric_gone;
    if ((fds[2].revents & POLLERR) != 0) return State::interface_gone;
    readable = blocked || fds[2].revents != 0;
  }
}

bool Nic::may_send() {
  const std::uint32_t held = sent_ - memory().freed[lane_].load(std::memory_order_relaxed);
  return held < AttachmentMemory::allowance && writer_.has_room(max_frame_size);
}

bool Nic::transmit() {
  int count = 0;
  for (; count < nic_packets_per_round && may_send(); ++count) {
    const ssize_t size = read(tun_.get(), buffer_.data(), buffer_.size());
    if (size < 0) break;
    send(ByteView(buffer_).first(std::min<std::size_t>(size, buffer_.size())));
  }
  if (count != 0 && writer_.publish()) wake_node();
  return count != 0;
}

void Nic::send(ByteView bytes) {
  const IpPacket ip(bytes);
  if (bytes.size() > terms.mtu) {
    ++counted_.too_long;
  } else if (!ip.valid()) {
    ++counted_.malformed;
  } else if (ip.is_for_many()) {
    ++counted_.multicast;
  } else {
    const bool markable = ip.ecn() != IpPacket::not_capable;
    const auto field =
        static_cast<std::uint16_t>(cci::fecn_mode | (markable ? cci::fecn_clear : 0));
    const Packet packet{.link = {.cfg = ip.cfg(), .vl = lane_},
                        .network = {.npi = npi_, .cci = field},
                        .payload = Payload::of(bytes)};
    sent_ += encode_ip(packet, writer_.reserve(ip_head_size + bytes.size()));
    ++counted_.packets_sent;
    counted_.bytes_sent += bytes.size();
  }
}

void Nic::deliver(ByteView frame) {
  Packet packet;
  if (decode(frame, Framing::relayed, packet) != DecodeResult::ok ||
      packet.transport.mode != Transport::none) {
    ++counted_.not_ip;
    return;
  }
  ByteView bytes = packet.payload.view();
  if (cci::has_fecn_mark(packet.network.cci) && IpPacket(bytes).ecn() != IpPacket::not_capable) {
    const ByteSpan copy = std::span(buffer_).first(bytes.size());
    copy_to(bytes, copy.data());
    IpPacket::mark_congested(copy);
    bytes = copy;
    ++counted_.marked;
  }
  if (write(tun_.get(), bytes.data(), bytes.size()) < 0) {
    ++counted_.undelivered;
    return;
  }
  ++counted_.packets_received;
  counted_.bytes_received += bytes.size();
}

// It gets only wake-ups, and news of EIDs, for which it has no use.
bool Nic::serve_socket() {
  while (true) {
    AttachmentMessage message;
    Fd unwanted;
    const auto size = receive_bytes(attachment_.socket, bytes_in(message), unwanted);
    if (size != sizeof message) return size == 0;
  }
}

void Nic::wake_node() const {
  const AttachmentMessage doorbell;
  send_bytes(attachment_.socket, bytes_in(doorbell));
}

}  // namespace softub
