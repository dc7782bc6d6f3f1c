// A shard's allocator. Its state is in the shard, which moves with a drain and which any holder of
// a ticket can write to. So every reference is checked, and every walk has a limit.
#pragma once

#include <exception>

#include "device/store/messages.hpp"
#include "protocol/base/bytes.hpp"

namespace softub::store {

// The unit at which a node starts. 0 is none.
using Ref = std::uint32_t;

// Thrown where a shard makes no sense.
struct Damaged : std::exception {};

// What the first extent of an object says about it.
struct Object {
  enum Place : std::uint8_t { reserved, evictable, leased, pinned };

  KeyDigest digest;
  std::uint64_t version;
  std::uint64_t size;
  std::uint64_t start;
  std::uint64_t length;
  // The last call to use it. Until the commit, that is its writer's.
  std::uint64_t call;
  // On the shard's clock: its last use, or the start of its lease.
  std::uint64_t used_at;
  // Its writer's ticket.
  std::uint32_t token_id;
  std::uint32_t token_value;
  // The next in its bucket.
  Ref chain;
  // How often the shard had been cleared when it was reserved.
  std::uint32_t generation;
  std::uint32_t serial;
  std::uint32_t tag;
  std::uint16_t key_size;
  Place place;
  std::uint8_t leases;
  // A remove has overtaken its writer.
  std::uint8_t is_removed;
};

// The start of each extent, used or free.
struct Node {
  std::uint32_t units;
  std::uint32_t units_before;
  // In the list that it is on.
  Ref previous;
  Ref next;
  Ref next_extent;
  std::uint32_t is_free;
  // Of all the extents from this one on.
  std::uint32_t extents;
  std::uint32_t total_units;
  Object object;
};
static_assert(sizeof(Node) <= node_size);

struct List {
  std::uint64_t bytes() const { return units * unit; }

  Ref first;
  Ref last;
  std::uint64_t units;
  std::uint64_t count;
};

class Heap {
 public:
  struct State {
    Ref end;
    // By the power of two of their units.
    std::array<List, 32> free;
  };

  // Nodes lie from the unit `begin` of `memory` on.
  Heap(ByteSpan memory, Ref begin, State& state);

  // Makes one free extent of at most `bytes`, and returns its size.
  std::uint64_t format(std::uint64_t bytes);
  // One extent if there is such, or else several, that have `bytes` after their nodes. 0 if not.
  Ref allocate(std::uint64_t bytes);
  void release(Ref first);
  std::uint64_t free_bytes() const;

  Node& at(Ref ref);
  // The bytes after a node.
  Extent contents(Ref ref) { return {ref + node_units, at(ref).units - node_units}; }
  void append(List& list, Ref ref);
  void unlink(List& list, Ref ref);
  // Moves all of `from` to the end of `to`.
  void splice(List& to, List& from);

 private:
  static constexpr std::uint32_t node_units = node_size / unit;
  // Shorter extents are not worth a request each. One of 2^6 units also has room for any key.
  static constexpr std::size_t least_gathered = 6;

  List& free_list(std::uint32_t units);
  Ref find_fit(std::uint64_t units);
  void carve(Ref ref, std::uint32_t units);
  void make_free(Ref ref, std::uint32_t units, std::uint32_t units_before);

  std::byte* memory_;
  const Ref begin_;
  const Ref end_;
  State& state_;
  std::uint64_t steps_left_;
};

}  // namespace softub::store
