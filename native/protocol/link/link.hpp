#pragma once

#include "protocol/base/counters.hpp"
#include "protocol/link/credits.hpp"
#include "protocol/link/lmsm.hpp"
#include "protocol/link/retry.hpp"

namespace softub {

enum class FlowControl : std::uint8_t { none, credits, shared, pfc };

// A simulation's own figures, in cells, for links that start out trained.
struct CreditTerms {
  std::uint32_t initial = 0;
  std::uint32_t pooled = 0;
  std::uint32_t data_grain = 0;
  std::uint32_t control_grain = 0;
  std::uint32_t threshold = 0;
  std::uint32_t largest_packet = 0;
  std::uint32_t capacity = 0;
};

// Both ends of a link must have the same flow control, and both or neither must retry.
struct LinkOptions {
  FlowControl flow_control = FlowControl::credits;
  // The bytes that the receiver holds for each lane, and the share that it offers as credit.
  std::uint32_t buffer = 256 << 10;
  double credit_share = 0.8;
  std::uint32_t mtu = 4096;
  std::optional<CreditTerms> credit_terms;
  // Under PFC, the cells held at which a lane is paused, and those at which it resumes.
  std::uint32_t pause_at = 0;
  std::uint32_t resume_at = 0;
  // In flits. It is 0 on a link that damages nothing, which then keeps no copies.
  std::uint32_t retry_depth = 0;
  Duration retry_timeout = 1us;
  // Set where the far end can vanish unnoticed: the silence after which the link is down.
  std::optional<Duration> max_silence;
};

// One end of a link: it trains, agrees on parameters, and then carries packets without loss.
class Link {
 public:
  enum class State : std::uint8_t { disabled, param_init, credit_init, normal };
  struct End {
    Guid guid;
    std::uint16_t port = 0;
  };

  // The part that every packet touches.
  static constexpr std::size_t hot_size = 5 * cache_line;

  Link(FramePool& pool, const LinkOptions& options, PortCounters& counters, End self,
       std::uint32_t first_attempt);

  // The cable has been plugged in, or pulled.
  void start(Instant now);
  void stop();
  // Comes up in no time. The far end must do the same.
  void assume_up(const End& far);

  // Returns the frame if it is a packet for the node, which must release() it later.
  FramePtr receive(FramePtr frame, Instant now);
  // Something that the far end sent has not arrived.
  void on_damage();
  // The packet has left the receive buffer.
  void release(const Frame& frame);

  LaneSet open_lanes() const { return counts_credit() ? credits_.open() : ~paused_; }
  void pay(const Frame& frame) {
    if (counts_credit()) credits_.pay(frame.packet.link.vl, cells_of(frame.flits));
  }
  // Whether it has something of its own to send.
  bool has_control() const;
  // The next frame for the wire: its own, or else one of `packets`, which have been paid for.
  FramePtr pull(FrameQueue& packets, Instant now);

  void tick(Instant now);
  bool has_timers() const { return watches_silence_ || retry_; }
  Deadline deadline() const;

  bool up() const { return state_ == State::normal; }
  State state() const { return state_; }
  Lmsm::State training() const { return lmsm_.state(); }
  // Rises each time the link goes down.
  std::uint32_t epoch() const { return epoch_; }
  const End& neighbour() const { return neighbour_; }
  // In cells, for each lane.
  std::uint32_t granted() const { return granted_; }

 private:
  struct Retry {
    RetryBuffer buffer;
    RetryRequester requester;
  };

  bool counts_credit() const {
    return flow_control_ == FlowControl::credits || flow_control_ == FlowControl::shared;
  }
  bool owes_credit_ack() const;
  bool has_room(std::uint32_t flits) const {
    return !retry_ || retry_->buffer.free_flits() >= flits;
  }
  void disable();
  void train_again();
  void on_signal(const Lmsm::Signal& signal);
  FramePtr on_packet(FramePtr frame);
  void on_block(const ControlBlock& block, std::uint32_t flits);
  void start_retry();
  void agree(const ControlBlock& init);
  void on_init(const ControlBlock& block);
  void come_up();
  void update_pause(std::uint8_t vl);
  void on_credit_ack(const ControlBlock& block);
  void acknowledge(std::uint32_t flits);
  ControlBlock own_init() const;
  FramePtr frame_of(const ControlBlock& block);
  FramePtr pull_retry(Instant now);
  FramePtr pull_new(FrameQueue& packets);

  // What every packet touches comes first.
  const FlowControl flow_control_;
  const bool watches_silence_;
  State state_ = State::disabled;
  // PFC: the lanes that the far end has paused, those that this end wants paused, and as last told.
  LaneSet paused_ = 0;
  LaneSet pausing_ = 0;
  LaneSet announced_ = 0;
  std::uint32_t epoch_ = 0;
  // In cells: what this end can hold for a lane.
  const std::uint32_t capacity_;
  Lmsm lmsm_;
  FrameQueue blocks_;
  std::unique_ptr<Retry> retry_;
  PortCounters& counters_;
  Credits credits_;
  Debts debts_;
  // The cells in the receive buffer, by lane, or all under lane 0 if the lanes share it.
  std::array<std::uint32_t, virtual_lanes> held_{};

  FramePool& pool_;
  const LinkOptions options_;
  const End self_;
  End neighbour_;
  // In cells: the largest packet, and what this end offers each lane.
  const std::uint32_t largest_;
  const std::uint32_t offer_;
  std::uint32_t grain_ = 1;
  std::uint32_t granted_ = 0;
  bool pools_credit_ = false;
  Instant last_heard_;
  Instant next_signal_;
};

}  // namespace softub
