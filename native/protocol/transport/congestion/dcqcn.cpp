// DCQCN: a rate, cut by each CNP and raised again as time and bytes pass without one.
#include <algorithm>

#include "protocol/transport/congestion/control.hpp"

namespace softub {
namespace {

// These are for 100 Gbit/s. A faster link fills a queue sooner, so the times shrink in proportion.
constexpr double reference_rate = 100e9;
constexpr Duration cnp_spacing = 50us;
constexpr Duration period = 55us;
constexpr std::uint64_t bytes_per_increase = 10 << 20;
constexpr double gain = 1.0 / 256;
constexpr std::uint32_t fast_recovery_steps = 5;
constexpr double max_rebound = 8;
// As parts of the line rate.
constexpr double additive_step = 40e6 / reference_rate;
constexpr double hyper_step = 100e6 / reference_rate;
constexpr double least_rate = 100e6 / reference_rate;
// By then the rate and alpha have long settled.
constexpr std::int64_t max_missed_periods = 4096;

class Dcqcn final : public CongestionControl {
 public:
  Dcqcn(const Terms& terms, Counters& counters)
      : line_rate_(terms.line_rate), counters_(counters) {}

  Duration on_send(Packet& packet, std::uint32_t size, Instant now) override {
    packet.network.cci = cci::fecn_mode | cci::fecn_clear;
    catch_up(now);
    if (rate_ >= 1) return {};
    bytes_ += size;
    if (bytes_ >= bytes_per_increase) {
      bytes_ = 0;
      ++byte_steps_;
      increase();
    }
    return Duration(static_cast<std::int64_t>(size * 8e12 / (rate_ * line_rate_)));
  }

  void on_feedback(const TransportHeader& header, Duration /*round_trip*/, Instant now) override {
    if (header.opcode != TpOpcode::cnp) return;
    ++counters_.congestion_signals;
    catch_up(now);
    // CNPs in a row are one episode, as in QCN. While buffers drain they go on coming, and a target
    // that followed them all down would leave the link idle for long.
    const bool in_a_row = period_start_ && time_steps_ + byte_steps_ == 0;
    target_ = in_a_row ? std::min(target_, max_rebound * rate_) : rate_;
    rate_ = std::max(rate_ * (1 - alpha_ / 2), least_rate);
    alpha_ = (1 - gain) * alpha_ + gain;
    period_start_ = now;
    time_steps_ = byte_steps_ = bytes_ = 0;
  }

  bool on_data(const Packet& packet, std::uint32_t /*size*/, Instant now) override {
    const std::uint16_t field = packet.network.cci;
    if (!cci::has_fecn_mark(field) || (last_cnp_ && now - *last_cnp_ < scaled(cnp_spacing))) {
      return false;
    }
    last_cnp_ = now;
    cnp_ = (std::uint64_t{field} & cci::fecn_mask) << 62 |
           ((field & cci::last_hop) != 0 ? std::uint64_t{1} << 61 : 0);
    return false;
  }

  std::optional<std::uint64_t> notification() override { return std::exchange(cnp_, {}); }

 private:
  Duration scaled(Duration time) const {
    return std::chrono::duration_cast<Duration>(time * (reference_rate / line_rate_));
  }

  // The timers are worked off when the rate is next needed, so an idle channel has none.
  void catch_up(Instant now) {
    if (!period_start_) return;
    const std::int64_t periods = (now - *period_start_) / scaled(period);
    period_start_ = *period_start_ + periods * scaled(period);
    for (std::int64_t i = 0; i < std::min(periods, max_missed_periods); ++i) {
      alpha_ *= 1 - gain;
      ++time_steps_;
      increase();
    }
  }

  void increase() {
    if (std::min(time_steps_, byte_steps_) > fast_recovery_steps) {
      target_ += hyper_step;
    } else if (std::max(time_steps_, byte_steps_) >= fast_recovery_steps) {
      target_ += additive_step;
    }
    target_ = std::min(target_, 1.0);
    rate_ = target_ - rate_ < additive_step / 16 ? target_ : (rate_ + target_) / 2;
  }

  double line_rate_;
  Counters& counters_;
  // As parts of the line rate.
  double rate_ = 1;
  double target_ = 1;
  double alpha_ = 1;
  Deadline period_start_;
  std::uint64_t time_steps_ = 0;
  std::uint64_t byte_steps_ = 0;
  std::uint64_t bytes_ = 0;

  Deadline last_cnp_;
  std::optional<std::uint64_t> cnp_;
};

}  // namespace

std::unique_ptr<CongestionControl> make_dcqcn(const Terms& terms, Counters& counters) {
  return std::make_unique<Dcqcn>(terms, counters);
}

}  // namespace softub
