#include "protocol/network/route_table.hpp"

#include <algorithm>

namespace softub {

std::uint32_t RouteTable::add_ways(Ways ways) {
  ways_.push_back(std::move(ways));
  return ways_.size() - 1;
}

RouteTable::Entry RouteTable::entry_for(std::uint32_t ways) const {
  const Ways& ports = ways_[ways];
  const bool single = ports.shortest.size() == 1 && ports.other.empty();
  return {.ways = ways, .only = single ? std::optional(ports.shortest.front()) : std::nullopt};
}

void RouteTable::add_prefix(std::uint32_t cna, std::uint32_t length, std::uint32_t ways) {
  const std::uint32_t ignored = cna_bits - std::min(length, cna_bits);
  auto level = std::ranges::lower_bound(prefixes_, ignored, {}, &Prefixes::ignored_bits);
  if (level == prefixes_.end() || level->ignored_bits != ignored) {
    level = prefixes_.insert(level, {ignored, {}});
  }
  level->routes.set(cna >> ignored, entry_for(ways));
}

void RouteTable::add_step(std::uint16_t in, std::uint16_t out) {
  if (steps_.size() <= in) steps_.resize(in + 1);
  if (steps_[in].size() <= out) steps_[in].resize(out + 1);
  steps_[in][out] = true;
}

RouteTable::Entry* RouteTable::find(Address cna) {
  for (auto& [ignored_bits, routes] : prefixes_) {
    if (Entry* found = routes.find(cna >> ignored_bits)) return found;
  }
  if (Entry* found = exact_.find(cna >> entity_bits)) return found;
  return default_ ? &*default_ : nullptr;
}

}  // namespace softub
