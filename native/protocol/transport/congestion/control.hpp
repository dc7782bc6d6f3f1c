#pragma once

#include <memory>
#include <utility>

#include "protocol/base/counters.hpp"
#include "protocol/transport/operation.hpp"

namespace softub {

// Both halves of one channel's congestion algorithm. It acts beside the window that reacts to loss.
class CongestionControl {
 public:
  virtual ~CongestionControl() = default;

  // The sender may start a packet while it has fewer bytes in flight than this.
  virtual std::uint32_t window() const { return UINT32_MAX; }
  // Fills in the congestion field, and returns how long the next packet must wait.
  virtual Duration on_send(Packet& packet, std::uint32_t size, Instant now) = 0;
  // An ack with a CETPH, or a CNP.
  virtual void on_feedback(const TransportHeader& header, Duration round_trip, Instant now) = 0;

  // At the receiver. Returns whether to ack at once.
  virtual bool on_data(const Packet& packet, std::uint32_t size, Instant now) = 0;
  // The CETPH for the next ack, if the algorithm has one.
  virtual std::optional<std::uint64_t> report() { return {}; }
  // The CETPH of a CNP, if one is due.
  virtual std::optional<std::uint64_t> notification() { return {}; }
};

std::unique_ptr<CongestionControl> make_dcqcn(const Terms& terms, Counters& counters);
std::unique_ptr<CongestionControl> make_caqm(const Terms& terms, Counters& counters);
std::unique_ptr<CongestionControl> make_ldcp(const Terms& terms, Counters& counters);

// Null for none. Without acks, only an algorithm that has CNPs can work.
inline std::unique_ptr<CongestionControl> make_congestion_control(const Terms& terms,
                                                                  Counters& counters) {
  const bool acked = terms.mode == Transport::rtp;
  if (terms.congestion == Congestion::dcqcn && (acked || terms.mode == Transport::ctp)) {
    return make_dcqcn(terms, counters);
  }
  if (terms.congestion == Congestion::caqm && acked) return make_caqm(terms, counters);
  if (terms.congestion == Congestion::ldcp && acked) return make_ldcp(terms, counters);
  return {};
}

// Ack_Seq and Ce_Seq count in units of two bytes.
constexpr std::uint32_t sequence_units(std::uint32_t size) { return (size + 1) / 2; }

}  // namespace softub
