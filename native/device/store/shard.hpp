// One shard of a store: a header, a table of buckets and a heap, in one segment. Only its Home
// changes the index, a whole message at a time, so no client can stop or die half way through.
#pragma once

#include <functional>

#include "device/store/heap.hpp"
#include "protocol/base/time.hpp"

namespace softub::store {

inline constexpr std::uint64_t min_shard_size = 1 << 20;
inline constexpr std::uint64_t max_shard_size = std::uint64_t{64} << 30;
inline constexpr std::chrono::microseconds lease_length = 10s;

// The bytes of a segment of this size that objects can take.
std::uint64_t room_in(std::uint64_t segment_size);

// Who is asking, and when.
struct Asker {
  // It differs from one Home to the next, whose clocks have nothing in common.
  std::uint64_t home = 0;
  Instant now;
  std::uint32_t token_id = 0;
  std::uint32_t token_value = 0;
  // Whether the holder of that ticket may still write to the shard.
  std::function<bool(std::uint32_t id, std::uint32_t value)> may_write;
};

// Carries out a message, and fills `answer`, which is as long. False if the memory is no shard of
// this version.
bool serve(ByteSpan shard, const Asker& asker, ByteView message, ByteSpan answer);

}  // namespace softub::store
