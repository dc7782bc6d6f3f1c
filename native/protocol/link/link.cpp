#include "protocol/link/link.hpp"

#include "protocol/packet/codec.hpp"

namespace softub {
namespace {

constexpr std::uint32_t max_offer = 65535 / virtual_lanes;
// Credit goes back in a block of its own once this part of a lane's is owed.
constexpr std::uint32_t owed_part = 8;
// A retry set is one Retry_Idle and 32 copies of its block.
constexpr std::uint32_t retry_set_flits = 33;
// Packets leave this much of the retry buffer to Crd_Acks, without which it would never drain.
constexpr std::uint32_t reserved_flits = 512;
constexpr std::uint32_t signals_per_silence = 8;
// A lost tail shows only when something follows it.
constexpr Duration signal_after_packets = 2ms;

std::uint32_t largest_cells(const LinkOptions& options) {
  if (options.credit_terms) return options.credit_terms->largest_packet;
  const std::uint32_t payload = std::max(options.mtu, max_management_size);
  return cells_of(flits_of(max_frame_size - max_mtu + payload));
}

std::uint32_t offered_cells(const LinkOptions& options) {
  if (options.credit_terms) return options.credit_terms->initial;
  const auto share = static_cast<std::uint32_t>(options.buffer * options.credit_share / cell_size);
  return std::clamp(share, 2 * largest_cells(options), max_offer);
}

}  // namespace

Link::Link(FramePool& pool, const LinkOptions& options, PortCounters& counters, End self,
           std::uint32_t first_attempt)
    : flow_control_(options.flow_control),
      watches_silence_(options.max_silence),
      capacity_(options.credit_terms
                    ? options.credit_terms->capacity
                    : std::max(options.buffer / cell_size, offered_cells(options))),
      lmsm_(first_attempt),
      counters_(counters),
      pool_(pool),
      options_(options),
      self_(self),
      largest_(largest_cells(options)),
      offer_(offered_cells(options)) {}

void Link::start(Instant now) {
  if (lmsm_.state() != Lmsm::State::idle) return;
  last_heard_ = next_signal_ = now;
  train_again();
}

void Link::stop() {
  disable();
  lmsm_.restart(Lmsm::State::idle);
}

[[gnu::noinline]] void Link::train_again() {
  disable();
  lmsm_.restart(Lmsm::State::probe);
}

void Link::disable() {
  if (state_ == State::disabled) return;
  if (up()) ++counters_.link_downs;
  state_ = State::disabled;
  ++epoch_;
  neighbour_ = {};
  granted_ = 0;
  blocks_.clear();
  retry_.reset();
  debts_ = {};
  held_ = {};
  paused_ = pausing_ = announced_ = 0;
}

void Link::assume_up(const End& far) {
  lmsm_.assume_active();
  neighbour_ = far;
  start_retry();
  agree(own_init());
  const std::uint32_t cells = options_.credit_terms ? offer_ : offer_ / grain_ * grain_;
  for (std::uint32_t vl = 0; vl < virtual_lanes; ++vl) credits_.add(vl, cells);
  come_up();
}

void Link::start_retry() {
  if (options_.retry_depth == 0) return;
  retry_ = std::make_unique<Retry>(
      Retry{RetryBuffer(options_.retry_depth), RetryRequester(options_.retry_timeout)});
}

FramePtr Link::receive(FramePtr frame, Instant now) {
  if (watches_silence_) last_heard_ = now;
  if (frame->kind == Frame::Kind::training) {
    if (const auto signal = Lmsm::Signal::decode(frame->bytes)) on_signal(*signal);
  } else if (state_ == State::disabled) {
    counters_.dropped += frame->needs_credit() ? 1 : 0;
  } else if (frame->needs_credit() && !frame->damaged) {
    return on_packet(std::move(frame));
  } else if (const auto block =
                 frame->damaged ? std::nullopt : ControlBlock::decode(frame->bytes)) {
    on_block(*block, frame->flits);
  } else {
    on_damage();
  }
  return {};
}

void Link::on_damage() {
  if (retry_ && retry_->requester.on_damage()) ++counters_.link_retries;
}

[[gnu::noinline]] void Link::on_signal(const Lmsm::Signal& signal) {
  lmsm_.receive(signal);
  if (lmsm_.state() != Lmsm::State::active) disable();
  if (lmsm_.state() != Lmsm::State::active || state_ != State::disabled) return;

  state_ = State::param_init;
  start_retry();
  // The opening handshake fetches whatever came while this end was still training.
  if (retry_) retry_->requester.on_damage();
  blocks_.push(frame_of(own_init()));
  blocks_.push(frame_of({.kind = ControlBlock::neighbour, .port = self_.port, .guid = self_.guid}));
}

ControlBlock Link::own_init() const {
  // The grains in which one Crd_Ack can return all that makes it due.
  const std::uint32_t least = std::bit_ceil(offer_ / owed_part / ControlBlock::max_grains + 1);
  return {.kind = ControlBlock::init,
          .shares_buffer = flow_control_ == FlowControl::shared,
          .lanes = all_lanes,
          .retry_depth = static_cast<std::uint16_t>(options_.retry_depth),
          .credit_grains = static_cast<std::uint8_t>(~(least - 1))};
}

[[gnu::noinline]] void Link::on_block(const ControlBlock& block, std::uint32_t flits) {
  if (retry_ && block.kept_for_retry()) {
    if (!retry_->requester.accepts()) return;
    retry_->requester.count(flits);
  }
  switch (block.kind) {
    case ControlBlock::retry_request:
      if (retry_ && !retry_->buffer.rewind(block)) train_again();
      break;
    case ControlBlock::retry_ack:
      if (retry_) retry_->requester.on_answer(block);
      break;
    case ControlBlock::init:
      if (state_ == State::param_init) on_init(block);
      break;
    case ControlBlock::neighbour:
      neighbour_ = {block.guid, block.port};
      break;
    case ControlBlock::credit_ack:
      on_credit_ack(block);
      break;
  }
}

void Link::agree(const ControlBlock& init) {
  const std::optional<CreditTerms>& given = options_.credit_terms;
  const std::uint8_t common = init.credit_grains & own_init().credit_grains;
  grain_ = given ? given->control_grain : common != 0 ? 1U << std::countr_zero(common) : 1;
  pools_credit_ = init.shares_buffer;
  if (retry_ && init.retry_depth != 0) retry_->requester.far_depth = init.retry_depth;
  credits_ = Credits(largest_);
  debts_ = Debts(std::max(given ? given->threshold : offer_ / owed_part, grain_),
                 given ? given->data_grain : data_credit_grain);
}

void Link::come_up() {
  state_ = State::normal;
  granted_ = credits_.available(0);
  if (!pools_credit_) return;
  if (options_.credit_terms) {
    credits_.share(granted_, options_.credit_terms->pooled);
  } else {
    // What stays with a lane must outlast the credit that the far end may be sitting on.
    credits_.share(granted_ / owed_part + grain_ + 2 * largest_, 0);
  }
}

void Link::on_init(const ControlBlock& block) {
  agree(block);
  state_ = State::credit_init;
  std::uint32_t left = counts_credit() ? offer_ / grain_ : 0;
  do {
    const std::uint32_t grains = std::min(left, ControlBlock::max_grains);
    left -= grains;
    ControlBlock grant{.initial = true, .last_initial = left == 0};
    grant.grains.fill(grains);
    blocks_.push(frame_of(grant));
  } while (left != 0);
}

void Link::on_credit_ack(const ControlBlock& block) {
  // UB has no pause frame, so under PFC a Crd_Ack's counts say which lanes are paused.
  paused_ = 0;
  for (std::uint32_t vl = 0; vl < virtual_lanes; ++vl) {
    if (block.grains[vl] == 0) continue;
    paused_ |= lane_bit(vl);
    if (counts_credit()) credits_.add(vl, block.grains[vl] * grain_);
  }
  if (block.last_initial && state_ == State::credit_init) come_up();
  acknowledge(block.acked_flits);
}

void Link::acknowledge(std::uint32_t flits) {
  if (retry_ && !retry_->buffer.acknowledge(flits)) train_again();
}

FramePtr Link::on_packet(FramePtr frame) {
  if (retry_) {
    if (!retry_->requester.accepts()) return {};
    retry_->requester.count(frame->flits);
  }
  const LinkHeader& header = frame->packet.link;
  if (header.credit) credits_.add(header.credit_vl, debts_.data_grain());
  if (header.ack) acknowledge(data_ack_grain);
  if (!up()) return {};

  const bool shared = flow_control_ == FlowControl::shared;
  std::uint32_t& held = held_[shared ? 0 : header.vl];
  if (held + cells_of(frame->flits) > capacity_ * (shared ? virtual_lanes : 1)) {
    ++counters_.dropped;
    return {};
  }
  held += cells_of(frame->flits);
  update_pause(header.vl);
  frame->in_vl = header.vl;
  frame->epoch = epoch_;
  ++counters_.packets_received;
  counters_.bytes_received += frame->size;
  return frame;
}

void Link::release(const Frame& frame) {
  if (frame.epoch != epoch_) return;
  held_[flow_control_ == FlowControl::shared ? 0 : frame.in_vl] -= cells_of(frame.flits);
  if (counts_credit()) debts_.add(frame.in_vl, cells_of(frame.flits));
  update_pause(frame.in_vl);
}

void Link::update_pause(std::uint8_t vl) {
  if (flow_control_ != FlowControl::pfc) return;
  if (held_[vl] >= options_.pause_at) pausing_ |= lane_bit(vl);
  if (held_[vl] <= options_.resume_at) pausing_ &= ~lane_bit(vl);
}

bool Link::owes_credit_ack() const {
  return debts_.pressing() || pausing_ != announced_ || (retry_ && retry_->requester.owes_acks());
}

bool Link::has_control() const {
  return lmsm_.has_signal() || !blocks_.empty() || owes_credit_ack() ||
         (retry_ && (retry_->buffer.replaying() || retry_->requester.has_request()));
}

[[gnu::noinline]] FramePtr Link::frame_of(const ControlBlock& block) {
  FramePtr frame = pool_.make(Frame::Kind::control);
  block.encode(frame->bytes);
  frame->flits = block.kept_for_retry() ? frame->bytes.size() / flit_size : retry_set_flits;
  frame->size = frame->flits * flit_size;
  return frame;
}

FramePtr Link::pull(FrameQueue& packets, Instant now) {
  if (retry_ && retry_->requester.has_failed()) train_again();
  if (lmsm_.has_signal()) {
    FramePtr frame = pool_.make(Frame::Kind::training);
    frame->keep(lmsm_.take_signal().encode());
    frame->size = flit_size;
    if (watches_silence_) next_signal_ = now + *options_.max_silence / signals_per_silence;
    return frame;
  }

  FramePtr frame = retry_ ? pull_retry(now) : nullptr;
  if (!frame) {
    frame = pull_new(packets);
    if (frame && retry_) retry_->buffer.store(*frame);
  }
  if (frame && watches_silence_) next_signal_ = now + signal_after_packets;
  return frame;
}

[[gnu::noinline]] FramePtr Link::pull_retry(Instant now) {
  if (const auto answer = retry_->buffer.take_answer()) return frame_of(*answer);
  if (retry_->requester.has_request()) return frame_of(retry_->requester.take_request(now));
  return retry_->buffer.replay();
}

FramePtr Link::pull_new(FrameQueue& packets) {
  if (!blocks_.empty()) return has_room(blocks_.front()->flits) ? blocks_.pop() : nullptr;
  if (owes_credit_ack() && has_room(2)) {
    ControlBlock block;
    debts_.repay(block, grain_);
    announced_ = pausing_;
    for (std::uint32_t vl = 0; vl < virtual_lanes; ++vl) block.grains[vl] |= pausing_ >> vl & 1;
    if (retry_) block.acked_flits = retry_->requester.take_acks(1, UINT16_MAX);
    ++counters_.credit_blocks;
    return frame_of(block);
  }
  if (!up() || packets.empty() || !has_room(packets.front()->flits + reserved_flits)) return {};

  FramePtr frame = packets.pop();
  LinkHeader& header = frame->packet.link;
  debts_.repay(header);
  header.ack = retry_ && retry_->requester.take_acks(data_ack_grain, data_ack_grain) != 0;
  ++counters_.packets_sent;
  counters_.bytes_sent += frame->size;
  return frame;
}

void Link::tick(Instant now) {
  if (retry_) retry_->requester.tick(now);
  if (!watches_silence_ || lmsm_.state() == Lmsm::State::idle) return;
  if (lmsm_.state() != Lmsm::State::probe && now - last_heard_ >= *options_.max_silence) {
    train_again();
  }
  if (next_signal_ <= now) {
    lmsm_.announce();
    next_signal_ = now + *options_.max_silence / signals_per_silence;
  }
}

Deadline Link::deadline() const {
  const bool signals = watches_silence_ && lmsm_.state() != Lmsm::State::idle;
  return earliest(retry_ ? retry_->requester.deadline() : Deadline{},
                  signals ? Deadline(next_signal_) : Deadline{});
}

}  // namespace softub
