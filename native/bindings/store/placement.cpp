#include "bindings/store/placement.hpp"

#include "protocol/base/random.hpp"

namespace softub::python {
namespace {

constexpr std::size_t same_lender = std::tuple_size_v<decltype(StoreShard::domains)>;

}  // namespace

StorePlacement::StorePlacement(const std::vector<StoreCall::Shard>& shards, bool may_evict)
    : shards_(shards), rooms_(shards.size()) {
  std::uint64_t longest_idle = 0;
  for (const StoreCall::Shard& shard : shards) {
    if (!shard.has_failed) longest_idle = std::max(longest_idle, shard.answer.idle);
  }
  for (std::size_t s = 0; s < shards.size(); ++s) {
    const store::Answer& answer = shards[s].answer;
    if (shards[s].has_failed) continue;
    // With no margin, every writer would turn to the same shard.
    rooms_[s] = {answer.free, answer.free + (may_evict ? answer.evictable : 0),
                 answer.idle >= longest_idle - longest_idle / 8};
  }
}

std::size_t StorePlacement::closeness(std::uint32_t shard, std::span<const Share> other) const {
  std::size_t most = 0;
  for (const Share& share : other) {
    const auto& mine = shards_[shard].listed.domains;
    const auto differs = std::ranges::mismatch(mine, shards_[share.shard].listed.domains).in1;
    most = std::max<std::size_t>(most, differs - mine.begin());
  }
  return most;
}

void StorePlacement::take(std::uint32_t shard, std::uint64_t cost) {
  rooms_[shard].free -= std::min(cost, rooms_[shard].free);
  rooms_[shard].total -= cost;
}

std::vector<StorePlacement::Share> StorePlacement::place(const StoreBatch::Key& key,
                                                         std::span<const Share> other,
                                                         StoreCall::Pieces old) {
  const std::uint64_t cost = store::cost_of(key.text_size, key.buffer_size);
  // The last makes writers of one key meet, and spreads the keys over shards that are alike.
  const auto rank = [&](std::uint32_t s) {
    const bool evicts = rooms_[s].free < cost;
    return std::tuple(closeness(s, other),
                      std::ranges::count(old, s, &StoreCall::Piece::shard) == 0, evicts,
                      evicts && !rooms_[s].is_stale, shards_[s].listed.distance,
                      Random(key.digest.low + shards_[s].listed.number).next());
  };
  std::optional<std::uint32_t> best;
  for (std::uint32_t s = 0; s < shards_.size(); ++s) {
    if (rooms_[s].total >= cost && closeness(s, other) < same_lender &&
        (!best || rank(s) < rank(*best))) {
      best = s;
    }
  }
  if (best) {
    take(*best, cost);
    return {{*best, {0, key.buffer_size}}};
  }

  std::vector<std::uint32_t> roomiest;
  for (std::uint32_t s = 0; s < shards_.size(); ++s) {
    if (closeness(s, other) < same_lender) roomiest.push_back(s);
  }
  std::ranges::sort(roomiest, std::greater{}, [&](std::uint32_t s) { return rooms_[s].total; });
  std::vector<Share> shares;
  std::uint64_t placed = 0;
  for (const std::uint32_t s : roomiest) {
    // Each of its extents has a node, and the shortest are not used.
    const std::uint64_t overhead = store::cost_of(key.text_size, rooms_[s].total / 256);
    if (placed == key.buffer_size || rooms_[s].total <= overhead) break;
    shares.push_back({s, {placed, std::min(rooms_[s].total - overhead, key.buffer_size - placed)}});
    placed = shares.back().bytes.end();
  }
  if (placed < key.buffer_size) return {};
  for (const Share& share : shares)
    take(share.shard, store::cost_of(key.text_size, share.bytes.size));
  return shares;
}

}  // namespace softub::python
