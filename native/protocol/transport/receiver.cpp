#include "protocol/transport/receiver.hpp"

#include <algorithm>
#include <bit>

namespace softub {

bool Receiver::on_data(const Packet& packet, Instant now) {
  stamps_.advance(now);
  if (packet.count() > 1) return on_train(packet, now);
  const std::uint32_t distance = ahead(packet.transport.psn, expected_);
  const bool refused = distance == 0 && !refusal_.succeeded() && !packet.transport.fake;
  if (is_behind(distance) || holds(distance) || refused) {
    ++counters_.duplicates;
    ack_due_ = true;
    return false;
  }
  if (distance >= terms_.reorder_window) {
    ++counters_.unexpected;
    return false;
  }
  if (stamps_.has_expired(packet.transport)) {
    drop_expired(distance);
    return false;
  }
  if (distance != 0) {
    keep(packet, distance);
    return terms_.keeps_early();
  }

  // Closing a gap is news that the sender is waiting for.
  ack_due_ = ack_due_ || !early_.empty();
  if (profile_.separate_acks) ++separate_acks_;
  take(packet, false, now);
  while (!early_.empty() && early_.front() != nullptr) {
    const std::unique_ptr<Early> next = std::move(early_.front());
    const Packet kept = next->packet.get();
    if (stamps_.has_expired(kept.transport)) {
      drop_expired(0);
    } else {
      take(kept, next->placed, now);
    }
  }
  return true;
}

// It is executed as one packet, unless it needs the care that each of its packets would get.
bool Receiver::on_train(const Packet& train, Instant now) {
  if (!is_whole_train(train, terms_.mtu)) {
    ++counters_.malformed;
    return false;
  }
  if (train.transport.psn == expected_ && early_.empty() && refusal_.succeeded() &&
      !stamps_.has_expired(train.transport)) {
    expected_ = (expected_ + train.count() - 1) & psn_mask;
    take(train, false, now);
    return true;
  }
  bool fresh = false;
  for (std::uint32_t i = 0; i < train.count(); ++i) {
    fresh = on_data(packet_of(train, i, terms_.mtu), now) || fresh;
  }
  return fresh;
}

// An early packet whose stamp has expired while it waited is as good as lost.
bool Receiver::holds(std::uint32_t distance) const {
  return distance < early_.size() && early_[distance] != nullptr &&
         !stamps_.has_expired(early_[distance]->packet.get().transport);
}

void Receiver::drop_expired(std::uint32_t distance) {
  ++counters_.expired;
  expired_ = expired_ || distance == 0;
  ack_due_ = true;
}

void Receiver::take(const Packet& packet, bool placed, Instant now) {
  expired_ = false;
  refusal_ = user_.accept(packet, placed, now);
  if (!refusal_.succeeded()) {
    ack_due_ = true;
    return;
  }
  expected_ = (expected_ + 1) & psn_mask;
  if (!early_.empty()) early_.pop_front();
  gap_ = Gap::none;

  const TransactionHeader& header = packet.transaction;
  ack_completes_ = packet.transport.last && header.requester == Requester::rol_queue &&
                   (is_write(header.opcode) || is_send(header.opcode));
  if (++unacknowledged_ >= profile_.ack_every || packet.transport.wants_ack) ack_due_ = true;
  if (!ack_timer_) ack_timer_ = now + profile_.ack_delay;
}

void Receiver::keep(const Packet& packet, std::uint32_t distance) {
  ++counters_.out_of_order;
  if (!terms_.keeps_early()) {
    if (gap_ == Gap::none) {
      gap_ = Gap::seen;
      ack_due_ = true;
    }
    return;
  }

  Packet kept = packet;
  const bool placed = packet.has_transaction() && user_.place_early(packet);
  if (placed) {
    kept.payload.data = nullptr;
    ++counters_.placed_early;
  }
  while (early_.size() <= distance) early_.push_back(nullptr);
  early_[distance] = std::make_unique<Early>(Early{StoredPacket(kept), placed});
  ack_due_ = ack_due_ || terms_.recovery == Recovery::selective;
}

bool Receiver::pull(Packet& packet) {
  if (!ack_due_) return false;
  if (separate_acks_ != 0) --separate_acks_;
  ack_due_ = separate_acks_ != 0;
  ack_timer_.reset();
  unacknowledged_ = 0;

  TransportHeader& header = packet.transport;
  header.opcode = TpOpcode::ack;
  header.psn = expected_;
  set_stamp(header, stamps_.stamp());
  if (!refusal_.succeeded()) {
    header.response = refusal_;
  } else if (std::exchange(expired_, false)) {
    header.response = {Response::error, Response::expired};
  } else if (gap_ == Gap::seen) {
    gap_ = Gap::reported;
    header.response = {Response::error, Response::sequence};
  } else {
    header.psn = (expected_ - 1) & psn_mask;
    if (!early_.empty() && terms_.recovery == Recovery::selective) {
      describe_early(packet);
    } else if (ack_completes_) {
      header.response = {Response::accepted, Response::executed};
    }
  }
  return true;
}

void Receiver::describe_early(Packet& packet) {
  if (!bitmap_) bitmap_ = std::make_unique<std::array<std::byte, 128>>();
  auto& bitmap = *bitmap_;
  const std::uint32_t bits = std::clamp(std::bit_ceil(early_.size() + 1), 64U, 1024U);
  bitmap = {std::byte{1}};
  for (std::uint32_t bit = 1; bit < bits && bit <= early_.size(); ++bit) {
    if (holds(bit - 1)) bitmap[bit / 8] |= std::byte{1} << (bit % 8);
  }
  packet.transport.opcode = TpOpcode::sack;
  packet.transport.max_received_psn = (expected_ + early_.size() - 1) & psn_mask;
  packet.payload = {bitmap.data(), bits / 8};
}

}  // namespace softub
