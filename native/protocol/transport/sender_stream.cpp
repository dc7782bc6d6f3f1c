// What a sender does with its channel's stream: see stream.hpp.
#include <algorithm>

#include "protocol/transport/sender.hpp"

namespace softub {
namespace {

constexpr std::uint32_t streamed_bytes_per_ack = 1 << 20;

}  // namespace

bool Sender::stream_has_room(Instant now) const {
  if (!stream_->open || stream_->full) return false;
  if (sent_.empty()) return true;
  // What a slow stream is given now would outlive its stamp.
  const Duration waited = now - sent_.front().at - round_trip_.least();
  if (stamps_.is_old(now) || waited > profile_.stamp_lifetime() / 4) return false;
  // Behind a datagram that is lost, the receiver has to keep it all.
  const std::uint32_t longest_train = max_train_size / terms_.mtu;
  if (bytes_in_flight_ != 0 && sent_.size() + longest_train > max_datagrams()) return false;
  return bytes_streaming_ < stream_window_.size();
}

bool Sender::suits_stream(const Operation& operation) const {
  const TransactionHeader& header = operation.header;
  return operation.size >= bulk_size || bytes_in_flight_ >= 2 * bulk_size ||
         (header.opcode == Opcode::read && header.length >= bulk_size) ||
         (is_response(header.opcode) && stream_->heard);
}

void Sender::transmit_train(Instant now, Packet& packet) {
  const std::uint32_t first = sent_.size();
  Sent each{.at = now,
            .serial = ++serial_,
            .msn = (oldest_msn_ + operations_.size() - 1) & psn_mask,
            .streamed = true};
  sent_.push_back(each);
  const std::uint32_t longest = std::min(max_train_size, stream_window_.size() / 2);
  packet.network.streamed = std::min(unsent_packets_, longest / terms_.mtu);
  describe(first, packet);
  // A fake packet has no payload, and nor has an answer whose memory has been revoked.
  if (packet.count() > 1 && !is_whole_train(packet, terms_.mtu)) {
    packet.network.streamed = 1;
    describe(first, packet);
  }
  const std::uint32_t count = packet.count();
  const std::uint32_t cost = cost_of(packet) / count;
  sent_[first].cost = each.cost = cost;
  sent_.append(count - 1, each);
  unsent_packets_ -= count;
  bytes_streaming_ += count * cost;

  bool& wants_ack = packet.transport.wants_ack;
  bytes_since_ack_request_ += count * cost;
  wants_ack = wants_ack || bytes_since_ack_request_ >=
                               std::min(stream_window_.size() / 2, streamed_bytes_per_ack);
  if (wants_ack) bytes_since_ack_request_ = 0;
}

void Sender::resend_streamed(std::uint32_t first) {
  for (std::uint32_t i = first; i < sent_.size(); ++i) {
    if (sent_[i].streamed && sent_[i].state == State::in_flight) mark_lost(i);
  }
}

void Sender::check_stream(Instant now) {
  if (!std::exchange(stream_->lost, false) || bytes_streaming_ == 0) return;
  ++counters_.streams_lost;
  resend_streamed(0);
  restart_timer(now);
}

// That also throws away what the kernel has yet to send.
void Sender::give_up_stream(Instant now) {
  stream_window_.on_stall();
  stream_->on_stall(now);
  check_stream(now);
}

// The timer has run out. A stream resends by itself, so it is given up only when it seems stuck.
bool Sender::waits_for_stream(Instant now) {
  if (now - last_progress_ >= overdue(Duration::zero()) + 2 * profile_.retry_interval()) {
    give_up_stream(now);
  } else if (bytes_in_flight_ == 0) {
    restart_timer(now);
  } else {
    return false;
  }
  return true;
}

}  // namespace softub
