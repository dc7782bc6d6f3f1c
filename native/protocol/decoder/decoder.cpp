#include "protocol/decoder/decoder.hpp"

#include <algorithm>

namespace softub {
namespace {

constexpr std::uint64_t slot_size = std::uint64_t{1} << 35;
constexpr std::uint32_t l1_entries = 4096;

std::uint32_t index_in_slot(std::uint64_t address) {
  return address % slot_size / Decoder::granule;
}

}  // namespace

bool Decoder::map(std::uint64_t address, std::uint64_t size, const Descriptor& first) {
  const std::uint64_t shift = first.uba - address;
  if (size == 0 || address >= address_limit || size > address_limit - address ||
      shift % alignment != 0) {
    return false;
  }
  const std::uint64_t last = address + size - 1;
  l0_.resize(std::max<std::size_t>(l0_.size(), last / slot_size + 1));
  for (std::uint64_t start = address - address % slot_size; start <= last; start += slot_size) {
    // The base may wrap below zero, and adding PA[34:0] then wraps back.
    const Entry entry{
        first.eid, (start + shift) >> 12, first.token_id, first.token_value, first.tpg, true};
    l0_[start / slot_size].map(index_in_slot(std::max(address, start)),
                               index_in_slot(std::min(last, start + slot_size - 1)), entry);
  }
  return true;
}

std::optional<Decoder::Descriptor> Decoder::translate(std::uint64_t address) const {
  if (address / slot_size >= l0_.size()) return {};
  const Entry* entry = l0_[address / slot_size].find(index_in_slot(address));
  if (entry == nullptr || !entry->valid) return {};
  return Descriptor{entry->eid, entry->token_id, entry->token_value,
                    (entry->uba_base << 12) + address % slot_size, entry->tpg};
}

void Decoder::Slot::map(std::uint32_t first, std::uint32_t last, const Entry& entry) {
  if (range.valid && (last < base || limit < first)) {
    map_in_l1(first, last, entry);
    return;
  }
  // The range entry is about to be replaced, and what is left of its run must stay mapped.
  if (range.valid && (base < first || last < limit)) map_in_l1(base, limit, range);
  range = entry;
  base = first;
  limit = last;
}

void Decoder::Slot::map_in_l1(std::uint32_t first, std::uint32_t last, const Entry& entry) {
  for (std::uint32_t index = first; index <= last; ++index) {
    std::vector<Entry>& table = l1[index / l1_entries];
    table.resize(l1_entries);
    table[index % l1_entries] = entry;
  }
}

const Decoder::Entry* Decoder::Slot::find(std::uint32_t index) const {
  if (range.valid && base <= index && index <= limit) return &range;
  const std::vector<Entry>& table = l1[index / l1_entries];
  return table.empty() ? nullptr : &table[index % l1_entries];
}

}  // namespace softub
