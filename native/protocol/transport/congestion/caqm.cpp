// CAQM: each packet asks for more window, and the switches on its way grant that, refuse it, or
// mark congestion.
#include <algorithm>

#include "protocol/transport/congestion/control.hpp"

namespace softub {
namespace {

constexpr double caqm_first_window = 10;
// In MTUs for each window, after slow start.
constexpr double increase = 0.5;
constexpr int calm_round_trips = 10;

// The CETPH, below its Ack_Seq.
constexpr std::uint64_t last_hop_bit = 1U << 25;
constexpr std::uint64_t increase_bit = 1U << 24;
constexpr std::uint32_t max_marks = 0xFF;
constexpr std::uint32_t max_hints = 0xFFFF;

class Caqm final : public CongestionControl {
 public:
  Caqm(const Terms& terms, Counters& counters)
      : mtu_(terms.mtu),
        ceiling_(terms.window),
        counters_(counters),
        window_(caqm_first_window * mtu_) {}

  std::uint32_t window() const override { return static_cast<std::uint32_t>(window_); }

  Duration on_send(Packet& packet, std::uint32_t size, Instant /*now*/) override {
    // What is too little for this packet's Hint is asked for by a later one.
    wanted_ += troubled_at_ ? increase * mtu_ * size / window_ : size;
    const double hint = std::min<double>(wanted_ / cci::caqm_hint_unit, cci::caqm_hint_mask);
    const auto units = static_cast<std::uint16_t>(hint);
    wanted_ = (hint - units) * cci::caqm_hint_unit;
    packet.network.cci = cci::caqm_enable | cci::caqm_increase | units;
    return {};
  }

  void on_feedback(const TransportHeader& header, Duration round_trip, Instant now) override {
    const auto sequence = static_cast<std::uint32_t>(header.congestion >> 32);
    if (std::exchange(acked_, sequence) == sequence) return;
    const std::uint32_t marks = header.congestion >> 16 & max_marks;
    const bool granted = (header.congestion & increase_bit) != 0;
    if (granted)
      window_ += static_cast<double>((header.congestion & max_hints) * cci::caqm_hint_unit);
    window_ = std::clamp(window_ - marks * cci::caqm_decrease * mtu_, mtu_, ceiling_);
    counters_.congestion_signals += marks;
    if (marks != 0 || !granted) {
      troubled_at_ = now;
    } else if (troubled_at_ && now - *troubled_at_ > calm_round_trips * round_trip) {
      troubled_at_.reset();
    }
  }

  bool on_data(const Packet& packet, std::uint32_t size, Instant /*now*/) override {
    const std::uint16_t field = packet.network.cci;
    received_ += sequence_units(size);
    if ((field & cci::caqm_congested) != 0) {
      marks_ = std::min(marks_ + 1, max_marks);
      flags_ |= (field & cci::last_hop) != 0 ? last_hop_bit : 0;
    } else if ((field & cci::caqm_increase) != 0) {
      hints_ = std::min(hints_ + (field & cci::caqm_hint_mask), max_hints);
      flags_ |= increase_bit;
    }
    return true;
  }

  std::optional<std::uint64_t> report() override {
    return std::uint64_t{received_} << 32 | std::exchange(flags_, 0) |
           std::exchange(marks_, 0) << 16 | std::exchange(hints_, 0);
  }

 private:
  double mtu_;
  double ceiling_;
  Counters& counters_;
  double window_;
  double wanted_ = 0;
  std::uint32_t acked_ = 0;
  // The last mark or refusal. It is empty in slow start.
  Deadline troubled_at_;

  std::uint32_t received_ = 0;
  std::uint32_t marks_ = 0;
  std::uint32_t hints_ = 0;
  std::uint64_t flags_ = 0;
};

}  // namespace

std::unique_ptr<CongestionControl> make_caqm(const Terms& terms, Counters& counters) {
  return std::make_unique<Caqm>(terms, counters);
}

}  // namespace softub
