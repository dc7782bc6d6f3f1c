#include "device/fabric/eid_cache.hpp"

namespace softub {

bool EidCache::resolve(Target& target) {
  const std::optional<Address> cna = find(target.eid);
  if (!cna) return false;
  target.loss = *cna == 0 ? Loss::not_in_fabric : entries_.front().refusal;
  if (entries_.front().refusal != Loss::none) {
    index_.erase(target.eid);
    entries_.pop_front();
  }
  if (!target.routes.empty() && target.routes.front().address == *cna) return true;
  target.routes = routes_;
  for (Route& route : target.routes) route.address = *cna;
  target.path = PathKind::wire;
  target.reason = "the device is on a managed fabric";
  target.mtu = mtu_;
  return true;
}

std::optional<Address> EidCache::find(Eid eid) {
  Counters& counters = device_.endpoint().counters;
  auto found = index_.find(eid);
  if (found == index_.end()) {
    ++counters.eid_cache_misses;
    found = index_.emplace(eid, entries_.insert(entries_.begin(), {eid})).first;
    if (!ask_(eid)) {
      entries_.erase(found->second);
      index_.erase(found);
      return {};
    }
  }
  entries_.splice(entries_.begin(), entries_, found->second);
  Entry& entry = entries_.front();
  if (entry.cna && std::exchange(entry.used, true)) ++counters.eid_cache_hits;
  trim();
  return entry.cna;
}

// An answer is kept until it has been used, or a small cache would starve some Jetty. That Jetty
// may have been closed, though.
void EidCache::trim() {
  const std::size_t capacity = device_.tunables.eid_cache;
  while (entries_.size() > capacity + (entries_.back().used ? 0 : max_queues)) {
    index_.erase(entries_.back().eid);
    entries_.pop_back();
  }
}

void EidCache::learn(Eid eid, Address from, Address to, Instant now, Loss refusal) {
  if (const auto found = index_.find(eid); found != index_.end()) {
    found->second->cna = to;
    found->second->refusal = refusal;
    device_.tasks().wake_parked();
  }
  if (from != 0) device_.endpoint().lose_route({Route::any_port, from}, Loss::not_in_fabric, now);
}

}  // namespace softub
