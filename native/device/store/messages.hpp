// What a store's clients ask of a shard's Home, and what it answers. Each message is one packet: a
// header, and up to `max_items` items that are carried out in turn.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

namespace softub::store {

inline constexpr std::uint32_t protocol_version = 1;
inline constexpr std::uint32_t max_items = 15;
inline constexpr std::uint32_t max_key_size = 768;
// A shard's memory is counted in these.
inline constexpr std::uint64_t unit = 64;
inline constexpr std::uint64_t node_size = 128;

constexpr std::uint64_t whole_units(std::uint64_t bytes) {
  return (bytes + unit - 1) / unit * unit;
}
// What an object takes of a shard, if it lies in one extent. Its key comes before its bytes.
constexpr std::uint64_t cost_of(std::uint64_t key_size, std::uint64_t length) {
  return node_size + whole_units(key_size) + whole_units(length);
}

// Half of a key's SHA-256.
struct KeyDigest {
  friend auto operator<=>(const KeyDigest&, const KeyDigest&) = default;
  std::uint64_t high = 0;
  std::uint64_t low = 0;
};

// The upper bits of an epoch are the number of the newest shard that its clear concerns.
inline constexpr int epoch_shift = 40;

struct Ask {
  std::uint32_t version = protocol_version;
  // The highest number of a shard, and the epoch of the last clear, that the client knows of.
  std::uint32_t newest_shard = 0;
  std::uint64_t epoch = 0;
  // This call's number, and the lowest of those that its client still has under way.
  std::uint64_t call = 0;
  std::uint64_t oldest_call = 0;
  // If it is not 0, each item is a BriefItem, which stands for finds with these flags.
  std::uint32_t is_brief = 0;
  std::uint32_t brief_flags = 0;
  std::array<std::uint64_t, 3> reserved{};
};

struct Answer {
  std::uint32_t newest_shard = 0;
  // How many objects this message has evicted.
  std::uint32_t evicted = 0;
  std::uint64_t epoch = 0;
  std::uint64_t free = 0;
  std::uint64_t evictable = 0;
  // The microseconds since the next object to be evicted was used.
  std::uint64_t idle = 0;
  std::array<std::uint64_t, 3> reserved{};
};

enum class Op : std::uint8_t {
  find,
  // Whether `serial` is still there, so that what has been read of it is right.
  confirm,
  // The extents of `serial`, from number `index` on.
  extents,
  reserve,
  // Makes the reservation `serial` visible.
  commit,
  abort,
  // Unless its version is `version` or a later one.
  remove,
  // The first object whose digest is above `digest`, and whose upper half is at most `size`.
  next,
  // Also frees abandoned reservations. A blank shard is first given the number `serial`, a
  // capacity of at most `length`, and the settings `size` and `start`.
  describe,
};

enum Flag : std::uint8_t {
  use = 1,
  lease = 2,
  pin = 4,
  unpin = 8,
  replace = 16,
  evict_nothing = 32
};

struct Item {
  KeyDigest digest;
  Op op = Op::find;
  std::uint8_t flags = 0;
  std::uint16_t key_size = 0;
  std::uint32_t serial = 0;
  std::uint64_t version = 0;
  // The object's size, and the piece of it that is for this shard.
  std::uint64_t size = 0;
  std::uint64_t start = 0;
  std::uint64_t length = 0;
  // The caller's own, such as an element type.
  std::uint32_t tag = 0;
  std::uint32_t index = 0;
};

// As wide as the room that it has, so that no byte of a result is padding.
enum class Verdict : std::uint16_t { absent, done, exists, full };

// Bytes of a shard, in units.
struct Extent {
  std::uint32_t start = 0;
  std::uint32_t units = 0;
};

// The result of most items. `extent` is the first of `extents`, and starts with the key.
struct Entry {
  Verdict verdict = Verdict::absent;
  std::uint16_t key_size = 0;
  std::uint32_t serial = 0;
  std::uint64_t version = 0;
  std::uint64_t size = 0;
  std::uint64_t start = 0;
  std::uint64_t length = 0;
  Extent extent;
  std::uint32_t extents = 0;
  std::uint32_t tag = 0;
  std::uint64_t is_pinned = 0;
};

// For a caller that will not read the objects, a quarter of a message does.
using BriefItem = std::array<KeyDigest, 4>;
struct BriefEntry {
  // 0 if there is none.
  std::uint64_t version;
  std::uint64_t size : 62;
  std::uint64_t is_pinned : 1;
  // The shard has only some of it.
  std::uint64_t is_piece : 1;
};
using BriefResult = std::array<BriefEntry, 4>;

// The results of `extents`, `next` and `describe`. The first is empty if the object has gone.
using ExtentList = std::array<Extent, 8>;
struct Listed {
  KeyDigest digest;
  Extent extent;
  std::uint32_t key_size = 0;
  std::uint32_t serial = 0;
  std::array<std::uint64_t, 4> reserved{};
};
struct Description {
  std::array<std::uint64_t, 2> settings{};
  std::uint64_t capacity = 0;
  std::uint64_t pinned = 0;
  std::uint64_t objects = 0;
  std::uint64_t hits = 0;
  std::uint64_t stored = 0;
  std::uint64_t evicted = 0;
};

// Any header, item or result.
using Slot = std::array<std::uint64_t, unit / 8>;

}  // namespace softub::store
