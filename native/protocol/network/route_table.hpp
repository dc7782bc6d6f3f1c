#pragma once

#include <optional>
#include <vector>

#include "protocol/base/number_map.hpp"
#include "protocol/base/prefetch.hpp"
#include "protocol/network/address.hpp"

namespace softub {

using PortList = std::vector<std::uint16_t>;

// Egress ports. `backup` serves when none of those that a packet may take is up.
struct Ways {
  PortList shortest;
  PortList other;
  PortList backup;
};

// The longest prefix wins, then an exact route to the destination's node, then the default.
class RouteTable {
 public:
  struct Entry {
    // What add_ways() returned.
    std::uint32_t ways = 0;
    // Counts the packets sprayed over them.
    std::uint32_t turn = 0;
    // Set if they are one shortest port and nothing else, which saves looking them up.
    std::optional<std::uint16_t> only;
  };

  // Many routes may share them.
  std::uint32_t add_ways(Ways ways);
  void add_prefix(std::uint32_t cna, std::uint32_t length, std::uint32_t ways);
  void add_exact(std::uint32_t cna, std::uint32_t ways) {
    exact_.set(cna >> entity_bits, entry_for(ways));
  }
  void set_default(std::uint32_t ways) { default_ = entry_for(ways); }
  // A packet that comes in by `in` and leaves by `out` moves up one virtual lane.
  void add_step(std::uint16_t in, std::uint16_t out);

  Entry* find(Address cna);
  void expect(Address cna) const {
    prefetch(prefixes_.empty() ? exact_.home(cna >> entity_bits) : prefixes_.data());
  }
  const Ways& ways(const Entry& entry) const { return ways_[entry.ways]; }
  bool steps(std::uint16_t in, std::uint16_t out) const {
    return in < steps_.size() && out < steps_[in].size() && steps_[in][out];
  }

 private:
  struct Prefixes {
    std::uint32_t ignored_bits = 0;
    NumberMap<Entry> routes;
  };

  Entry entry_for(std::uint32_t ways) const;

  // Longest first.
  std::vector<Prefixes> prefixes_;
  NumberMap<Entry> exact_;
  std::vector<Ways> ways_;
  std::vector<std::vector<bool>> steps_;
  std::optional<Entry> default_;
};

}  // namespace softub
