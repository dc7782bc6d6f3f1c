#pragma once

#include "protocol/base/counters.hpp"
#include "protocol/base/fifo.hpp"
#include "protocol/base/prefetch.hpp"
#include "protocol/transport/congestion/control.hpp"
#include "protocol/transport/round_trip.hpp"
#include "protocol/transport/stamp.hpp"
#include "protocol/transport/stream.hpp"
#include "protocol/transport/stream_window.hpp"
#include "protocol/transport/window.hpp"

namespace softub {

// The sending half of a channel. It keeps no payload: a resent packet is built again from its
// operation. Under CTP and UTP a packet counts as delivered once it has been sent.
class Sender {
 public:
  Sender(const Terms& terms, const Profile& profile, Counters& counters, ChannelUser& user,
         CongestionControl* congestion, ByteStream* stream);

  // From this size on, a stream is the faster way.
  static constexpr std::uint32_t bulk_size = 8 << 10;

  // A packet's share of the window, with an allowance for its headers.
  static std::uint32_t cost_of(const Packet& packet) { return packet.payload.size + 64; }

  bool pull(Instant now, Packet& packet);
  void on_response(const Packet& packet, Instant now);
  // Everything before `next` has arrived. An operation that ends just there had this `outcome`.
  void acknowledge(std::uint32_t next, Instant now, Response outcome = {});
  // An answer to operation `msn` proves that it arrived, so its buffer is never read again. False
  // if it has not even been sent.
  bool settle(std::uint32_t msn, Instant now);
  // Sends fake packets for what remains of operation `msn`, and reports nothing about it.
  void cancel(std::uint32_t msn);
  // Makes the peer show that it is alive, with a fake packet.
  void probe() { wants_probe_ = true; }
  // There is new work. If the stamp is old by now, a fake packet goes first to fetch another.
  void renew_stamp(Instant now) { wants_probe_ = wants_probe_ || (idle() && stamps_.is_old(now)); }
  // Until when packets that are unacknowledged may take effect; and those that were cancelled.
  Deadline in_doubt_until() const { return sent_.empty() ? Deadline{} : stamps_.expiry(); }
  Deadline cancelled_until() const { return cancelled_until_; }

  void tick(Instant now);
  Deadline deadline() const { return earliest(resend_at(), paused_until_); }
  Duration round_trip() const { return round_trip_.smoothed(); }
  std::uint32_t next_msn() const { return (oldest_msn_ + operations_.size()) & psn_mask; }
  bool is_mid_operation() const { return unsent_packets_ != 0; }
  void expect() const {
    if (!operations_.empty()) prefetch<sizeof(Pending)>(&operations_.back());
    if (!sent_.empty()) {
      prefetch(&sent_.front());
      prefetch(&sent_.back());
    }
  }
  bool idle() const { return operations_.empty(); }
  // For how long packets have been out with none acknowledged.
  Duration waited(Instant now) const { return resend_at() ? now - last_progress_ : Duration{}; }
  // This end did not run for that long, which is not the peer's fault.
  void excuse(Duration absence, Instant now) {
    last_progress_ = std::min(now, last_progress_ + absence);
  }
  // Sends what is unacknowledged again, and gives it a whole timeout more.
  void resume(Instant now);
  bool was_resumed_in_vain() const { return resend_at() && resumed_at_ == last_progress_; }

 private:
  struct Pending {
    Operation operation;
    std::uint32_t first_psn = 0;
    bool fake = false;
    bool refused = false;
  };
  enum class State : std::uint8_t { in_flight, lost, received };
  struct Sent {
    Instant at;
    // Counts transmissions, resends included, so that a lost resend is detected like any loss.
    std::uint64_t serial = 0;
    std::uint32_t msn = 0;
    std::uint16_t cost = 0;
    State state = State::in_flight;
    bool resent : 1 = false;
    // Its stream sees that it arrives, and minds congestion.
    bool streamed : 1 = false;
  };

  bool reliable() const { return terms_.mode == Transport::rtp; }
  std::uint32_t next_psn() const { return (oldest_psn_ + sent_.size()) & psn_mask; }
  bool lossy() const { return serial_ < lossy_until_; }
  Deadline resend_at() const { return reliable() && !sent_.empty() ? timer_ : Deadline{}; }
  std::uint32_t max_datagrams() const;
  bool has_room(Instant now) const;
  void pace(Duration gap, Instant now);
  bool start_operation(Instant now);
  Pending* find(std::uint32_t msn);
  void describe(std::uint32_t index, Packet& packet);
  void transmit(std::uint32_t index, Instant now, Packet& packet);
  void release(Sent& sent);

  // sender_stream.cpp
  bool stream_has_room(Instant now) const;
  bool suits_stream(const Operation& operation) const;
  void transmit_train(Instant now, Packet& packet);
  void resend_streamed(std::uint32_t first);
  void check_stream(Instant now);
  bool waits_for_stream(Instant now);
  void give_up_stream(Instant now);

  void note_arrival(Sent& sent, Instant now);
  void finish_arrivals(Instant now);
  void on_bitmap(const Packet& packet, Instant now);
  void on_refusal(Response response, Instant now);
  void on_expiry(std::uint16_t stamp, Instant now);
  void mark_lost(std::uint32_t index);
  void mark_all_lost();
  void detect_losses();
  void reduce_window(const Sent& lost);
  Duration overdue(Duration slack, std::uint32_t doublings = 0) const;
  void restart_timer(Instant now);

  const Terms& terms_;
  const Profile& profile_;
  Counters& counters_;
  ChannelUser& user_;
  CongestionControl* congestion_;
  ByteStream* stream_;

  Fifo<Pending> operations_;
  Fifo<Sent> sent_;
  std::uint32_t oldest_msn_ = 0;
  std::uint32_t oldest_psn_;
  std::uint32_t unsent_packets_ = 0;  // of the newest operation
  std::uint32_t lost_packets_ = 0;
  std::uint32_t first_lost_ = 0;       // no packet of sent_ before this one is lost
  std::uint32_t bytes_in_flight_ = 0;  // in datagrams
  std::uint32_t bytes_streaming_ = 0;
  StreamWindow stream_window_;
  std::uint32_t bytes_since_ack_request_ = 0;

  std::uint64_t serial_ = 0;
  // The latest transmission of any packet that has arrived, and the latest that itself did.
  std::uint64_t newest_acknowledged_ = 0;
  std::uint64_t newest_arrived_ = 0;
  std::uint64_t reduced_at_ = 0;
  std::uint64_t probed_at_ = 0;
  std::uint64_t arrived_bytes_ = 0;
  Deadline newest_arrival_sent_at_;

  CongestionWindow window_;
  RoundTrip round_trip_;
  StampHolder stamps_;
  // The stamp that came with the last report of an expired one.
  std::optional<std::uint16_t> resent_for_;
  // The packets up to the last that was sent and then cancelled, and when their stamps expire.
  std::uint32_t cancelled_packets_ = 0;
  Deadline cancelled_until_;
  Deadline timer_;
  // When the congestion algorithm lets the next packet go, and that again while it is to come.
  Deadline next_send_;
  Deadline paused_until_;
  Instant last_progress_;
  Deadline resumed_at_;
  std::uint32_t timeouts_ = 0;
  // How often the timer has cut a measurement of the round trip short since one last succeeded.
  std::uint32_t spoiled_samples_ = 0;
  std::uint64_t lossy_until_ = 0;
  bool has_arrivals_ = false;
  bool tail_probe_next_ = false;
  bool wants_probe_ = false;
  bool may_exceed_window_ = false;
};

}  // namespace softub
