#include "device/queues/inboxes.hpp"

#include <unordered_set>

#include "device/device.hpp"

namespace softub {
namespace {

template <typename Map>
auto* find_in(Map& map, std::uint32_t id) {
  const auto found = map.find(id);
  return found != map.end() ? &found->second : nullptr;
}

}  // namespace

void Inboxes::check_free(std::uint32_t id) const {
  if (contains(id)) throw Error(Error::in_use, "id " + std::to_string(id) + " is in use");
}

void Inboxes::add(std::uint32_t id, Inbox inbox) {
  check_free(id);
  inboxes_.emplace(id, std::move(inbox));
}

JettyGroup& Inboxes::add_group(JettyGroup group) {
  const std::uint32_t id = group.identity.id;
  check_free(id);
  return groups_[id] = std::move(group);
}

void Inboxes::remove(std::uint32_t id) {
  groups_.erase(id);
  device_.note_free_id(id);
  if (!inboxes_.contains(id)) return;
  device_.endpoint().drop_receives([&](const Receive& receive) { return receive.inbox == id; });
  if (JettyGroup* group = group_of(id)) std::erase(group->members, id);
  const auto node = inboxes_.extract(id);
  node.mapped().receives->unwatch(id);
  node.mapped().completions->purge(id, true);
}

void Inboxes::clear() {
  groups_.clear();
  while (!inboxes_.empty()) remove(inboxes_.begin()->first);
}

Inbox* Inboxes::find(std::uint32_t id) { return find_in(inboxes_, id); }
JettyGroup* Inboxes::find_group(std::uint32_t id) { return find_in(groups_, id); }

JettyGroup* Inboxes::group_of(std::uint32_t member) {
  for (auto& [id, group] : groups_) {
    if (std::ranges::count(group.members, member) != 0) return &group;
  }
  return nullptr;
}

void Inboxes::drop_partial_messages(const ReceiveQueue& queue) {
  device_.endpoint().drop_receives([&](const Receive& receive) {
    const Inbox* inbox = find(receive.inbox);
    return inbox != nullptr && inbox->receives.get() == &queue;
  });
}

bool Inboxes::set_state(std::uint32_t id, ReceiveQueue::State state) {
  using State = ReceiveQueue::State;
  const Inbox& inbox = inboxes_.at(id);
  ReceiveQueue& queue = *inbox.receives;
  if (state > State::error || (queue.state == State::error && state == State::ready)) return false;
  queue.state = state;
  if (state == State::ready) return true;
  drop_partial_messages(queue);
  while (!queue.receives.empty()) {
    Receive receive = queue.receives.pop_front();
    receive.inbox = id;
    if (state == State::error) on_receive(receive, {.status = Status::flushed});
  }
  return true;
}

void Inboxes::withdraw(ByteSpan memory) {
  device_.endpoint().drop_receives([&](Receive& receive) {
    if (overlaps(receive.local, memory)) receive.fault = Status::local_access;
    return receive.fault != Status::success;
  });
  // Jetties share receive queues, and each queue needs looking through only once.
  std::unordered_set<const ReceiveQueue*> seen;
  for (const auto& [id, inbox] : inboxes_) {
    const Fifo<Receive>& receives = inbox.receives->receives;
    if (receives.empty() || !seen.insert(inbox.receives.get()).second) continue;
    for (std::uint32_t i = 0; i < receives.size(); ++i) {
      if (overlaps(receives[i].local, memory)) receives[i].fault = Status::local_access;
    }
  }
}

Response Inboxes::take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                               const Arrival& arrival, Receive& receive) {
  std::uint32_t id = header.target_id;
  if (JettyGroup* group = groups_.empty() ? nullptr : find_group(id)) {
    if (group->members.empty()) return aborted;
    id = group->members[(group->by_hint ? header.hint : group->turn++) % group->members.size()];
  }
  const Inbox* inbox = find(id);
  if (inbox == nullptr || !inbox->open) return aborted;
  const ReceiveQueue::Options& options = inbox->receives->options;
  if (!options.token && !options.is_public && device_.endpoint().ummu.refuses_tokenless()) {
    return aborted;
  }
  if (inbox->partner && !inbox->partner->sent(arrival)) return aborted;
  const Response response = inbox->receives->take(token, receive);
  if (!response.succeeded()) return response;

  receive.inbox = id;
  receive.invalidates = is_send(header.opcode) && header.has_function;
  // A write's immediate does not touch the receive's buffer.
  Status fault = is_send(header.opcode) ? receive.fault : Status::success;
  if (const auto injected = device_.injector().on_receive(id)) fault = *injected;
  if (fault == Status::success) return {};
  on_receive(receive, {.status = fault, .opcode = header.opcode});
  return aborted;
}

void Inboxes::on_receive(Receive& receive, const Arrival& arrival) {
  const bool invalidates = receive.invalidates && arrival.status == Status::success;
  if (invalidates)
    device_.segments().invalidate(arrival.immediate & 0xFFFFFFFF, arrival.immediate >> 32);
  const Inbox& inbox = inboxes_.at(receive.inbox);
  inbox.completions->push({
      .tag = receive.tag,
      .length = arrival.length,
      .status = arrival.status,
      .opcode = arrival.opcode,
      .is_receive = true,
      .solicited = arrival.solicited,
      .invalidated = invalidates,
      .local_id = receive.inbox,
      .user = inbox.user,
      .source_id = arrival.source_id,
      .source = arrival.source,
      .immediate = arrival.immediate,
  });
}

void Inboxes::return_receive(Receive& receive) {
  if (receive.fault != Status::success) {
    on_receive(receive, {.status = receive.fault});
    return;
  }
  inboxes_.at(receive.inbox).receives->receives.push_front(std::move(receive));
}

}  // namespace softub
