#include "device/coherence/coherent_home.hpp"

#include <cstdio>

#include "device/device.hpp"
#include "protocol/transaction/execution.hpp"

namespace softub {

// The Home's end of a cache's session.
class CoherentHome::Client final : public Session {
 public:
  Client(CoherentHome& home, Eid source, const TransactionHeader& header,
         const CoherenceQuestion& question, Span zone, std::shared_ptr<SharedMemory> memory)
      : Session(home.device_, source, question.key),
        member(question.span, zone, question.writes != 0,
               reinterpret_cast<std::byte*>(question.span.address), *this),
        token_id(header.token_id),
        token_value(header.token_value),
        is_guest(question.is_guest != 0),
        home_(home),
        memory_(std::move(memory)),
        joined_(device_.driver().now()) {}

  // One that has no stores is not waited for. It may go on reading what it has until it hears.
  void revoke() {
    if (std::exchange(is_revoked, true)) return;
    home_.directory_.dismiss(member, Notice::revoked);
    if (!member.has_stores()) end();
  }

  void end() {
    if (member.has_stores()) {
      std::fprintf(stderr,
                   "softub: a window of %s was lost before it wrote back, so the pages that it "
                   "could store to are poisoned\n",
                   name_of(peer()).c_str());
    }
    home_.directory_.remove(member);
    if (home_.by_token_.erase({token_id, this}) != 0) home_.on_change(member.zone);
    memory_.reset();
    wake();
  }

  CacheDirectory::Member member;
  const std::uint32_t token_id;
  const std::uint32_t token_value;
  const bool is_guest;
  bool is_revoked = false;

 private:
  bool listens() const override { return member.is_listed(); }
  bool is_waiting() const override { return member.owes_answer() || member.is_dismissed(); }
  void on_failure(Status /*status*/, Loss /*loss*/) override { end(); }

  void on_message(ByteView message) override {
    const bool is_valid = home_.directory_.receive(member, message);
    if (!is_valid) ++device_.endpoint().counters.unexpected;
    if (!is_valid || !member.is_listed()) end();
  }

  bool proceed(Instant now) override {
    if (!member.is_listed()) return acknowledged() != sent();
    if (!is_open_ && !member.is_dismissed()) open_if_alone(now);
    if (has_room()) home_.directory_.resume(member);
    return true;
  }

  // Nothing announces the end of another process's copy, so it looks again at intervals.
  void open_if_alone(Instant now) {
    is_open_ = device_.driver().divert_leases(member.zone);
    if (is_open_) {
      home_.directory_.open(member);
    } else if (now - joined_ >= device_.endpoint().profile.timeout) {
      home_.directory_.dismiss(member, Notice::obstructed);
    } else {
      wake_at(now + std::clamp<Duration>((now - joined_) / 4, 20us, 20ms));
    }
  }

  CoherentHome& home_;
  std::shared_ptr<SharedMemory> memory_;
  const Instant joined_;
  bool is_open_ = false;
};

CoherentHome::CoherentHome(Device& device) : device_(device) {}

CoherentHome::~CoherentHome() { device_.tasks().cancel(*this); }

Response CoherentHome::answer(Eid source, const TransactionHeader& header,
                              const CoherenceQuestion& question, Bytes& result) {
  const bool heals = question.request == CoherenceQuestion::heal;
  if (!heals && question.request != CoherenceQuestion::join) return unsupported;
  const Span span = question.span;
  const auto grant = device_.segments().find(header.token_id, header.token_value, span.address);
  const int needed = heals ? may_write : question.writes != 0 ? may_read | may_write : may_read;
  if (device_.closed() || !grant || span.empty() ||
      !Span{grant->base, grant->size}.contains(span) || (grant->rights & needed) != needed) {
    return aborted;
  }
  const std::map<Eid, Bar>& bars = device_.endpoint().bars.by_eid;
  const auto bar = bars.find(source);
  if ((needed & may_write) != 0 && bar != bars.end() && bar->second.covers(span)) {
    return {Response::error, Response::barred};
  }

  std::array<std::uint8_t, question_width> old_value{};
  if (heals) {
    directory_.heal(span);
    on_change(span);
  } else if (on_accelerator(span.address) || question.key % 2 != 0 || question.key >> 32 != 0) {
    return unsupported;
  } else {
    old_value[0] = join(source, header, question);
  }
  result = Bytes(std::as_bytes(std::span(old_value)));
  return {};
}

// Memory from alloc is diverted as a whole, so that its guests come and go together.
std::uint8_t CoherentHome::join(Eid source, const TransactionHeader& header,
                                const CoherenceQuestion& question) {
  Sessions& sessions = device_.sessions();
  if (!sessions.has_room() || sessions.has(source, question.key)) return CoherenceQuestion::full;
  const std::shared_ptr<SharedMemory> memory = device_.segments().shared_under(header.token_id);
  const Span zone = memory ? Span{reinterpret_cast<std::uintptr_t>(memory->mapping.data()),
                                  memory->mapping.size()}
                           : question.span;
  if (question.is_guest != 0 && !is_cached(zone)) return CoherenceQuestion::share;

  const auto client = std::make_shared<Client>(*this, source, header, question, zone, memory);
  sessions.add(client);
  directory_.add(client->member);
  by_token_.emplace(header.token_id, client.get());
  device_.endpoint().has_caches = true;
  return CoherenceQuestion::joined;
}

Response CoherentHome::admit(Eid source, std::span<const Use> uses, bool end) {
  const std::uint64_t poisoned = directory_.poisoned().size();
  const Response response = directory_.admit(source, uses, end, device_.driver().now());
  if (directory_.poisoned().size() != poisoned) {
    for (const Use& use : uses) on_change(use.span);
  }
  if (directory_.has_requests()) {
    device_.endpoint().has_caches = true;
    device_.tasks().schedule(*this);
  }
  return response;
}

bool CoherentHome::is_cached(Span span) const {
  return directory_.poisoned().overlaps(span) || !directory_.members(span).empty();
}

bool CoherentHome::has_stores(Span span) const {
  return std::ranges::any_of(directory_.members(span), &CacheDirectory::Member::has_stores);
}

void CoherentHome::poison(Span span) {
  directory_.poison(span);
  device_.endpoint().has_caches = true;
  device_.driver().divert_leases(span);
}

std::vector<CoherentHome::Client*> CoherentHome::clients(Span span) const {
  std::vector<Client*> found;
  for (const CacheDirectory::Member* member : directory_.members(span)) {
    found.push_back(static_cast<Client*>(&member->outlet()));
  }
  return found;
}

void CoherentHome::on_change(Span zone) {
  changed_.push_back(zone);
  device_.tasks().schedule(*this);
}

void CoherentHome::advance(Guard& /*guard*/) {
  directory_.tick(device_.driver().now());
  for (const Span zone : std::exchange(changed_, {})) settle(zone);
  if (const Deadline next = directory_.deadline()) device_.tasks().park(*this, *next);
  device_.endpoint().has_caches = !directory_.is_idle();
}

void CoherentHome::settle(Span zone) {
  for (Client* guest : clients(zone)) {
    if (!guest->is_guest || guest->member.is_dismissed()) continue;
    const Span own = guest->member.zone;
    if (!directory_.poisoned().overlaps(own) &&
        std::ranges::all_of(clients(own), &Client::is_guest)) {
      directory_.dismiss(guest->member, Notice::share);
    }
  }
  device_.driver().divert_leases(zone);
}

// A port that is down may come back, and meanwhile nothing reaches the Home anyway.
void CoherentHome::recheck(std::uint32_t token_id) {
  auto next = by_token_.lower_bound({token_id, nullptr});
  while (next != by_token_.end() && next->first == token_id) {
    Client& client = *(next++)->second;
    if (device_.segments().accepts(token_id, client.token_value, client.member.span.address))
      continue;
    client.revoke();
    device_.driver().hand_over();
  }
}

void CoherentHome::dismiss_all() {
  for (auto next = by_token_.begin(); next != by_token_.end();) (next++)->second->revoke();
}

bool CoherentHome::is_busy(std::optional<std::uint32_t> token_id) const {
  const auto first = token_id ? by_token_.lower_bound({*token_id, nullptr}) : by_token_.begin();
  const auto last = token_id ? by_token_.lower_bound({*token_id + 1, nullptr}) : by_token_.end();
  return std::any_of(first, last, [](const auto& entry) { return entry.second->is_revoked; });
}

void CoherentHome::forget(Span span) {
  if (directory_.is_idle()) return;
  for (Client* client : clients(span)) {
    if (client->is_revoked && client->member.span.overlaps(span)) client->end();
  }
  directory_.heal(span);
  on_change(span);
}

bool CoherentHome::has_writer(Eid user, const Bar& bar) {
  bool found = false;
  for (const Span span : bar.spans) {
    for (Client* client : clients(span)) {
      const CacheDirectory::Member& member = client->member;
      if (client->peer() != user || !member.may_write || !member.span.overlaps(span)) continue;
      if (client->acknowledged() == client->sent()) client->ping();
      found = true;
    }
  }
  return found;
}

}  // namespace softub
