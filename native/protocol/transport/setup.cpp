#include "protocol/transport/setup.hpp"

#include <algorithm>
#include <bit>

#include "protocol/packet/bits.hpp"

namespace softub {
namespace {

template <typename Cursor, typename Message>
void lay_out_setup(Cursor& c, Message& m) {
  whole<1>(c, m.version);
  whole<1>(c, m.kind);
  whole<2>(c, m.reason);
  whole<4>(c, m.sender_tpn);
  whole<4>(c, m.receiver_tpn);
  if (m.version != setup_version) return;
  c.template word<8>([&](auto& f) {
    f(0, 1, m.acknowledges);
    f(1, 1, m.recovery);
    f(2, 1, m.fast_retransmit);
    f(3, 2, m.congestion);
    f(5, 1, m.streams);
    f(8, 24, m.psn);
    f(32, 16, m.mtu);
    f(48, 16, m.reorder_window);
  });
  whole<4>(c, m.window);
  whole<4>(c, m.silence_ms);
  whole<8>(c, m.group);
  whole<4>(c, m.stamp_lifetime_us);
}

bool makes_a_usable_offer(const SetupMessage& m) {
  return (m.mtu == 1024 || m.mtu == 4096 || m.mtu == 8192) && m.window >= m.mtu &&
         std::has_single_bit(m.reorder_window) && m.reorder_window >= 128 &&
         m.reorder_window <= 2048 && m.sender_tpn <= psn_mask;
}

}  // namespace

std::array<std::byte, SetupMessage::size> SetupMessage::encode() const {
  std::array<std::byte, size> bytes{};
  BitWriter writer(bytes.data());
  lay_out_setup(writer, *this);
  return bytes;
}

std::optional<SetupMessage> SetupMessage::decode(ByteView bytes) {
  SetupMessage m;
  BitReader reader(bytes);
  lay_out_setup(reader, m);
  if (!reader.ok() || m.kind < hello || m.kind > close) return {};
  if (m.version == setup_version && m.kind != close && !makes_a_usable_offer(m)) return {};
  return m;
}

Terms agree(const SetupMessage& mine, const SetupMessage& theirs, const RouteLimits& limits,
            Instant now) {
  const Duration lifetime = 1us * std::min(mine.stamp_lifetime_us, theirs.stamp_lifetime_us);
  const bool opens = mine.kind == SetupMessage::hello;
  return {
      .mode = Transport::rtp,
      .recovery = std::min(mine.recovery, theirs.recovery),
      .fast_retransmit = mine.fast_retransmit && theirs.fast_retransmit,
      .reorder_window = std::min(mine.reorder_window, theirs.reorder_window),
      .mtu = std::min(mine.mtu, theirs.mtu),
      .window = std::min(mine.window, theirs.window),
      .local_tpn = mine.sender_tpn,
      .remote_tpn = theirs.sender_tpn,
      .send_psn = mine.psn,
      .receive_psn = theirs.psn,
      .min_rto = limits.min_rto,
      .congestion = mine.congestion == theirs.congestion ? mine.congestion : Congestion::none,
      .line_rate = limits.line_rate,
      .echoed_lifetime = opens ? lifetime : Duration{},
      .issued_lifetime = opens ? Duration{} : lifetime,
      .opened = now,
      .streams = mine.streams && theirs.streams,
      .window_per_us = limits.window_per_us,
  };
}

}  // namespace softub
