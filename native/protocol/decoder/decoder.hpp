// The UB decoder: from a local physical address to the EID, TokenID and UBA behind it.
#pragma once

#include <optional>
#include <vector>

#include "protocol/packet/packet.hpp"

namespace softub {

// PA[43:35] picks an L0 slot. Its range entry serves one run of granules by itself. For the others,
// PA[34:32] picks an L1 table, and PA[31:20] an entry of that.
class Decoder {
 public:
  static constexpr std::uint64_t granule = 1 << 20;
  static constexpr std::uint64_t address_limit = std::uint64_t{1} << 44;
  // An entry has no room for the low 12 bits of a UBA, which are therefore those of the PA.
  static constexpr std::uint64_t alignment = 4096;

  // A UB memory descriptor, with what it takes to use it.
  struct Descriptor {
    Eid eid;
    std::uint32_t token_id = 0;
    std::uint32_t token_value = 0;
    std::uint64_t uba = 0;
    // Which of the initiator's ways to a peer the request takes.
    std::uint32_t tpg = 0;
  };

  // Points every granule that the range touches, so that `address` gives `first`. False if the
  // range is empty or too high, or the two addresses are not aligned alike.
  bool map(std::uint64_t address, std::uint64_t size, const Descriptor& first);
  std::optional<Descriptor> translate(std::uint64_t address) const;

 private:
  struct Entry {
    Eid eid;
    std::uint64_t uba_base = 0;
    std::uint32_t token_id = 0;
    std::uint32_t token_value = 0;
    std::uint32_t tpg = 0;
    bool valid = false;
  };
  struct Slot {
    // Granules are numbered within the slot, and the limit is inclusive.
    void map(std::uint32_t first, std::uint32_t last, const Entry& entry);
    void map_in_l1(std::uint32_t first, std::uint32_t last, const Entry& entry);
    const Entry* find(std::uint32_t index) const;

    Entry range;
    std::uint32_t base = 0;
    std::uint32_t limit = 0;
    std::array<std::vector<Entry>, 8> l1;
  };

  std::vector<Slot> l0_;
};

}  // namespace softub
