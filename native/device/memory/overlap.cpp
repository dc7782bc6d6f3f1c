#include "device/memory/overlap.hpp"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "device/error.hpp"

namespace softub {

std::atomic<const std::byte*> aliases_begin{nullptr};
std::atomic<const std::byte*> aliases_end{nullptr};

namespace {

struct Places {
  struct Alias {
    const std::byte* start = nullptr;
    Eid home;
    std::uint64_t uba = 0;
  };

  Eid process_of(Eid home) const { return devices.contains(home) ? Eid{} : home; }
  void publish_bounds() const {
    aliases_begin = by_end.empty() ? nullptr : by_end.begin()->second.start;
    aliases_end = by_end.empty() ? nullptr : by_end.rbegin()->first;
  }

  std::mutex mutex;
  // Fabrics in virtual time give out the same EIDs.
  std::multiset<Eid> devices;
  std::map<const std::byte*, Alias> by_end;
};

// Never destroyed. A forked child has none of these devices and windows.
Places& places() {
  static Places* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { (new (&places()) Places)->publish_bounds(); });
    return new Places;
  }();
  return *instance;
}

}  // namespace

void list_device(Eid eid) {
  const std::lock_guard lock(places().mutex);
  places().devices.insert(eid);
}

void unlist_device(Eid eid) {
  const std::lock_guard lock(places().mutex);
  places().devices.extract(eid);
}

bool is_in_this_process(Eid eid) {
  const std::lock_guard lock(places().mutex);
  return places().devices.contains(eid);
}

void list_alias(ByteView addresses, Eid home, std::uint64_t uba) {
  const std::lock_guard lock(places().mutex);
  places().by_end[addresses.data() + addresses.size()] = {addresses.data(), home, uba};
  places().publish_bounds();
}

void unlist_aliases(ByteView addresses) {
  const std::lock_guard lock(places().mutex);
  auto& by_end = places().by_end;
  by_end.erase(by_end.upper_bound(addresses.data()),
               by_end.upper_bound(addresses.data() + addresses.size()));
  places().publish_bounds();
}

void OverlapCheck::add(ByteView local, Eid home, std::uint64_t uba) {
  const Places& known = places();
  const std::lock_guard lock(places().mutex);
  while (!local.empty()) {
    const auto begin = reinterpret_cast<std::uintptr_t>(local.data());
    End here{{}, begin, begin + local.size(), true};
    if (const auto next = known.by_end.upper_bound(local.data());
        next != known.by_end.end() && next->second.start <= local.data()) {
      const auto& [end, alias] = *next;
      here.home = known.process_of(alias.home);
      here.begin = alias.uba + (local.data() - alias.start);
      here.end = here.begin + std::min<std::uint64_t>(local.size(), end - local.data());
    }
    const std::uint64_t size = here.end - here.begin;
    const End there{known.process_of(home), uba, uba + size};
    if (here.home != there.home || here.begin != there.begin) {
      ends_.insert(ends_.end(), {here, there});
    }
    local = local.subspan(size);
    uba += size;
  }
}

void OverlapCheck::finish() {
  std::ranges::sort(ends_, {}, [](const End& each) { return std::pair(each.home, each.begin); });
  // How far the remote and the local ends so far reach.
  std::array<std::pair<Eid, std::uint64_t>, 2> reach{};
  for (const End& each : ends_) {
    if (std::pair(each.home, each.begin) < reach[each.is_local ? 0 : 1]) {
      throw Error(Error::invalid,
                  "a buffer of this call is memory that the call also names in the segment, so "
                  "its bytes would change while they are copied; use a separate buffer");
    }
    auto& own = reach[each.is_local ? 1 : 0];
    own = std::max(own, {each.home, each.end});
  }
}

}  // namespace softub
