#include "protocol/transport/sender.hpp"

#include <algorithm>

namespace softub {
namespace {

// The largest bitmap describes 1024 PSNs, the first of which is already acknowledged.
constexpr std::uint32_t max_unacknowledged = 1023;
// A packet is lost once one sent this many transmissions later has arrived.
constexpr std::uint64_t reorder_allowance = 3;
// Loss spoils measurements too. Doubling for each would let heavy loss run the timer away.
constexpr std::uint32_t spoiled_per_doubling = 4;
// Quick recovery costs extra acks, so it ends after this many packets without a loss.
constexpr std::uint64_t lossy_span = 2048;

// What a TPACK that stands for a TAACK says of the operation that it ends with.
Response outcome_of(Response ack) {
  if (ack.status != Response::accepted || ack.info == Response::executed) return {};
  return {ack.info == Response::recoverable ? Response::page_fault : Response::error, 0};
}

}  // namespace

Sender::Sender(const Terms& terms, const Profile& profile, Counters& counters, ChannelUser& user,
               CongestionControl* congestion, ByteStream* stream)
    : terms_(terms),
      profile_(profile),
      counters_(counters),
      user_(user),
      congestion_(congestion),
      stream_(stream),
      oldest_psn_(terms.send_psn),
      window_(terms.mtu, terms.window),
      stamps_(terms.echoed_lifetime, profile.execution_allowance, terms.opened) {}

// How far beyond the oldest packet the receiver keeps one that comes early.
std::uint32_t Sender::max_datagrams() const {
  return terms_.recovery == Recovery::selective
             ? std::min(terms_.reorder_window, max_unacknowledged)
             : terms_.reorder_window;
}

bool Sender::has_room(Instant now) const {
  // One packet is enough to fetch a new stamp, and any more would be dropped.
  if (bytes_in_flight_ != 0 && stamps_.is_old(now)) return false;
  if (congestion_ != nullptr && bytes_in_flight_ >= congestion_->window()) return false;
  return bytes_in_flight_ < (profile_.congestion_window ? window_.size() : terms_.window);
}

bool Sender::pull(Instant now, Packet& packet) {
  // Not done when the packet was pulled, because the carrier had yet to read its payload.
  if (!reliable()) acknowledge(next_psn(), now);
  if (paused_until_ && now < *paused_until_) return false;
  if (stream_ != nullptr) check_stream(now);

  if (lost_packets_ != 0) {
    if (!has_room(now) && !may_exceed_window_) return false;
    while (sent_[first_lost_].state != State::lost) ++first_lost_;
    if (first_lost_ >= max_datagrams()) return false;
    may_exceed_window_ = false;
    --lost_packets_;
    sent_[first_lost_].resent = true;
    ++counters_.retransmits;
    transmit(first_lost_, now, packet);
    return true;
  }

  // A datagram would overtake bulk data, and only wait for it at the other end.
  const bool by_datagram =
      has_room(now) && sent_.size() < max_datagrams() && bytes_streaming_ < bulk_size;
  const bool by_stream = stream_ != nullptr && stream_has_room(now);
  if (!by_datagram && !by_stream) return false;
  if (unsent_packets_ == 0 && !start_operation(now)) return false;
  if (sent_.empty()) {
    last_progress_ = now;
    restart_timer(now);
  }
  if (stream_ != nullptr && (!by_datagram || suits_stream(operations_.back().operation))) {
    if (by_stream) {
      transmit_train(now, packet);
      return true;
    }
    if (!stream_->open) stream_->on_bulk(now);
  }
  --unsent_packets_;
  sent_.push_back({}).msn = (oldest_msn_ + operations_.size() - 1) & psn_mask;
  transmit(sent_.size() - 1, now, packet);
  return true;
}

bool Sender::start_operation(Instant now) {
  Pending& next = operations_.blank_next();
  const bool may_probe = wants_probe_ && idle();
  if ((may_probe && stamps_.is_old(now)) || !user_.next_operation(next_msn(), next.operation)) {
    if (!may_probe) return false;
    next.fake = true;
  }
  wants_probe_ = false;
  next.first_psn = next_psn();
  unsent_packets_ = next.operation.packets;
  operations_.keep_next();
  return true;
}

Sender::Pending* Sender::find(std::uint32_t msn) {
  const std::uint32_t index = ahead(msn, oldest_msn_);
  return index < operations_.size() ? &operations_[index] : nullptr;
}

void Sender::describe(std::uint32_t index, Packet& packet) {
  const Sent& sent = sent_[index];
  const Pending& pending = *find(sent.msn);
  TransportHeader& header = packet.transport;
  header.opcode = terms_.mode == Transport::utp ? TpOpcode::utp_data : TpOpcode::data;
  header.psn = (oldest_psn_ + index) & psn_mask;
  header.msn = sent.msn;
  header.fake = pending.fake;
  const std::uint32_t position = ahead(header.psn, pending.first_psn);
  if (!pending.fake) user_.fill(pending.operation, position, packet);
  if (!pending.fake && pending.operation.fenced) stamps_.echo(header);
  if (!reliable()) return;
  header.last = position + packet.count() == pending.operation.packets;
  header.wants_ack = header.last && (pending.operation.urgent || pending.fake);
}

void Sender::transmit(std::uint32_t index, Instant now, Packet& packet) {
  describe(index, packet);
  // The timer has been running for the stream alone.
  if (bytes_in_flight_ == 0 && bytes_streaming_ != 0 && timeouts_ == 0) restart_timer(now);
  Sent& sent = sent_[index];
  sent.streamed = false;
  sent.at = now;
  sent.serial = ++serial_;
  sent.cost = cost_of(packet);
  sent.state = State::in_flight;
  bytes_in_flight_ += sent.cost;
  if (congestion_ != nullptr) pace(congestion_->on_send(packet, sent.cost, now), now);
  if (!reliable()) return;

  // Acks are asked for often enough to keep the window open, and wherever waiting would hurt.
  TransportHeader& header = packet.transport;
  bytes_since_ack_request_ += sent.cost;
  header.wants_ack = header.wants_ack || (header.last && lossy()) || sent.resent ||
                     !has_room(now) || bytes_since_ack_request_ >= window_.size() / 4;
  if (header.wants_ack) bytes_since_ack_request_ = 0;
}

// A packet that left late may be followed that much sooner, by one gap at most.
void Sender::pace(Duration gap, Instant now) {
  next_send_ = std::max(now, next_send_.value_or(now) + gap);
  paused_until_ = now < *next_send_ ? next_send_ : Deadline{};
}

void Sender::on_response(const Packet& packet, Instant now) {
  const TransportHeader& header = packet.transport;
  const bool positive = header.response.succeeded();
  const std::uint32_t next = (header.psn + (positive ? 1 : 0)) & psn_mask;
  if (ahead(next, oldest_psn_) > sent_.size()) return;  // overtaken by a later response

  stamps_.hear(stamp_of(header), now);
  acknowledge(next, now, outcome_of(header.response));
  if (sent_.empty()) return;
  if (header.has_bitmap()) {
    on_bitmap(packet, now);
  } else if (header.response == Response{Response::error, Response::expired}) {
    on_expiry(stamp_of(header), now);
  } else if (header.response == Response{Response::error, Response::sequence}) {
    reduce_window(sent_.front());
    mark_all_lost();
  } else if (!positive) {
    on_refusal(header.response, now);
  } else if (!terms_.keeps_early()) {
    detect_losses();  // the ack of a tail probe shows that the packets behind it were dropped
  }
}

void Sender::acknowledge(std::uint32_t next, Instant now, Response outcome) {
  const std::uint32_t count = ahead(next, oldest_psn_);
  if (count == 0 || count > sent_.size()) return;
  cancelled_packets_ -= std::min(cancelled_packets_, count);
  if (cancelled_packets_ == 0) cancelled_until_.reset();
  stamps_.on_progress();
  const std::uint32_t streaming = bytes_streaming_;
  const Duration taken = now - sent_.front().at;
  for (std::uint32_t i = 0; i < count; ++i) {
    note_arrival(sent_.front(), now);
    sent_.pop_front();
    oldest_psn_ = (oldest_psn_ + 1) & psn_mask;
    const Pending& oldest = operations_.front();
    if (ahead(oldest_psn_, oldest.first_psn) < oldest.operation.packets) continue;

    const Pending done = operations_.pop_front();
    oldest_msn_ = (oldest_msn_ + 1) & psn_mask;
    if (!done.fake) user_.delivered(done.operation, i + 1 == count ? outcome : Response{}, now);
  }
  first_lost_ -= std::min(first_lost_, count);
  finish_arrivals(now);
  if (bytes_streaming_ < streaming) {
    stream_window_.on_delivered(streaming - bytes_streaming_, streaming, taken, round_trip_.least(),
                                profile_.stamp_lifetime() / 8);
  }
}

bool Sender::settle(std::uint32_t msn, Instant now) {
  const Pending* pending = find(msn);
  if (pending == nullptr) return true;
  if (pending == &operations_.back() && unsent_packets_ != 0) return false;
  acknowledge((pending->first_psn + pending->operation.packets) & psn_mask, now);
  return true;
}

void Sender::cancel(std::uint32_t msn) {
  Pending* pending = find(msn);
  if (pending == nullptr || std::exchange(pending->fake, true) || !pending->operation.fenced)
    return;
  cancelled_packets_ = sent_.size();
  cancelled_until_ = in_doubt_until();
}

// It is no longer in flight.
void Sender::release(Sent& sent) {
  (sent.streamed ? bytes_streaming_ : bytes_in_flight_) -= sent.cost;
}

void Sender::note_arrival(Sent& sent, Instant now) {
  if (sent.state == State::received) return;
  if (sent.state == State::lost) {
    --lost_packets_;
  } else {
    release(sent);
  }
  sent.state = State::received;
  has_arrivals_ = true;

  // Only the latest transmission can time an ack: earlier ones may have waited for it.
  if (sent.serial > newest_acknowledged_) {
    newest_acknowledged_ = sent.serial;
    newest_arrival_sent_at_ = sent.resent ? Deadline{} : sent.at;
  }
  // The stream's progress says nothing about datagrams.
  if (sent.streamed) return;
  arrived_bytes_ += sent.cost;
  // An ack that comes this soon after a resend is for the original.
  if (sent.resent && now - sent.at < round_trip_.least()) return;
  newest_arrived_ = std::max(newest_arrived_, sent.serial);
}

void Sender::finish_arrivals(Instant now) {
  if (!std::exchange(has_arrivals_, false)) return;
  window_.on_delivered(std::exchange(arrived_bytes_, 0));
  if (newest_arrival_sent_at_) {
    round_trip_.sample(now - *newest_arrival_sent_at_);
    stamps_.on_round_trip(now - *newest_arrival_sent_at_);
    spoiled_samples_ = 0;
    if (terms_.window_per_us != 0) {
      const Duration trip = std::min<Duration>(round_trip_.least(), 100ms);
      window_.set_ceiling(terms_.window + trip / 1us * terms_.window_per_us);
    }
  }
  newest_arrival_sent_at_.reset();
  last_progress_ = now;
  timeouts_ = 0;
  probed_at_ = sent_.empty() ? 0 : probed_at_;
  restart_timer(now);
}

// Bit 0 stands for the last acknowledged packet, so bit i + 1 is sent_[i].
void Sender::on_bitmap(const Packet& packet, Instant now) {
  const ByteView bitmap = packet.payload.view();
  for (std::uint32_t bit = 1; bit < 8 * bitmap.size() && bit <= sent_.size(); ++bit) {
    if ((std::to_integer<unsigned>(bitmap[bit / 8]) >> (bit % 8) & 1U) != 0) {
      note_arrival(sent_[bit - 1], now);
    }
  }
  finish_arrivals(now);
  if (terms_.fast_retransmit) detect_losses();
}

void Sender::detect_losses() {
  for (std::uint32_t i = 0; i < sent_.size(); ++i) {
    const Sent& sent = sent_[i];
    if (sent.state != State::in_flight || sent.streamed) continue;
    const bool before_answered_probe = sent.serial < probed_at_ && probed_at_ <= newest_arrived_;
    if (sent.serial + reorder_allowance <= newest_arrived_ || before_answered_probe) {
      reduce_window(sent);
      mark_lost(i);
      may_exceed_window_ = true;
    } else if (!sent.resent) {
      return;  // every later packet was sent later still
    }
  }
}

// The receiver stops at a refused packet, so that no later ack can pass for its success. A fake
// packet in its place tells it that the refusal has been heard.
void Sender::on_refusal(Response response, Instant now) {
  Pending& refused = operations_.front();
  if (std::exchange(refused.refused, true)) return;
  const bool cancelled = std::exchange(refused.fake, true);
  if (terms_.keeps_early()) {
    mark_lost(0);
    // It has had no room for these.
    resend_streamed(max_datagrams());
  } else {
    mark_all_lost();
  }
  may_exceed_window_ = true;
  last_progress_ = now;
  if (!cancelled) user_.delivered(refused.operation, response, now);
}

// Even packets that a bitmap has shown go again, since they expire while they wait. The reports for
// one window come together, and so bring the same stamp.
void Sender::on_expiry(std::uint16_t stamp, Instant now) {
  if (std::exchange(resent_for_, stamp) == stamp) return;
  if (stamps_.on_refusal(now)) last_progress_ = now;
  if (sent_.size() > 1) reduce_window(sent_.front());
  // The path has slowed, and all that the stream holds would cross it only to be dropped.
  if (bytes_streaming_ > stream_window_.size() + max_train_size) give_up_stream(now);
  for (std::uint32_t i = 0; i < sent_.size(); ++i) mark_lost(i);
}

void Sender::mark_lost(std::uint32_t index) {
  Sent& sent = sent_[index];
  if (sent.state == State::lost) return;
  if (sent.state == State::in_flight) release(sent);
  sent.state = State::lost;
  ++lost_packets_;
  first_lost_ = std::min(first_lost_, index);
}

// The oldest goes again even if a bitmap showed it: it may since have been refused.
void Sender::mark_all_lost() {
  for (std::uint32_t i = 0; i < sent_.size(); ++i) {
    if (sent_[i].state == State::in_flight ? !sent_[i].streamed : i == 0) mark_lost(i);
  }
}

// Once for all the losses of one window.
void Sender::reduce_window(const Sent& lost) {
  lossy_until_ = serial_ + lossy_span;
  if (lost.serial <= reduced_at_) return;
  reduced_at_ = serial_;
  window_.on_loss();
  ++counters_.window_reductions;
}

Duration Sender::overdue(Duration slack, std::uint32_t doublings) const {
  const Duration ceiling = profile_.retry_interval();
  Duration wait = round_trip_.overdue(slack);
  for (std::uint32_t i = 0; i < doublings && wait < ceiling; ++i) wait *= 2;
  return std::min(wait, ceiling);
}

// A lost tail or ack leaves nothing to trigger recovery. Where loss has been seen, one packet is
// therefore resent as soon as the ack is overdue, well before the timeout proper.
void Sender::restart_timer(Instant now) {
  tail_probe_next_ = lossy() && terms_.fast_retransmit && timeouts_ == 0;
  const Duration slack = tail_probe_next_ ? terms_.min_rto / 128 : terms_.min_rto;
  // A resent packet measures nothing, so a timer that is too short would stay too short (Karn).
  timer_ = now + overdue(slack, spoiled_samples_ / spoiled_per_doubling);
}

void Sender::tick(Instant now) {
  if (is_due(paused_until_, now)) paused_until_.reset();
  if (!is_due(resend_at(), now) || (bytes_streaming_ != 0 && waits_for_stream(now))) return;
  may_exceed_window_ = true;
  if (timeouts_ == 0 && !sent_.back().resent) ++spoiled_samples_;
  if (std::exchange(tail_probe_next_, false)) {
    // A receiver that drops early packets would drop any but the oldest.
    std::uint32_t probe = terms_.keeps_early() ? sent_.size() - 1 : 0;
    while (probe > 0 && (sent_[probe].state == State::received || sent_[probe].streamed)) --probe;
    mark_lost(probe);
    probed_at_ = serial_ + 1;
    timer_ = now + overdue(terms_.min_rto / 8);
    return;
  }

  ++counters_.timeouts;
  lossy_until_ = serial_ + lossy_span;
  if (timeouts_ == 0) {
    window_.on_timeout();
    reduced_at_ = serial_;
    ++counters_.window_reductions;
  }
  mark_all_lost();
  ++timeouts_;
  timer_ =
      earliest(now + overdue(terms_.min_rto / 2, timeouts_), last_progress_ + profile_.timeout);
}

void Sender::resume(Instant now) {
  if (resend_at()) timer_ = resumed_at_ = last_progress_ = now;
}

}  // namespace softub
