// The Home's memory management unit: it turns {EID, TokenID, UBA} into memory, or refuses.
// Its tables never cross the wire, so they are maps with the specification's behaviour.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <unordered_map>

#include "protocol/packet/packet.hpp"

namespace softub {

// MAPT permission bits.
enum Rights : std::uint8_t { may_write = 1, may_read = 2, may_atomic = 4, all_rights = 7 };

inline constexpr std::uint32_t token_id_limit = 1U << 20;

// Address ranges that do not overlap, exact to the byte.
template <typename Value>
class RangeMap {
 public:
  struct Range {
    std::uint64_t base = 0;
    std::uint64_t size = 0;
    Value value;
  };

  // False if the range is empty, wraps or overlaps another.
  bool insert(std::uint64_t base, std::uint64_t size, Value value) {
    if (base + size <= base) return false;
    const auto next = by_end_.upper_bound(base);
    if (next != by_end_.end() && next->second.base < base + size) return false;
    by_end_.emplace_hint(next, base + size, Range{base, size, value});
    return true;
  }

  void erase(std::uint64_t address) {
    if (const Range* range = find(address)) by_end_.erase(range->base + range->size);
  }

  Range* find(std::uint64_t address) {
    const auto it = by_end_.upper_bound(address);
    return it != by_end_.end() && it->second.base <= address ? &it->second : nullptr;
  }

  template <typename Predicate>
  bool any_of(Predicate wanted) const {
    return std::ranges::any_of(by_end_,
                               [&](const auto& entry) { return wanted(entry.second.value); });
  }

 private:
  std::map<std::uint64_t, Range> by_end_;
};

// A MATT maps extents, not pages, so registering costs the same at any size.
struct Translation {
  std::uint64_t output = 0;
  std::uint8_t rights = all_rights;
};
using Matt = RangeMap<Translation>;

struct Permission {
  std::uint8_t rights = 0;
  bool exclusive = false;
  bool checks_token = true;
  std::uint32_t primary = 0;
  std::uint32_t backup = 0;

  bool accepts(std::optional<std::uint32_t> token) const {
    return !checks_token || token == primary || token == backup;
  }
};
using Mapt = RangeMap<Permission>;

struct TctEntry {
  Matt matt;
  Mapt mapt;
  bool checks_mapt = true;
  bool exclusive = false;
};

// ST_MODE.
enum class Stages : std::uint8_t { refuse = 0, first = 5, second = 6, both = 7 };

struct TectEntry {
  Stages stages = Stages::first;
  bool checks_mapt = true;
  std::unordered_map<std::uint32_t, TctEntry> tct;
  Matt second_stage;
};

struct Access {
  Eid entity;
  std::uint32_t token_id = 0;
  std::optional<std::uint32_t> token_value;
  std::uint64_t address = 0;
  std::uint64_t length = 0;
  Rights right = may_read;
  bool exclusive = false;
};

enum class Refusal : std::uint8_t {
  none,
  entity,
  stages,
  token_id,
  exclusive,
  range,
  token_value,
  right,
  translation,
};

class Ummu {
 public:
  struct Result {
    Refusal refusal = Refusal::none;
    // The start of the access, as far as it is contiguous.
    ByteSpan memory;
  };

  // Checks the whole access. One of no length passes without a look at the tables.
  Result translate(const Access& access);

  // Calls visit(piece, offset) for each contiguous piece, or for none if the access is refused.
  template <typename Visitor>
  Refusal for_each_piece(Access access, Visitor visit) {
    for (std::uint64_t done = 0; access.length != 0;) {
      const Result result = translate(access);
      if (result.refusal != Refusal::none) return result.refusal;
      visit(result.memory, done);
      done += result.memory.size();
      access.address += result.memory.size();
      access.length -= result.memory.size();
    }
    return Refusal::none;
  }

  // Whether the sender of the request at hand is kept from memory and queues that check no token.
  bool refuses_tokenless() const { return admits_tokenless && !admits_tokenless(); }

  std::map<Eid, TectEntry> tect;
  // Set by a carrier that does not trust all its peers.
  std::function<bool()> admits_tokenless;
};

}  // namespace softub
