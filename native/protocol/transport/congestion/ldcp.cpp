// LDCP: a window that every ack moves, by the share of the acknowledged bytes that were marked.
// Below one packet it becomes a pause between packets, so it copes with any number of senders.
#include <algorithm>

#include "protocol/transport/congestion/control.hpp"

namespace softub {
namespace {

// All in packets of one MTU.
constexpr double ldcp_first_window = 16;
constexpr double increase_per_window = 0.25;
constexpr double decrease_per_mark = 0.25;
constexpr double least_window = 0.125;

class Ldcp final : public CongestionControl {
 public:
  Ldcp(const Terms& terms, Counters& counters)
      : mtu_(terms.mtu), ceiling_(terms.window / mtu_), counters_(counters) {}

  std::uint32_t window() const override { return static_cast<std::uint32_t>(window_ * mtu_); }

  Duration on_send(Packet& packet, std::uint32_t size, Instant /*now*/) override {
    packet.network.cci = cci::fecn_mode | cci::fecn_clear;
    if (window_ >= 1) return {};
    return std::chrono::duration_cast<Duration>(round_trip_ * (size / mtu_ / window_));
  }

  void on_feedback(const TransportHeader& header, Duration round_trip, Instant /*now*/) override {
    const auto news = [&](std::uint32_t& known, std::uint32_t total) {
      return 2.0 * (total - std::exchange(known, total)) / mtu_;
    };
    const auto sequence = static_cast<std::uint32_t>(header.congestion >> 32);
    if (static_cast<std::int32_t>(sequence - acked_) <= 0) return;
    const double packets = news(acked_, sequence);
    const double marked = std::min(news(acked_marked_, header.congestion), packets);
    round_trip_ = round_trip;
    if (marked > 0) {
      ++counters_.congestion_signals;
      starting_ = false;
    }

    const double growth = starting_      ? 1
                          : window_ >= 1 ? increase_per_window / window_
                                         : least_window;
    const double shrinkage = std::min(window_, 1.0) * decrease_per_mark;
    window_ += (packets - marked) * growth - marked * shrinkage;
    window_ = std::clamp(window_, least_window, ceiling_);
  }

  bool on_data(const Packet& packet, std::uint32_t size, Instant /*now*/) override {
    received_ += sequence_units(size);
    if (cci::has_fecn_mark(packet.network.cci)) received_marked_ += sequence_units(size);
    return true;
  }

  std::optional<std::uint64_t> report() override {
    return std::uint64_t{received_} << 32 | received_marked_;
  }

 private:
  double mtu_;
  double ceiling_;
  Counters& counters_;
  double window_ = ldcp_first_window;
  // Until the first mark, the window doubles in each round trip.
  bool starting_ = true;
  Duration round_trip_{};
  std::uint32_t acked_ = 0;
  std::uint32_t acked_marked_ = 0;

  std::uint32_t received_ = 0;
  std::uint32_t received_marked_ = 0;
};

}  // namespace

std::unique_ptr<CongestionControl> make_ldcp(const Terms& terms, Counters& counters) {
  return std::make_unique<Ldcp>(terms, counters);
}

}  // namespace softub
