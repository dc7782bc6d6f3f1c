#include "protocol/transaction/lane.hpp"

#include <algorithm>

#include "protocol/packet/lines.hpp"
#include "protocol/peer.hpp"
#include "protocol/transaction/reductions.hpp"

namespace softub {
namespace {

constexpr std::uint8_t max_timer_code = 19;

bool is_sliced(Opcode op) { return op == Opcode::read || (is_write(op) && !is_masked(op)); }

bool is_long_read(const Request& request) {
  return request.header.opcode == Opcode::read && request.header.order != Order::none &&
         request.length > snapshot_size;
}

bool is_bar(Response response) { return response == Response{Response::error, Response::barred}; }

Status status_of(Response response) {
  if (response.succeeded()) return Status::success;
  if (response.asks_for_resend()) return Status::receiver_not_ready;
  if (response == Response{Response::error, Response::aborted} || is_bar(response)) {
    return Status::access_denied;
  }
  if (response == Response{Response::error, Response::unsupported}) {
    return Status::remote_unsupported;
  }
  if (response == Response{Response::error, Response::poisoned}) return Status::remote_poison;
  return Status::remote_operation;
}

// Of a response to `length` bytes at `offset` of a request. TP bypass answers with a whole line.
Payload wanted(const Packet& packet, const Request& request, std::uint64_t offset,
               std::uint32_t length) {
  const Payload whole = packet.payload;
  if (packet.transport.mode != Transport::bypass || length >= line_size ||
      whole.size != line_size || request.header.opcode != Opcode::read) {
    return whole;
  }
  const std::uint32_t first = (request.header.address + offset) % line_size;
  return {whole.data != nullptr ? whole.data + first : nullptr, length};
}

void fail(Request& request, Status status) {
  if (request.status == Status::success) request.status = status;
}

void take_response(Request& request, std::uint64_t position, Payload payload) {
  if (request.header.element == 0) {
    if (!request.peer->context.scatter(request.local, position, payload)) {
      fail(request, Status::local_access);
    }
    return;
  }
  const Reduction reduction = Reduction::of(request.header);
  if (!reduction.fits(payload.size)) return fail(request, Status::response_length);
  reduction.apply(request.local, position, payload);
}

}  // namespace

bool Lane::issue(Path& path, std::uint32_t msn, Operation& operation) {
  std::optional<std::uint32_t> index;
  if (recovering_) {
    index = next_resend();
    if (index) --refused_;
  } else if (cut_segment(path)) {
    index = segments_.size() - 1;
  }
  if (!index) return false;

  Segment& segment = segments_[*index];
  segment.state = State::sent;
  segment.path = &path;
  segment.msn = msn;
  describe(*index, path, operation);
  segment.answered_by_ack = path.ack_answers(operation.header);
  return true;
}

// After a refusal the target's order can no longer be relied on, so an SO goes only when it is
// the oldest, as in ROI.
std::optional<std::uint32_t> Lane::next_resend() const {
  if (refused_ == 0 || resend_at_) return {};
  std::uint32_t index = 0;
  while (segments_[index].state != State::refused) ++index;
  const Request& request = *segments_[index].request;
  if (index != 0 && request.header.order == Order::strong) return {};
  return index;
}

bool Lane::asks_for_context() const {
  return queue->mode == Mode::rot && !context_ && !context_denied_;
}

bool Lane::may_start(const Request& request) const {
  if (request.header.order != Order::strong || segments_.empty()) return true;
  if (context_denied_) return false;
  // A resent read response is read from memory again, so it could show what comes after it.
  return long_reads_ == 0 || request.header.opcode == Opcode::read;
}

// The final segment takes effect last: it has the last byte, and any immediate or notify data.
bool Lane::must_hold_final(const Request& request) const {
  const Opcode op = request.header.opcode;
  if (request.unanswered == 0 || op == Opcode::read || context_) return false;
  const Peer& peer = *request.peer;
  if (queue->mode == Mode::rol || !peer.context.profile.last_byte_last) return false;
  return op != Opcode::write || peer.paths.size() > 1 || peer.transport != Transport::rtp;
}

bool Lane::cut_segment(const Path& path) {
  if (waiting_.empty() || segments_.size() >= max_segments) return false;
  if (asks_for_context() && !segments_.empty()) return false;

  Request& request = *waiting_.front();
  const std::uint64_t left = request.length - request.issued;
  std::uint32_t size = path.segment_size();
  if (path.peer.transport == Transport::bypass && !path.peer.context.profile.any_length) {
    size = compact_piece(request.header.address + request.issued, left, size);
  }
  const bool final = !is_sliced(request.header.opcode) || left <= size;
  if (!request.started && !may_start(request)) return false;
  if (final && must_hold_final(request)) return false;

  if (!request.started) {
    request.started = true;
    // With nothing before it an SO has nothing to wait for, and as an RO it may be placed early.
    const bool satisfied = segments_.empty() || queue->mode == Mode::roi;
    request.order_on_wire =
        std::min(request.header.order, satisfied ? Order::relaxed : Order::strong);
    if (is_long_read(request)) ++long_reads_;
  }
  Segment& segment = segments_.blank_next();
  segments_.keep_next();
  segment.request = &request;
  segment.offset = request.issued;
  segment.length = final ? left : size;
  segment.final = final;
  request.issued += segment.length;
  ++request.unanswered;
  ++path.peer.segments_issued;
  if (final) {
    request.fully_issued = true;
    waiting_.pop_front();
  }
  return true;
}

void Lane::describe(std::uint32_t index, const Path& path, Operation& operation) const {
  const Segment& segment = segments_[index];
  const Request& request = *segment.request;
  TransactionHeader& header = operation.header;
  header = request.header;
  header.order = request.order_on_wire;
  header.tassn = first_tassn_ + index;
  header.retry = segment.resent;
  header.no_taack = queue->mode == Mode::uno && path.peer.transport == Transport::ctp;
  header.requester = context_                   ? Requester::context
                     : queue->mode == Mode::rol ? Requester::rol_queue
                                                : Requester::queue;
  header.requester_id = context_ ? *context_ : queue->id;
  header.wants_context = asks_for_context();
  header.address += segment.offset;
  header.length = segment.placeholder ? 0 : segment.length;
  header.offset_kib = segment.offset / 1024 & psn_mask;
  header.message_length = request.length;
  const bool has_extra = has_immediate(header.opcode) || has_notify(header.opcode);
  if (segment.placeholder || (has_extra && !segment.final)) header.opcode = Opcode::write;
  if (context_ && segment.final && segment.offset != 0 && is_write(header.opcode)) {
    header.order = Order::strong;
  }

  const Opcode op = header.opcode;
  operation.request = &request;
  operation.offset = segment.offset;
  operation.urgent = segment.final && path.ack_answers(header);
  operation.fenced = request.has_effect();
  if (is_atomic(op) || is_masked(op)) {
    operation.size = request.own.size();
  } else if (is_write(op) || is_send(op)) {
    operation.size = header.length;
    operation.packets = path.packets_for(header.length);
  }
}

Lane::Segment* Lane::find(std::uint16_t tassn) {
  const std::uint16_t index = tassn - first_tassn_;
  if (index >= segments_.size() || segments_[index].state != State::sent) return nullptr;
  return &segments_[index];
}

// Where in the request's buffers the payload of a response belongs, if it fits its segment.
std::optional<std::uint64_t> Lane::position_of(const Packet& packet, const Segment& segment) const {
  const Opcode asked = segment.request->header.opcode;
  const Opcode expected = asked == Opcode::read ? Opcode::read_response : Opcode::atomic_response;
  if (!fetches(asked) || packet.transaction.opcode != expected) return {};
  const std::uint64_t within =
      asked == Opcode::read
          ? std::uint64_t{ahead(packet.transaction.offset_kib, segment.offset / 1024)} * 1024
          : 0;
  const std::uint64_t end =
      within + wanted(packet, *segment.request, segment.offset, segment.length).size;
  if (end > segment.length || segment.offset + end > segment.request->local.size()) return {};
  return segment.offset + within;
}

bool Lane::place_early(const Packet& packet) {
  const TransactionHeader& header = packet.transaction;
  if (header.opcode != Opcode::read_response || header.grants_context) return false;
  const Segment* segment = find(header.tassn);
  // Placing an SO read's data early could let an earlier read overwrite it.
  if (segment == nullptr || segment->request->order_on_wire == Order::strong) return false;
  if (segment->request->header.element != 0) return false;
  const auto position = position_of(packet, *segment);
  if (position) take_response(*segment->request, *position, packet.payload);
  return position.has_value();
}

bool Lane::on_response(const Packet& packet, bool placed, Instant now) {
  const TransactionHeader& header = packet.transaction;
  // A grant has the SCID where the TASSN would be. Its request was the only one in flight.
  const bool granted = header.grants_context && asks_for_context();
  const std::uint16_t tassn = granted ? first_tassn_ : header.tassn;
  const bool aggregated = header.opcode == Opcode::taack && header.response.succeeded();
  const std::uint16_t count = 1 + (aggregated ? header.response.info : 0);

  for (std::uint16_t next = tassn; next != std::uint16_t(tassn + count); ++next) {
    const Segment* sent = find(next);
    if (sent == nullptr || sent->answered_by_ack) return false;
    if (!sent->path->channel->sender.settle(sent->msn, now)) return false;
    // Settling completes earlier segments, which can move this one.
    Segment* segment = find(next);
    Request& request = *segment->request;

    if (!header.response.succeeded()) {
      if (segment->failure.succeeded()) segment->failure = header.response;
    } else if (header.poison) {
      fail(request, Status::remote_poison);
    } else if (const auto position = position_of(packet, *segment)) {
      const Payload payload = wanted(packet, request, segment->offset, segment->length);
      if (!placed) take_response(request, *position, payload);
      segment->received += payload.size;
    }
    if (!packet.ends_operation()) return true;

    const Opcode asked = request.header.opcode;
    if (fetches(asked) && asked != Opcode::atomic_store && !segment->placeholder &&
        segment->failure.succeeded() && segment->received != segment->length) {
      fail(request, Status::response_length);
    }
    if (granted) context_ = header.tassn;
    answer(next, segment->failure, now);
  }
  return true;
}

void Lane::answer(std::uint16_t tassn, Response response, Instant now) {
  Segment* segment = find(tassn);
  if (segment == nullptr) return;
  if (segment == &segments_.front()) watched_since_.reset();
  if (response.asks_for_resend() && refuse(*segment, response, now)) return;
  context_denied_ = queue->mode == Mode::rot && !context_;
  if (is_bar(response)) segment->request->loss = Loss::barred;
  fail(*segment->request, status_of(response));
  finish(*segment, now);
}

// Schedules a resend. False if there is to be none.
bool Lane::refuse(Segment& segment, Response response, Instant now) {
  if (response.status == Response::not_ready) {
    ++segment.not_ready;
    const Instant since = unready_since_.emplace(unready_since_.value_or(now));
    const bool exhausted = queue->rnr_timeout ? now - since >= *queue->rnr_timeout
                                              : queue->rnr_retries != SendQueue::retry_for_ever &&
                                                    segment.not_ready > queue->rnr_retries;
    if (exhausted) {
      if (queue->mode != Mode::rol && !context_) return false;
      fail(*segment.request, Status::receiver_not_ready);
      segment.placeholder = true;
    }
  }
  recovering_ = true;
  ++refused_;
  segment.resent = true;
  segment.state = State::refused;
  segment.received = 0;
  segment.failure = {};

  // The wait doubles while the receiver stays unready, so a stuck one costs little.
  const std::uint32_t extra = segment.not_ready > 1 ? std::min(segment.not_ready - 1, 6U) : 0;
  const std::uint32_t asked = std::min(response.info, max_timer_code);
  const std::uint32_t code = std::max(asked, std::min(asked + extra, 11U));
  const Instant at = now + Duration(2us) * (segment.placeholder ? 0 : 1 << code);
  if (!resend_at_ || *resend_at_ < at) resend_at_ = at;
  return true;
}

void Lane::finish(Segment& segment, Instant now) {
  Request& request = *segment.request;
  segment.state = State::answered;
  while (!segments_.empty() && segments_.front().state == State::answered) {
    segments_.pop_front();
    ++first_tassn_;
  }
  if (segments_.empty()) recovering_ = false;

  if (request.status != Status::success && !request.fully_issued) {
    request.fully_issued = true;
    waiting_.pop_front();
  }
  if (--request.unanswered != 0 || !request.fully_issued) return;
  if (is_long_read(request)) --long_reads_;
  const bool received = request.status == Status::success && takes_receive(request.header.opcode);
  if (received || !has_work()) unready_since_.reset();
  queue->complete(request, now);
}

void Lane::tick(Instant now) {
  if (is_due(resend_at_, now)) resend_at_.reset();
}

Duration Lane::waited(Instant now) {
  if (segments_.empty() || segments_.front().state != State::sent) return {};
  return now - watched_since_.emplace(watched_since_.value_or(now));
}

std::vector<Request*> Lane::drain() {
  std::vector<Request*> requests;
  const auto note = [&](Request* request) {
    if (requests.empty() || requests.back() != request) requests.push_back(request);
  };
  while (!segments_.empty()) {
    const Segment segment = segments_.pop_front();
    if (segment.state == State::sent) segment.path->channel->sender.cancel(segment.msn);
    if (segment.state != State::answered) note(segment.request);
  }
  while (!waiting_.empty()) note(waiting_.pop_front());
  return requests;
}

}  // namespace softub
