// Messages to a store's shard, and a client that writes over its index.
#include <bit>

#include "device/store/shard.hpp"
#include "fuzz.hpp"

namespace softub::fuzz {

void shards(FuzzedDataProvider& input) {
  alignas(store::unit) static std::array<std::byte, store::min_shard_size> memory;
  memory.fill({});
  bool has_writers = true;
  store::Asker asker{.may_write = [&](std::uint32_t, std::uint32_t) { return has_writers; }};
  store::Ask ask;
  store::Answer answer;
  const auto run = [&](const store::Item& item) -> std::optional<store::Slot> {
    const std::array message{std::bit_cast<store::Slot>(ask), std::bit_cast<store::Slot>(item)};
    std::array<store::Slot, 2> out{};
    if (!store::serve(memory, asker, std::as_bytes(std::span(message)),
                      std::as_writable_bytes(std::span(out)))) {
      return {};
    }
    answer = std::bit_cast<store::Answer>(out[0]);
    return out[1];
  };
  const auto digest = [](std::uint64_t n) { return store::KeyDigest{n / 2 << 58, n}; };
  constexpr std::uint64_t digests = 32;
  REQUIRE(run({.op = store::Op::describe, .serial = 1, .length = 64 << 10}));
  const std::uint64_t capacity = answer.free;

  bool is_spoiled = false;
  while (input.remaining_bytes() != 0) {
    const auto choice = input.ConsumeIntegral<std::uint8_t>();
    if (choice == 255) {
      // The header, the buckets and the heap all lie within these bytes.
      memory[input.ConsumeIntegralInRange<std::size_t>(0, 80 << 10)] =
          std::byte{input.ConsumeIntegral<std::uint8_t>()};
      is_spoiled = true;
      continue;
    }
    ask.epoch += choice == 254 ? std::uint64_t{1} << store::epoch_shift : 0;
    asker.now = asker.now + (choice == 253 ? 11s : 0s);
    ask.call += choice % 2;
    ask.is_brief = choice == 252 ? 1 : 0;
    const auto small = [&] { return input.ConsumeIntegral<std::uint8_t>(); };
    const bool is_served =
        run({.digest = digest(small() % digests),
             .op = static_cast<store::Op>(choice / 2 % 10),
             .flags = small(),
             .key_size = small(),
             .serial = small(),
             .version = small(),
             .size = std::uint64_t{small()} << 56,
             .length = std::uint64_t{input.ConsumeIntegral<std::uint16_t>()} >> small() % 12,
             .index = small()})
            .has_value();
    REQUIRE(is_spoiled || (is_served && answer.free + answer.evictable <= capacity));
  }
  if (is_spoiled) return;

  // Nothing has leaked, and the free extents have joined again.
  has_writers = false;
  ask.is_brief = 0;
  ++asker.token_id;
  run({.op = store::Op::describe});
  for (std::uint64_t n = 0; n < digests; ++n) {
    run({.digest = digest(n), .op = store::Op::remove, .version = UINT64_MAX});
  }
  REQUIRE(answer.free == capacity);
  const auto whole = run({.op = store::Op::reserve, .length = capacity - store::node_size});
  REQUIRE(whole && std::bit_cast<store::Entry>(*whole).extents == 1);
}

}  // namespace softub::fuzz
