#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "protocol/network/address.hpp"

namespace softub {

using PortList = std::vector<std::uint16_t>;

// Egress ports. `backup` serves when none of those that a packet may take is up.
struct Ways {
  PortList shortest;
  PortList other;
  PortList backup;
  // Counts the packets sprayed over them.
  std::uint32_t turn = 0;
};

// The longest prefix wins, then an exact route to the destination's node, then the default.
class RouteTable {
 public:
  void add_prefix(std::uint32_t cna, std::uint32_t length, Ways ways);
  void add_exact(std::uint32_t cna, Ways ways) { exact_[node_cna(cna)] = std::move(ways); }
  void set_default(Ways ways) { default_ = std::move(ways); }
  // A packet that comes in by `in` and leaves by `out` moves up one virtual lane.
  void add_step(std::uint16_t in, std::uint16_t out);

  Ways* find(Address cna);
  bool steps(std::uint16_t in, std::uint16_t out) const {
    return in < steps_.size() && out < steps_[in].size() && steps_[in][out];
  }

 private:
  using Routes = std::unordered_map<std::uint32_t, Ways>;
  struct Prefixes {
    std::uint32_t ignored_bits = 0;
    Routes routes;
  };

  // Longest first.
  std::vector<Prefixes> prefixes_;
  Routes exact_;
  std::optional<Ways> default_;
  std::vector<std::vector<bool>> steps_;
};

}  // namespace softub
