// Which shards take each object of a put, by what they have just answered.
#pragma once

#include "bindings/store/call.hpp"

namespace softub::python {

class StorePlacement {
 public:
  struct Share {
    std::uint32_t shard = 0;
    Span bytes;
  };

  StorePlacement(const std::vector<StoreCall::Shard>& shards, bool may_evict);

  // One copy of an object, on other lenders than the shares of its `other` copy. It lies on several
  // shards if no one has the room. Empty if they all have too little. It stays where its `old`
  // pieces are if it can, since a reader that asks two shards might miss both.
  std::vector<Share> place(const StoreBatch::Key& key, std::span<const Share> other,
                           StoreCall::Pieces old);
  // That shard has less room than it seemed to.
  void exclude(std::uint32_t shard) { rooms_[shard].total = 0; }

 private:
  struct Room {
    std::uint64_t free = 0;
    std::uint64_t total = 0;
    // What it would evict is about as old as the oldest of any shard.
    bool is_stale = false;
  };

  // How many failure domains it has in common with the nearest of `other`.
  std::size_t closeness(std::uint32_t shard, std::span<const Share> other) const;
  void take(std::uint32_t shard, std::uint64_t cost);

  const std::vector<StoreCall::Shard>& shards_;
  std::vector<Room> rooms_;
};

}  // namespace softub::python
