#include "protocol/network/marker.hpp"

namespace softub {
namespace {

// The chance of a FECN mark rises from 0 at `low` bytes of queue to `chance` at `high`. Beyond
// that every packet is marked as severe.
struct Ramp {
  double low;
  double high;
  double chance;
};
constexpr Ramp dcqcn_ramp{5 << 10, 200 << 10, 0.01};
constexpr Ramp ldcp_ramp{32 << 10, 160 << 10, 1};
constexpr double recent_packets = 32;

constexpr Duration caqm_period = 500ns;
constexpr double caqm_gain = 0.5;
constexpr double caqm_target_packets = 10;
constexpr double caqm_mark_chance = 0.1;

}  // namespace

bool Marker::pass(Frame& frame, std::uint64_t queued, bool last_hop, Random& random, Instant now) {
  std::uint16_t& field = frame.packet.network.cci;
  bool marked = false;
  if (algorithm_ == Congestion::caqm) {
    renew_budget(queued, now);
    sent_ += frame.size;
    marked = cci::takes_caqm(field) && mark_caqm(field, random);
  } else {
    marked = cci::takes_fecn(field) && mark_fecn(field, queued, random);
  }
  if (marked) field = last_hop ? field | cci::last_hop : field & ~cci::last_hop;
  return marked;
}

bool Marker::mark_fecn(std::uint16_t& field, std::uint64_t queued, Random& random) {
  recent_queue_ += (static_cast<double>(queued) - recent_queue_) / recent_packets;
  // A rate keeps falling for as long as marks come, and is slow to rise. So a queue that is already
  // draining marks nothing, or the link would stand idle once it was empty.
  const bool draining = static_cast<double>(queued + mtu_) < recent_queue_;
  if (algorithm_ == Congestion::dcqcn && draining) return false;
  const Ramp& ramp = algorithm_ == Congestion::dcqcn ? dcqcn_ramp : ldcp_ramp;
  const double depth = (static_cast<double>(queued) - ramp.low) / (ramp.high - ramp.low);
  if (depth < 1 && (cci::has_fecn_mark(field) || !random.chance(depth * ramp.chance))) return false;
  if ((field & cci::fecn_mask) == cci::fecn_severe) return false;
  field = (field & ~cci::fecn_mask) | (depth < 1 ? cci::fecn_light : cci::fecn_severe);
  return true;
}

void Marker::renew_budget(std::uint64_t queued, Instant now) {
  const Duration elapsed = period_start_ ? now - *period_start_ : 2 * caqm_period;
  if (elapsed < caqm_period) return;
  const double capacity = bytes_per_second_ * std::chrono::duration<double>(caqm_period).count();
  // Periods are closed by the packet after them, so the last may have been longer, or idle.
  const double part = std::chrono::duration<double>(caqm_period) / elapsed;
  budget_ = caqm_gain * (capacity - (sent_ + granted_) * part + caqm_target_packets * mtu_ -
                         static_cast<double>(queued));
  sent_ = granted_ = 0;
  period_start_ = now;
}

bool Marker::mark_caqm(std::uint16_t& field, Random& random) {
  const double freed = cci::caqm_decrease * mtu_;
  if ((field & cci::caqm_congested) != 0) {
    budget_ += freed;
    return false;
  }
  const bool asks = (field & cci::caqm_increase) != 0;
  const double wanted = asks ? (field & cci::caqm_hint_mask) * cci::caqm_hint_unit : 0;
  if (wanted <= budget_) {
    budget_ -= wanted;
    granted_ += wanted;
    return false;
  }
  field &= ~cci::caqm_increase;
  if (budget_ >= 0 && !random.chance(caqm_mark_chance)) return false;
  field |= cci::caqm_congested;
  budget_ += freed;
  return true;
}

}  // namespace softub
