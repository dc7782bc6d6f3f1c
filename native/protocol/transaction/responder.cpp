#include "protocol/transaction/responder.hpp"

#include "protocol/packet/codec.hpp"
#include "protocol/peer.hpp"

namespace softub {
namespace {

constexpr std::size_t max_replies = 65536;
constexpr std::size_t max_sequences = 4096;
constexpr std::size_t max_parked_bytes = 16 << 20;
constexpr std::size_t max_parked_packets = 1024;  // of one segment
// A fault that is already resolved: it forces a resend and uses up no RNR retry.
constexpr Response try_again{Response::page_fault, 0};

bool extends(const TransactionHeader& taack, const TransactionHeader& next) {
  constexpr std::uint8_t max_further = 31;
  const auto plain = [](const TransactionHeader& h) {
    return h.opcode == Opcode::taack && h.response.status == Response::ok && !h.grants_context;
  };
  return plain(taack) && plain(next) && taack.requester_id == next.requester_id &&
         taack.response.info < max_further &&
         static_cast<std::uint16_t>(taack.tassn + taack.response.info + 1) == next.tassn;
}

}  // namespace

Response Responder::accept(Path& path, const Packet& packet, bool placed) {
  Inbound& inbound = path.inbound;
  const bool last = packet.ends_operation();
  if (packet.transport.fake) {
    inbound.execution.abandon(context_);
    inbound.state = last ? Inbound::idle : Inbound::abandoned;
    return {};
  }
  if (inbound.state == Inbound::idle) begin(path, packet);
  if (inbound.state == Inbound::parking) park(path, packet);
  if (inbound.state == Inbound::executing) inbound.execution.run(context_, packet, placed, last);
  if (!last) return {};

  const Inbound::State state = std::exchange(inbound.state, Inbound::idle);
  const TransactionHeader& request = packet.transaction;
  const Response verdict =
      state == Inbound::executing ? finish(path, inbound.execution, request) : Response{};
  if (Sequence* sequence = sequence_of(request)) run_parked(*sequence);
  return verdict;
}

void Responder::begin(Path& path, const Packet& packet) {
  const TransactionHeader& request = packet.transaction;
  Inbound& inbound = path.inbound;
  Execution& execution = inbound.execution;
  Sequence* sequence = sequence_of(request);
  execution.begin(path.peer.eid, sequence != nullptr ? sequence->rcid : request.requester_id);
  inbound.state = Inbound::executing;
  const bool strong = request.order == Order::strong;

  if (request.requester == Requester::rol_queue && !stalled_.empty()) {
    if (request.retry) stalled_.erase(request.requester_id);
    if (strong && stalled_.contains(request.requester_id)) execution.response = try_again;
  } else if (request.requester == Requester::context) {
    if (sequence == nullptr) {
      execution.response = unsupported;
    } else if (request.wants_context) {
      // From a queue that has a context, Alloc gives it back.
      while (!sequence->parked.empty()) drop_parked(*sequence, sequence->parked.begin()->first);
      sequences_.erase(request.requester_id);
      inbound.state = Inbound::abandoned;
    } else if (strong && request.tassn != sequence->next) {
      drop_parked(*sequence, request.tassn);
      inbound.state = Inbound::parking;
    }
  }
  if (path.replies.size() >= max_replies) {
    execution.response = try_again;
    inbound.state = Inbound::executing;
  }
}

void Responder::park(Path& path, const Packet& packet) {
  const TransactionHeader& request = packet.transaction;
  Sequence* sequence = sequence_of(request);
  if (sequence == nullptr) {
    path.inbound.state = Inbound::abandoned;
    return;
  }
  Parked& parked = sequence->parked[request.tassn];
  const std::size_t cost = sizeof(StoredPacket) + packet.payload.view().size();
  if (parked_bytes_ + cost > max_parked_bytes || parked.packets.size() >= max_parked_packets) {
    drop_parked(*sequence, request.tassn);
    path.inbound.execution.response = try_again;
    path.inbound.state = Inbound::executing;
    return;
  }
  parked.path = &path;
  parked.packets.emplace_back(packet);
  parked.cost += cost;
  parked_bytes_ += cost;
  parked.whole = packet.ends_operation();
}

void Responder::drop_parked(Sequence& sequence, std::uint16_t tassn) {
  const auto node = sequence.parked.extract(tassn);
  if (node) parked_bytes_ -= node.mapped().cost;
}

void Responder::run_parked(Sequence& sequence) {
  while (true) {
    const auto found = sequence.parked.find(sequence.next);
    if (found == sequence.parked.end() || !found->second.whole) return;
    const Parked parked = std::move(found->second);
    sequence.parked.erase(found);
    parked_bytes_ -= parked.cost;

    Execution execution;
    execution.begin(parked.path->peer.eid, sequence.rcid);
    for (const StoredPacket& stored : parked.packets) {
      execution.run(context_, stored.get(), false, &stored == &parked.packets.back());
    }
    const TransactionHeader request = parked.packets.back().get().transaction;
    record(request, execution.response);
    reply(*parked.path, execution, request);
  }
}

// Keeps what later SO requests of the same queue depend on.
void Responder::record(const TransactionHeader& request, Response response) {
  if (response.asks_for_resend()) {
    if (request.requester == Requester::rol_queue && request.order != Order::none) {
      stalled_.insert(request.requester_id);
    }
  } else if (Sequence* sequence = sequence_of(request)) {
    if (request.tassn != sequence->next) {
      // No initiator has more than that unanswered.
      if (std::uint16_t(request.tassn - sequence->next) < Lane::max_segments) {
        sequence->done_early.insert(request.tassn);
      }
      return;
    }
    ++sequence->next;
    while (sequence->done_early.erase(sequence->next) != 0) ++sequence->next;
  }
}

Response Responder::finish(Path& path, Execution& execution, const TransactionHeader& request) {
  record(request, execution.response);
  if (request.opcode == Opcode::prefetch) return {};
  // With no room for a reply, the refusal goes in the transport's response.
  const bool full = path.replies.size() >= max_replies && execution.response == try_again;
  if (full || path.ack_answers(request)) return execution.response;
  if (!request.no_taack || fetches(request.opcode)) reply(path, execution, request);
  return {};
}

void Responder::reply(Path& path, Execution& execution, const TransactionHeader& request) {
  Operation operation;
  TransactionHeader& header = operation.header;
  header.opcode = request.opcode == Opcode::read ? Opcode::read_response
                  : is_atomic(request.opcode)    ? Opcode::atomic_response
                                                 : Opcode::taack;
  header.response = execution.response;
  header.tassn = request.tassn;
  header.requester = request.requester;
  header.requester_id = execution.source_id();
  if (request.wants_context && !execution.response.asks_for_resend()) {
    const std::optional<std::uint16_t> scid = grant_sequence(request);
    header.grants_context = scid.has_value();
    header.tassn = scid.value_or(request.tassn);
  }

  if (request.opcode == Opcode::read) {
    // A response has no place for these, but its payload is found through them.
    header.offset_kib = request.offset_kib;
    header.address = request.address;
    header.has_token = request.has_token;
    header.token_id = request.token_id;
    header.token_value = request.token_value;
    header.exclusive = request.exclusive;
  }
  if (execution.response.succeeded()) {
    operation.snapshot = std::move(execution.result);
    operation.size = request.opcode == Opcode::read ? request.length : operation.snapshot.size();
    operation.packets = path.packets_for(operation.size);
  }

  if (context_.profile.aggregate_taacks && path.peer.transport != Transport::bypass &&
      !path.replies.empty() && extends(path.replies.back().header, header)) {
    ++path.replies.back().header.response.info;
    return;
  }
  path.replies.push_back(std::move(operation));
  context_.wake(path);
}

std::optional<std::uint16_t> Responder::grant_sequence(const TransactionHeader& request) {
  if (request.requester == Requester::context || sequences_.size() >= max_sequences) return {};
  while (sequences_.contains(next_scid_)) ++next_scid_;
  Sequence& sequence = sequences_[next_scid_];
  sequence.rcid = request.requester_id;
  sequence.next = request.tassn + 1;
  return next_scid_++;
}

Responder::Sequence* Responder::sequence_of(const TransactionHeader& request) {
  if (request.requester != Requester::context) return nullptr;
  const auto found = sequences_.find(request.requester_id);
  return found != sequences_.end() ? &found->second : nullptr;
}

// The last packet waits for its turn, because it may hold the last byte of the request.
bool Responder::place_early(const Packet& packet) {
  const TransactionHeader& request = packet.transaction;
  if (request.opcode != Opcode::write || request.order == Order::strong) return false;
  // Unlike a store, a reduction cannot be repeated if its segment is refused and comes again.
  if (request.element != 0) return false;
  if (context_.has_caches && context_.host.is_cached({request.address, packet.payload.size})) {
    return false;
  }
  return !packet.transport.last && write_payload(context_, packet, false).succeeded();
}

void Responder::clear() {
  stalled_.clear();
  sequences_.clear();
  parked_bytes_ = 0;
}

}  // namespace softub
