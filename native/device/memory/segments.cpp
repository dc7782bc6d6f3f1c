#include "device/memory/segments.hpp"

#include "device/device.hpp"
#include "device/window/directory.hpp"

namespace softub {

Segments::Segments(Device& device, std::uint64_t seed)
    : device_(device),
      tct_(device.endpoint().ummu.tect[device.endpoint().eid].tct),
      last_token_id_(seed % token_id_limit) {}

void Segments::charge(std::uint64_t bytes) {
  Counters& counters = device_.endpoint().counters;
  const std::uint64_t cap = device_.tunables.max_registered;
  if (bytes > cap - counters.registered_bytes) {
    ++counters.registrations_refused;
    throw Error(Error::limit,
                "cannot register " + std::to_string(bytes) + " bytes: the device has " +
                    std::to_string(counters.registered_bytes) + " of the " + std::to_string(cap) +
                    " that max_registered allows; close some segments, or raise it");
  }
  counters.registered_bytes += bytes;
}

void Segments::refund(std::uint64_t bytes) {
  device_.endpoint().counters.registered_bytes -= bytes;
}

std::uint32_t Segments::allocate_token_id() {
  if (tct_.size() >= token_id_limit - 16'384) {
    throw Error(Error::limit, "the device already has 1,032,192 live tickets; revoke some");
  }
  do {
    last_token_id_ = (last_token_id_ + 1) % token_id_limit;
  } while (last_token_id_ == 0 || !tct_.try_emplace(last_token_id_).second);
  return last_token_id_;
}

void Segments::free_token_id(std::uint32_t token_id) {
  if (tct_.erase(token_id) == 0) return;
  shared_.erase(token_id);
  viewable_.erase(token_id);
  recheck(token_id);
}

void Segments::grant(std::uint32_t token_id, ByteSpan memory, const Permission& permission,
                     std::shared_ptr<SharedMemory> shared) {
  // Serving a peer would fault on it, with the lock that serving the fault needs.
  if (can_fault(memory)) throw Error(Error::invalid, "a cached window cannot be registered");
  TctEntry& entry = tct_.at(token_id);
  const auto base = reinterpret_cast<std::uintptr_t>(memory.data());
  if (!entry.mapt.insert(base, memory.size(), permission)) {
    throw Error(Error::invalid, "the range is empty, or overlaps another under the same TokenID");
  }
  entry.matt.insert(base, memory.size(), {base});
  if (shared) shared_[token_id] = std::move(shared);
}

void Segments::set_token_values(std::uint32_t token_id, std::uint64_t base, std::uint32_t primary,
                                std::uint32_t backup) {
  Mapt::Range* range = tct_.at(token_id).mapt.find(base);
  if (range == nullptr) return;  // a peer has invalidated the TokenID
  range->value.primary = primary;
  range->value.backup = backup;
  recheck(token_id);
}

void Segments::withdraw(std::uint32_t token_id, std::uint64_t base) {
  TctEntry& entry = tct_.at(token_id);
  entry.mapt.erase(base);
  entry.matt.erase(base);
  recheck(token_id);
}

void Segments::invalidate(std::uint32_t token_id, std::uint32_t token_value) {
  const auto entry = tct_.find(token_id);
  const auto accepts = [&](const Permission& permission) {
    return permission.accepts(token_value);
  };
  if (entry == tct_.end() || !entry->second.mapt.any_of(accepts)) return;
  entry->second = {};
  recheck(token_id);
}

void Segments::recheck(std::uint32_t token_id) {
  device_.driver().recheck_leases(token_id);
  device_.coherence().recheck(token_id);
}

void Segments::recheck_all() {
  for (const auto& [token_id, entry] : tct_) recheck(token_id);
}

void Segments::clear() {
  while (!tct_.empty()) free_token_id(tct_.begin()->first);
}

bool Segments::wait_until_unused(Guard& guard, std::optional<std::uint32_t> token_id,
                                 Instant deadline) {
  if (Staging* staging = device_.endpoint().staging) staging->wait_for_loads();
  Driver& driver = device_.driver();
  const auto unused = [&] {
    return !driver.leases_busy(token_id) && !device_.coherence().is_busy(token_id);
  };
  // Nothing announces the end of another process's copy, so look again at intervals.
  while (!driver.wait(guard, unused, std::min(deadline, driver.now() + 2ms))) {
    if (deadline <= driver.now()) return false;
  }
  return true;
}

const Mapt::Range* Segments::range_for(std::uint32_t token_id, std::uint32_t token_value,
                                       std::uint64_t address) {
  const auto entry = tct_.find(token_id);
  const Mapt::Range* range = entry != tct_.end() ? entry->second.mapt.find(address) : nullptr;
  return range != nullptr && range->value.accepts(token_value) ? range : nullptr;
}

std::optional<Segments::Grant> Segments::find(std::uint32_t token_id, std::uint32_t token_value,
                                              std::uint64_t address) {
  const Mapt::Range* range = range_for(token_id, token_value, address);
  if (range == nullptr || !device_.endpoint().plugged) return {};
  return Grant{range->base, range->size, range->value.rights, shared_under(token_id),
               viewable_.contains(token_id)};
}

std::shared_ptr<SharedMemory> Segments::shared_under(std::uint32_t token_id) const {
  const auto shared = shared_.find(token_id);
  return shared != shared_.end() ? shared->second : nullptr;
}

}  // namespace softub
