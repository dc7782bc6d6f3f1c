#include "device/direct/user.hpp"

#include <sys/uio.h>

#include <system_error>

#include "carriers/udp/socket.hpp"
#include "device/direct/lease.hpp"

namespace softub {
namespace {

// Keeps the socket from filling up in either direction.
constexpr std::size_t max_attaching = 32;

// A sandbox may forbid either call, and the pid may be another process's by now.
bool can_cross(pid_t pid, const LinkMessage& welcome) {
  std::uint64_t word = ~welcome.nonce;
  const iovec local{&word, sizeof word};
  const iovec remote{reinterpret_cast<void*>(welcome.address), sizeof word};
  return process_vm_readv(pid, &local, 1, &remote, 1, 0) == sizeof word && word == welcome.nonce &&
         process_vm_writev(pid, &local, 1, &remote, 1, 0) == sizeof word;
}

}  // namespace

bool UserLink::on_message(const LinkMessage& message, Fd fd) {
  user.device.tasks().wake_parked();
  if (state == State::greeting) return on_greeting(message, fd);
  if (message.kind == LinkMessage::recall) {
    recall();
    return true;
  }
  const auto lease = attaching.extract(message.slot);
  if (message.kind != LinkMessage::attached || !lease) return false;
  if (message.nonce == 1 && !crosses) crosses = can_cross(pid, welcome);
  lease.mapped()->begin(message, fd);
  return true;
}

bool UserLink::on_greeting(const LinkMessage& message, const Fd& file) {
  state = State::refused;
  if (message.version != link_version) return false;
  try {
    if (message.kind == LinkMessage::stall_guard) {
      stall_guard = Mapping(file, sizeof(StallGuard::Word), false);
      state = State::greeting;
      return true;
    }
    if (message.kind != LinkMessage::welcome) return false;
    beacon = Mapping(file, sizeof(Beacon), false);
  } catch (const std::system_error&) {
    return false;
  }
  welcome = message;
  crosses = can_cross(pid, welcome);
  state = State::open;
  return true;
}

void UserLink::recall() {
  for (Recallable* mapper : mappers) mapper->recall();
  std::vector<std::shared_ptr<DmaAccess>> ended;
  {
    const std::lock_guard lock(slots_mutex_);
    std::erase_if(accesses_, [&](const auto& entry) {
      if (!has_ended(entry.first)) return entry.second.expired();
      if (auto access = entry.second.lock()) ended.push_back(std::move(access));
      return true;
    });
  }
  for (const std::shared_ptr<DmaAccess>& access : ended) access->end();
}

bool UserLink::has_ended(std::uint32_t slot) const {
  return (memory().leases[slot].load() & LinkMemory::ended) != 0;
}

void UserLink::end_with_lease(std::uint32_t slot, const std::shared_ptr<DmaAccess>& access) {
  {
    const std::lock_guard lock(slots_mutex_);
    accesses_[slot] = access;
  }
  // Its recall may have come already.
  if (has_ended(slot)) access->end();
}

// The Home takes the end of the socket to mean that no copy is in progress, so make it true.
void UserLink::on_close() {
  for (std::uint32_t slot = 0; slot < slots_used_; ++slot) {
    memory().leases[slot].fetch_or(LinkMemory::ended);
  }
  recall();
  for (std::uint32_t slot = 0; slot < slots_used_; ++slot) {
    std::atomic<std::uint32_t>& word = memory().leases[slot];
    // Each time, since the Home clears the bit if it answers an attach just now.
    while ((word.fetch_or(LinkMemory::ended) & LinkMemory::in_use) > count_view(slot, 0)) {
      sched_yield();
    }
  }
  if (state != State::refused) state = State::closed;
  attaching.clear();
  user.homes.erase(eid);
  user.device.tasks().wake_parked();
}

std::optional<std::uint32_t> UserLink::take_slot() {
  const std::lock_guard lock(slots_mutex_);
  if (free_slots_.empty()) {
    return slots_used_ < LinkMemory::lease_slots ? std::optional(slots_used_++) : std::nullopt;
  }
  const std::uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void UserLink::return_slot(std::uint32_t slot) {
  const std::lock_guard lock(slots_mutex_);
  free_slots_.push_back(slot);
}

std::uint32_t UserLink::count_view(std::uint32_t slot, int change) {
  const std::lock_guard lock(slots_mutex_);
  const std::uint32_t count = views_[slot] += change;
  if (count == 0) views_.erase(slot);
  return count;
}

DirectUser::Reach DirectUser::resolve(Target& target) {
  if (!target.link) {
    if (const Reach reach = connect(target); reach != Reach::pending) return reach;
  }
  const UserLink& link = *target.link;
  switch (link.state) {
    case UserLink::State::greeting:
      return Reach::pending;
    case UserLink::State::closed:
      return Reach::gone;
    case UserLink::State::refused:
      target.reason =
          "the peer declined the direct path: it was opened with path='wire' or with "
          "faults or a capture, has another fabric key, has 4,096 direct links already or no "
          "descriptor to spare, or is "
          "another version of softub";
      return Reach::unavailable;
    case UserLink::State::open:
      break;
  }
  if (target.segment && !attach(target)) return Reach::pending;

  target.routes = {{links_.port(), link.id}};
  target.reason = target.lease ? target.lease->describe()
                               : "same host and user; packets go on a shared-memory ring";
  return Reach::direct;
}

DirectUser::Reach DirectUser::connect(Target& target) {
  if (const auto known = homes.find(target.eid); known != homes.end()) {
    target.link = known->second;
    return Reach::pending;
  }
  if (links_.full()) {
    target.reason = "this device has 4,096 direct links already";
    return Reach::unavailable;
  }
  try {
    Fd socket = open_unix_socket();
    const AbstractName name = link_name(target.eid);
    const int result = ::connect(socket.get(), name.get(), name.size);
    if (result < 0 && errno == ECONNREFUSED) {
      target.reason = "the peer is on another host or in another network namespace";
      return is_own_host(flat_address(target.eid)) ? Reach::gone : Reach::unavailable;
    }
    checked(result, "connecting a Unix socket");
    const std::optional<pid_t> pid = same_user_peer(socket);
    if (!pid) {
      target.reason = "the peer runs as another user";
      return Reach::unavailable;
    }

    SharedMemory memory("softub-link", sizeof(LinkMemory));
    auto link =
        std::make_shared<UserLink>(*this, target.eid, std::move(socket), links_.next_id(), *pid);
    link->map(std::move(memory.mapping), false);
    // The controller may already be asleep, having asked only the older links to wake it.
    link->reader->fall_asleep();
    const Eid own = device.endpoint().eid;
    const bool sent = link->send({.kind = LinkMessage::hello,
                                  .slot = 1,
                                  .address = own.high,
                                  .size = own.low,
                                  .nonce = key_id_},
                                 memory.file.get());
    // A Home with no room hangs up without reading, and its refusal is still to be read here.
    checked(sent || errno == EPIPE || errno == ECONNRESET ? 0 : -1, "greeting a peer");
    links_.add(link);
    target.link = homes[target.eid] = link;
    return Reach::pending;
  } catch (const std::system_error&) {
    target.reason = "this process is short of descriptors or memory for a link to the peer";
    return Reach::unavailable;
  }
}

// Returns whether the matter is settled, with a lease or without.
bool DirectUser::attach(Target& target) {
  UserLink& link = *target.link;
  if (target.lease) return target.lease->answered();
  if (link.attaching.size() >= max_attaching) return false;
  const std::optional<std::uint32_t> slot = link.take_slot();
  if (!slot) return true;

  auto lease = std::make_shared<Lease>(target.link, *slot);
  if (!link.send({.kind = LinkMessage::attach,
                  .slot = *slot,
                  .token_id = target.segment->token_id,
                  .token_value = target.segment->token_value,
                  .rights = 1,
                  .address = target.segment->address,
                  .nonce = link.crosses ? 0U : 1U})) {
    return true;
  }
  target.lease = link.attaching[*slot] = std::move(lease);
  return false;
}

}  // namespace softub
