#include "bindings/collectives/matcher.hpp"

namespace softub::python {
namespace {

template <typename Queues>
auto pop_oldest(Queues& queues, typename Queues::iterator queue) {
  auto oldest = std::move(queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) queues.erase(queue);
  return oldest;
}

}  // namespace

void Matcher::start(PairRequest& request, std::uint32_t most, std::uint32_t most_abandoned) {
  const std::int32_t peer = request.peer;
  const std::uint64_t size = request.pin.size();
  ++pending_with(peer);
  receiving_ += request.sends ? 0 : 1;
  if (peer == PairRequest::any ? lost_ == rings_.others().size() : peers_[peer].is_lost) {
    return finish(request, Outcome::lost, peer);
  }
  if (request.sends ? slots_.size() - free_slots_.size() >= std::min(most, max_sends_) ||
                          peers_[peer].abandoned >= most_abandoned
                    : receiving_ > most) {
    return finish(request, Outcome::refused, peer);
  }
  if (!request.sends) {
    request.number = ++serials_;
    return enqueue(request);
  }
  if (free_slots_.empty()) {
    free_slots_.push_back(slots_.size());
    slots_.emplace_back();
  }
  const std::uint32_t slot = request.number = free_slots_.back();
  free_slots_.pop_back();
  slots_[slot] = {&request, peer};
  word(slot) = 0;
  const Head head{.slot = slot, .tag = request.tag, .size = size, .type = request.type};
  send(peer, head, {request.pin.data(), head.body()});
}

std::atomic_ref<std::uint64_t> Matcher::word(std::uint32_t slot) const {
  return std::atomic_ref(reinterpret_cast<std::uint64_t*>(rings_.extra())[slot]);
}

std::uint32_t& Matcher::pending_with(std::int32_t peer) {
  return peer == PairRequest::any ? pending_with_any_ : peers_.at(peer).pending;
}

void Matcher::finish(PairRequest& request, Outcome outcome, std::int32_t peer) {
  --pending_with(request.peer);
  receiving_ -= request.sends ? 0 : 1;
  request.peer = peer;
  request.outcome = outcome;
}

void Matcher::give_up(PairRequest& send, Outcome outcome) {
  const bool was_taken = (word(send.number).fetch_or(ended) & taken) != 0;
  slots_[send.number].request = nullptr;
  ++peers_[send.peer].abandoned;
  finish(send, was_taken ? Outcome::done : outcome, send.peer);
}

void Matcher::cancel(PairRequest& request) {
  if (request.outcome != Outcome::pending) return;
  if (request.sends) return give_up(request, Outcome::cancelled);
  for (const std::int32_t peer : rings_.others()) {
    std::optional<Match>& match = peers_[peer].match;
    if (!match || match->request != &request) continue;
    match->request = nullptr;
    finish(request, Outcome::cancelled, request.peer);
    if (!match->claiming) put_back(peer, std::exchange(match, {})->offer);
    return;
  }
  const auto queue = receives_.find({request.peer, request.tag});
  if (queue == receives_.end() || queue->second.remove(&request) == 0) return;
  if (queue->second.empty()) receives_.erase(queue);
  finish(request, Outcome::cancelled, request.peer);
}

// Those with that rank, or with `any`, the receives from any rank. None may have a match.
void Matcher::fail_all(std::int32_t peer, Outcome outcome) {
  for (const Slot& slot : slots_) {
    if (slot.request != nullptr && slot.peer == peer) give_up(*slot.request, outcome);
  }
  std::erase_if(receives_, [&](const auto& queue) {
    if (queue.first.first != peer) return false;
    for (PairRequest* request : queue.second) finish(*request, outcome, peer);
    return true;
  });
}

void Matcher::cancel_all() {
  offers_.clear();
  for (const std::int32_t peer : rings_.others()) {
    const std::optional<Match> match = std::exchange(peers_[peer].match, {});
    if (match && match->request) finish(*match->request, Outcome::cancelled, match->request->peer);
    fail_all(peer, Outcome::cancelled);
    peers_[peer].backlog.clear();
  }
  fail_all(PairRequest::any, Outcome::cancelled);
}

void Matcher::lose(std::int32_t peer) {
  Partner& partner = peers_[peer];
  partner.is_lost = true;
  partner.backlog.clear();
  std::erase_if(offers_, [&](const auto& queue) { return queue.first.first == peer; });
  const std::optional<Match> match = std::exchange(partner.match, {});
  if (match && match->request) enqueue(*match->request);
  fail_all(peer, Outcome::lost);
  if (++lost_ == rings_.others().size()) fail_all(PairRequest::any, Outcome::lost);
}

// A receiver may yet ask for the data of an abandoned send, and then waits to hear that it is gone.
bool Matcher::is_busy() const {
  const auto has_work = [&](std::uint32_t peer) {
    const Partner& partner = peers_[peer];
    return !partner.is_lost && (partner.pending != 0 || partner.abandoned != 0 || partner.match ||
                                !partner.backlog.empty() || rings_.has_news(peer));
  };
  return pending_with_any_ != 0 || std::ranges::any_of(rings_.others(), has_work);
}

void Matcher::probe() {
  for (const std::uint32_t peer : rings_.others()) {
    const Partner& partner = peers_[peer];
    if (pending_with_any_ + partner.pending != 0 || !partner.backlog.empty()) rings_.probe(peer);
  }
}

bool Matcher::advance() {
  bool moved = false;
  for (const std::int32_t peer : rings_.others()) {
    if (peers_[peer].is_lost) continue;
    moved = receive(peer) || moved;
    while (const std::optional<std::uint64_t> found = rings_.claimed(peer)) {
      conclude(peer, *found);
      moved = true;
    }
    if (rings_.fault(peer)) {
      lose(peer);
      moved = true;
    } else {
      moved = transmit(peer) || moved;
    }
  }
  rings_.flush();
  return moved;
}

// A notice never counts part of a frame.
bool Matcher::try_put(std::int32_t to, const Head& head, ByteView body) {
  if (rings_.room(to) < sizeof head + Rings::padded(body.size())) return false;
  rings_.put(to, std::as_bytes(std::span(&head, 1)));
  rings_.put(to, body);
  return true;
}

void Matcher::send(std::int32_t to, const Head& head, ByteView body) {
  std::list<Frame>& backlog = peers_[to].backlog;
  if (!backlog.empty() || !try_put(to, head, body)) {
    backlog.push_back({head, {body.begin(), body.end()}});
  }
}

bool Matcher::transmit(std::int32_t to) {
  Partner& partner = peers_[to];
  bool moved = false;
  for (auto& backlog = partner.backlog; !backlog.empty(); backlog.pop_front(), moved = true) {
    if (!try_put(to, backlog.front().head, backlog.front().body)) return moved;
  }
  if (!partner.pulled) return moved;
  Head& pulled = *partner.pulled;
  PairRequest* request = slots_[pulled.slot].request;
  if (request == nullptr) {
    send(to, {.kind = Head::Kind::gone, .pull = pulled.pull});
    partner.pulled.reset();
    return true;
  }
  const std::uint64_t size = std::min(request->pin.size() - pulled.size, rings_.granule());
  const Head head{.kind = Head::Kind::data, .size = size, .pull = pulled.pull};
  if (!try_put(to, head, {request->pin.data() + pulled.size, size})) return moved;
  ++request->steps;
  pulled.size += size;
  if (pulled.size == request->pin.size()) partner.pulled.reset();
  return true;
}

bool Matcher::receive(std::int32_t from) {
  Partner& partner = peers_[from];
  bool moved = false;
  for (Head head; rings_.available(from) >= sizeof head; moved = true) {
    rings_.copy_out(from, std::as_writable_bytes(std::span(&head, 1)));
    if (head.body() > rings_.available(from)) {
      throw Error(Error::failed, "another rank has sent a message that is cut short");
    }
    if (head.kind == Head::Kind::offer) {
      Frame& offer =
          offers_[{from, head.tag}].emplace_back(Frame{head, std::vector<std::byte>(head.body())});
      rings_.copy_out(from, offer.body);
      pair_up(from, head.tag);
    } else if (head.kind == Head::Kind::data || head.kind == Head::Kind::gone) {
      on_data(from, head);
    } else if (head.slot >= slots_.size() || slots_[head.slot].peer != from) {
      throw Error(Error::failed, "another rank has answered a send that was never made");
    } else if (head.kind == Head::Kind::pull) {
      partner.pulled = {.slot = head.slot, .pull = head.pull};
    } else {
      on_answer(from, head);
    }
  }
  return moved;
}

void Matcher::on_data(std::int32_t from, const Head& head) {
  std::optional<Match>& match = peers_[from].match;
  if (!match || match->claiming || head.pull != peers_[from].pulls ||
      head.body() > match->offer.head.size - match->received) {
    return rings_.take(from, head.body(), [](ByteView, std::uint64_t) {});
  }
  rings_.copy_out(from, {match->request->pin.data() + match->received, head.body()});
  match->received += head.body();
  ++match->request->steps;
  if (head.kind == Head::Kind::gone) match->prospect = Outcome::missed;
  if (head.kind == Head::Kind::gone || match->received == match->offer.head.size) claim(from);
}

void Matcher::on_answer(std::int32_t from, const Head& head) {
  Partner& partner = peers_[from];
  PairRequest* request = std::exchange(slots_[head.slot], {}).request;
  free_slots_.push_back(head.slot);
  if (partner.pulled && partner.pulled->slot == head.slot) partner.pulled.reset();
  if (request == nullptr) {
    --partner.abandoned;
    return;
  }
  request->other_size = head.size;
  request->other_type = head.type;
  finish(*request, head.kind == Head::Kind::done ? Outcome::done : Outcome::mismatch, from);
}

// One that comes back from a match is older than all that wait.
void Matcher::enqueue(PairRequest& receive) {
  const Key key{receive.peer, receive.tag};
  std::list<PairRequest*>& queue = receives_[key];
  const bool is_newest = queue.empty() || queue.back()->number < receive.number;
  queue.insert(is_newest ? queue.end() : queue.begin(), &receive);
  if (key.first != PairRequest::any) return pair_up(key.first, key.second);
  // Ranks are served round-robin.
  for (std::uint32_t turn = 1, last = last_served_; turn <= rings_.size(); ++turn) {
    pair_up(static_cast<std::int32_t>((last + turn) % rings_.size()), key.second);
  }
}

void Matcher::put_back(std::int32_t peer, Frame offer) {
  const std::int64_t tag = offer.head.tag;
  offers_[{peer, tag}].push_front(std::move(offer));
  pair_up(peer, tag);
}

// Begins the next match with that rank, now that the tag `changed` may have one too.
void Matcher::pair_up(std::int32_t peer, std::int64_t changed) {
  Partner& partner = peers_[peer];
  if (offers_.contains({peer, changed})) partner.candidates.push_back(changed);
  while (!partner.candidates.empty() && !partner.match) {
    const std::int64_t tag = partner.candidates.pop_front();
    const auto offers = offers_.find({peer, tag});
    auto oldest = receives_.find({peer, tag});
    const auto open = receives_.find({PairRequest::any, tag});
    if (open != receives_.end() &&
        (oldest == receives_.end() ||
         open->second.front()->number < oldest->second.front()->number)) {
      oldest = open;
    }
    if (offers == offers_.end() || oldest == receives_.end()) continue;
    begin(peer, *pop_oldest(receives_, oldest), pop_oldest(offers_, offers));
  }
}

void Matcher::begin(std::int32_t peer, PairRequest& request, Frame offer) {
  Partner& partner = peers_[peer];
  Match& match = partner.match.emplace(Match{&request, std::move(offer)});
  const Head& head = match.offer.head;
  if (request.peer == PairRequest::any) last_served_ = peer;
  ++request.steps;
  if (head.size != request.pin.size() || head.type != request.type) {
    match.prospect = Outcome::mismatch;
  } else if (head.size > max_inline) {
    return send(peer, {.kind = Head::Kind::pull, .slot = head.slot, .pull = ++partner.pulls});
  }
  claim(peer);
}

// If the receive cannot take the offer, this only asks whether it still stands.
void Matcher::claim(std::int32_t peer) {
  Match& match = peers_[peer].match.value();
  match.claiming = true;
  rings_.claim(peer, std::uint64_t{match.offer.head.slot} * 8,
               match.prospect == Outcome::done ? taken : 0);
}

// If the claim found `taken`, that is from an earlier receive that timed out.
void Matcher::conclude(std::int32_t peer, std::uint64_t found) {
  Match match = std::exchange(peers_[peer].match, {}).value();
  const Head& offer = match.offer.head;
  Head answer{.kind = Head::Kind::done, .slot = offer.slot};
  PairRequest* request = match.request;
  if (found == ended) {
    if (request != nullptr) enqueue(*request);
  } else if (request == nullptr) {
    return put_back(peer, std::move(match.offer));
  } else {
    if (match.prospect == Outcome::mismatch) {
      answer = {Head::Kind::mismatch, offer.slot, 0, request->pin.size(), 0, request->type};
      request->other_size = offer.size;
      request->other_type = offer.type;
    } else {
      std::ranges::copy(match.offer.body, request->pin.data());
    }
    finish(*request, match.prospect, peer);
  }
  send(peer, answer);
  pair_up(peer, offer.tag);
}

}  // namespace softub::python
