// Fencing. Each ack carries the target's stamp, a request echoes the latest, and the target drops
// one whose stamp has expired. So the initiator knows, by its own clock, from when a packet that it
// has given up can no longer take effect. Each end only measures lengths of time.
#pragma once

#include <algorithm>

#include "protocol/base/time.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

inline constexpr std::uint32_t stamp_mask = (1U << 12) - 1;
inline constexpr std::uint32_t ticks_per_lifetime = 8;
inline constexpr std::uint8_t max_stamp_scale = 3;

// A stamp travels in what its packet has no use for: the response fields of data, with four
// reserved bits, and the TPMSN of a response. Data with a scale of 0 has no stamp.
inline void set_stamp(TransportHeader& header, std::uint16_t stamp) {
  if (header.carries_data()) {
    header.stamp_high = stamp >> 8;
    header.response.status = stamp >> 5 & 7;
    header.response.info = stamp & 31;
  } else {
    header.msn = stamp;
  }
}
inline std::uint16_t stamp_of(const TransportHeader& header) {
  if (!header.carries_data()) return header.msn & stamp_mask;
  return header.stamp_high << 8 | header.response.status << 5 | header.response.info;
}

// How many of the channel's lifetimes a stamp of that scale lasts: 1, 4 or 16.
constexpr std::uint32_t lifetimes_of(std::uint8_t scale) { return 1U << 2 * (scale - 1); }

// The target's side. A stamp counts ticks, and is 0 when the channel opens.
class StampIssuer {
 public:
  StampIssuer(Duration lifetime, Instant opened)
      : tick_(lifetime / ticks_per_lifetime), tick_began_(opened) {}

  void advance(Instant now) {
    if (now - tick_began_ < tick_ || tick_ == Duration::zero()) return;
    const std::int64_t ticks = (now - tick_began_) / tick_;
    tick_began_ = tick_began_ + ticks * tick_;
    // A longer jump would expire nothing more, and after a long pause could wrap to a live stamp.
    const std::int64_t longest = std::int64_t{ticks_per_lifetime} * lifetimes_of(max_stamp_scale);
    stamp_ = (stamp_ + std::min(ticks, longest)) & stamp_mask;
  }

  std::uint16_t stamp() const { return stamp_; }
  bool has_expired(const TransportHeader& data) const {
    if (data.stamp_scale == 0 || tick_ == Duration::zero()) return false;
    return ((stamp_ - stamp_of(data)) & stamp_mask) >=
           ticks_per_lifetime * lifetimes_of(data.stamp_scale);
  }

 private:
  Duration tick_;
  Instant tick_began_;
  std::uint16_t stamp_ = 0;
};

// The initiator's side. With no lifetime, as toward a peer that issues no stamps, it does nothing.
class StampHolder {
 public:
  // `allowance` is how long after checking a stamp the target may still be executing its packet.
  StampHolder(Duration lifetime, Duration allowance, Instant opened)
      : base_(lifetime), allowance_(allowance), heard_at_(opened) {}

  void hear(std::uint16_t stamp, Instant now) {
    stamp_ = stamp;
    heard_at_ = std::max(heard_at_, now);
  }

  // Whether it is likely to have expired by the time that it arrives.
  bool is_old(Instant now) const {
    return base_ != Duration::zero() && now - heard_at_ >= lifetime() / 4 * 3;
  }

  void echo(TransportHeader& data) {
    if (base_ == Duration::zero()) return;
    set_stamp(data, stamp_);
    data.stamp_scale = scale_;
    // An eighth more, since the two clocks may run at different rates.
    expiry_ = latest(expiry_, heard_at_ + (lifetime() / 8 * 9 + allowance_));
  }
  // When every stamp that has been echoed will have expired.
  Deadline expiry() const { return expiry_; }

  // The target has dropped a packet for its stamp. If that keeps happening, the round trip is
  // longer than a stamp lasts, and longer ones are needed. Returns whether a resend now has a
  // better chance than the last.
  bool on_refusal(Instant now) {
    if (refused_since_) {
      if (now - *refused_since_ < lifetime() / 2 || scale_ == max_stamp_scale) return false;
      ++scale_;
    }
    refused_since_ = now;
    return true;
  }
  void on_progress() { refused_since_.reset(); }
  void on_round_trip(Duration sample) {
    if (scale_ > 1 && sample < lifetime() / 16) --scale_;
  }

 private:
  Duration lifetime() const { return base_ * lifetimes_of(scale_); }

  Duration base_;
  Duration allowance_;
  Instant heard_at_;
  Deadline expiry_;
  Deadline refused_since_;
  std::uint16_t stamp_ = 0;
  std::uint8_t scale_ = 1;
};

}  // namespace softub
