#pragma once

#include "protocol/transaction/send_queue.hpp"

namespace softub {

// The requests that one send queue has in progress toward one peer: it cuts them into segments,
// matches answers to those, and sends refused ones again. It exists only while it has work or a
// sequence context, so state never grows with Jetties times peers.
class Lane {
 public:
  static constexpr std::uint32_t max_segments = 4096;

  // Readies a new or emptied lane.
  void assign(SendQueue& owner, std::uint16_t first_tassn) {
    queue = &owner;
    first_tassn_ = first_tassn;
    context_denied_ = false;
    watched_since_.reset();
  }

  void add(Request& request) { waiting_.push_back(&request); }
  // Makes the next segment, if ordering allows one now.
  bool issue(Path& path, std::uint32_t msn, Operation& operation);

  // A packet of a TAACK or of a read or atomic response. False if it answers nothing.
  bool on_response(const Packet& packet, bool placed, Instant now);
  bool place_early(const Packet& packet);
  void answer(std::uint16_t tassn, Response response, Instant now);

  void tick(Instant now);
  Deadline deadline() const { return resend_at_; }
  // For how long calls of this have found the same segment unanswered.
  Duration waited(Instant now);
  bool has_work() const { return !waiting_.empty() || !segments_.empty(); }
  bool can_issue() const { return !waiting_.empty() || refused_ != 0; }
  std::optional<std::uint16_t> context() const { return context_; }

  // Forgets every request, and returns them in posting order.
  std::vector<Request*> drain();

  SendQueue* queue = nullptr;
  // Which of its peer's lists and counts the lane is in.
  bool listed = false;
  bool busy = false;
  bool backing_off = false;

 private:
  enum class State : std::uint8_t { sent, refused, answered };
  struct Segment {
    Request* request = nullptr;
    Path* path = nullptr;
    std::uint64_t offset = 0;
    std::uint32_t length = 0;
    std::uint32_t received = 0;
    std::uint32_t msn = 0;
    std::uint32_t not_ready = 0;
    // The first failure among the packets of a read response.
    Response failure;
    State state = State::sent;
    bool resent = false;
    bool final = false;
    bool answered_by_ack = false;
    // Given up, but the target's ordering waits for it: a Write of no bytes takes its place.
    bool placeholder = false;
  };

  bool asks_for_context() const;
  bool may_start(const Request& request) const;
  bool must_hold_final(const Request& request) const;
  bool cut_segment(const Path& path);
  std::optional<std::uint32_t> next_resend() const;
  void describe(std::uint32_t index, const Path& path, Operation& operation) const;
  Segment* find(std::uint16_t tassn);
  std::optional<std::uint64_t> position_of(const Packet& packet, const Segment& segment) const;
  bool refuse(Segment& segment, Response response, Instant now);
  void finish(Segment& segment, Instant now);

  Fifo<Request*> waiting_;
  // segments_[i] has TASSN first_tassn_ + i. The first is never answered.
  Fifo<Segment> segments_;
  std::uint16_t first_tassn_ = 0;
  std::uint32_t refused_ = 0;
  // From a refusal until every segment is answered, new ones wait. The target may have refused
  // any of those, and the answers that say so can come late.
  bool recovering_ = false;
  std::uint32_t long_reads_ = 0;
  Deadline resend_at_;
  Deadline watched_since_;
  // Since when the target has had no receive. Messages that queue up behind one share its wait.
  Deadline unready_since_;
  std::optional<std::uint16_t> context_;
  bool context_denied_ = false;
};

}  // namespace softub
