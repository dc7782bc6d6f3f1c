#pragma once

#include <array>
#include <memory>

#include "protocol/base/counters.hpp"
#include "protocol/base/fifo.hpp"
#include "protocol/transport/stamp.hpp"
#include "protocol/transport/stream.hpp"

namespace softub {

// The receiving half of an RTP channel: it hands up each packet exactly once, in order.
class Receiver {
 public:
  Receiver(const Terms& terms, const Profile& profile, Counters& counters, ChannelUser& user)
      : terms_(terms),
        profile_(profile),
        counters_(counters),
        user_(user),
        expected_(terms.receive_psn),
        stamps_(terms.issued_lifetime, terms.opened) {}

  // False if it has been seen before, or makes no sense.
  bool on_data(const Packet& packet, Instant now);
  void ack_now() { ack_due_ = true; }
  // The transport response that is due, if any.
  bool pull(Packet& packet);

  void tick(Instant now) { ack_due_ = ack_due_ || is_due(deadline(), now); }
  Deadline deadline() const { return ack_due_ ? Deadline{} : ack_timer_; }
  std::uint32_t expected() const { return expected_; }

 private:
  struct Early {
    StoredPacket packet;
    bool placed = false;
  };

  bool on_train(const Packet& train, Instant now);
  bool holds(std::uint32_t distance) const;
  void drop_expired(std::uint32_t distance);
  void take(const Packet& packet, bool placed, Instant now);
  void keep(const Packet& packet, std::uint32_t distance);
  void describe_early(Packet& packet);

  const Terms& terms_;
  const Profile& profile_;
  Counters& counters_;
  ChannelUser& user_;

  std::uint32_t expected_;
  StampIssuer stamps_;
  // early_[i] holds PSN expected_ + i. The last slot is never empty.
  Fifo<std::unique_ptr<Early>> early_;
  // Why the packet at expected_ was refused. It stands until a fake packet replaces that one.
  Response refusal_;
  std::uint32_t unacknowledged_ = 0;
  std::uint32_t separate_acks_ = 0;
  Deadline ack_timer_;
  bool ack_due_ = false;
  bool ack_completes_ = false;
  // The packet at expected_ was dropped for its stamp, and the sender has not been told.
  bool expired_ = false;
  enum class Gap : std::uint8_t { none, seen, reported } gap_ = Gap::none;
  std::unique_ptr<std::array<std::byte, 128>> bitmap_;
};

}  // namespace softub
