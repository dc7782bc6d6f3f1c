#include "protocol/network/route_table.hpp"

#include <algorithm>

namespace softub {

void RouteTable::add_prefix(std::uint32_t cna, std::uint32_t length, Ways ways) {
  const std::uint32_t ignored = cna_bits - std::min(length, cna_bits);
  auto level = std::ranges::lower_bound(prefixes_, ignored, {}, &Prefixes::ignored_bits);
  if (level == prefixes_.end() || level->ignored_bits != ignored) {
    level = prefixes_.insert(level, {ignored, {}});
  }
  level->routes[cna >> ignored] = std::move(ways);
}

void RouteTable::add_step(std::uint16_t in, std::uint16_t out) {
  if (steps_.size() <= in) steps_.resize(in + 1);
  if (steps_[in].size() <= out) steps_[in].resize(out + 1);
  steps_[in][out] = true;
}

Ways* RouteTable::find(Address cna) {
  for (auto& [ignored_bits, routes] : prefixes_) {
    const auto found = routes.find(cna >> ignored_bits);
    if (found != routes.end()) return &found->second;
  }
  const auto found = exact_.find(node_cna(cna));
  if (found != exact_.end()) return &found->second;
  return default_ ? &*default_ : nullptr;
}

}  // namespace softub
