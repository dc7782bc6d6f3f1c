// One call on a store: a few rounds of the executor, each to all the shards that it concerns.
#pragma once

#include <bit>
#include <set>

#include "bindings/executor.hpp"
#include "bindings/store/batch.hpp"

namespace softub::python {

struct StoreCounters {
  template <typename Visit>
  void for_each(Visit visit) const {
    visit("hits", hits);
    visit("misses", misses);
    visit("overwritten", overwritten);
    visit("mismatched", mismatched);
    visit("stored", stored);
    visit("not_stored", not_stored);
    visit("single_copies", single_copies);
    visit("evicted", evicted);
    visit("bytes_read", bytes_read);
    visit("bytes_written", bytes_written);
  }

  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t overwritten = 0;
  std::uint64_t mismatched = 0;
  std::uint64_t stored = 0;
  std::uint64_t not_stored = 0;
  std::uint64_t single_copies = 0;
  std::uint64_t evicted = 0;
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_written = 0;
};

// What a handle knows between its calls. The GIL guards it.
struct StoreSession {
  std::uint32_t newest_shard = 0;
  std::uint64_t epoch = 0;
  std::uint64_t last_call = secure_random() >> 2;
  std::set<std::uint64_t> calls;
  StoreCounters counters;
};

// A shard as Python has found it.
struct StoreShard {
  nb::object import;
  std::uint32_t number = 0;
  std::uint32_t distance = 0;
  // Equal for shards that fail together, widest first. The last is the lender.
  std::array<std::uint32_t, 4> domains{};
  // What it last answered. The GIL guards it.
  mutable std::uint64_t free = 0;
};

// What a put needs to know of the shards that it was not given.
struct StoreExtent {
  // Of all shards, the silent too.
  std::uint64_t capacity = 0;
  bool is_all_given = false;
  // The room that the others were last known to have.
  std::uint64_t free_elsewhere = 0;
};

class StoreCall {
 public:
  struct Shard {
    const StoreShard& listed;
    // A copy, since another thread may close the import.
    Remote remote;
    bool has_failed = false;
    // Until the first, only its `free` is known.
    store::Answer answer;
    // This round's, with the caller's number for each.
    std::vector<store::Item> items;
    std::vector<std::uint32_t> owners;
    std::vector<store::Slot> messages;
  };
  // Some bytes of a key's object, on one shard.
  struct Piece {
    std::uint32_t key = 0;
    std::uint32_t shard = 0;
    store::Entry entry;
    // Those after the first.
    std::vector<store::Extent> extents;
    bool is_gone = false;
  };
  using Pieces = std::span<Piece>;
  using Failure = std::pair<std::uint32_t, CompletionObject>;
  struct TimedOut : std::exception {};

  StoreCall(StoreSession& session, const std::vector<const StoreShard*>& listed, double seconds,
            double max_silence);
  StoreCall(const StoreCall&) = delete;
  StoreCall& operator=(const StoreCall&) = delete;
  ~StoreCall();

  // Adds an item to the round. `owner` comes back with its result.
  void ask(std::uint32_t shard, std::uint32_t owner, const store::Item& item);
  // Runs the round: `data`, and behind that the items. Calls take(shard, owner, result) for each
  // item of a shard that has not failed.
  template <typename Result, typename Take>
  void run(Take take, const Plan* data = nullptr) {
    exchange(data);
    for (std::uint32_t s = 0; s < shards.size(); ++s) {
      Shard& shard = shards[s];
      for (std::size_t i = 0; i < shard.items.size() && !shard.has_failed; ++i) {
        take(s, shard.owners[i], std::bit_cast<Result>(result_of(shard, i)));
      }
      shard.items.clear();
      shard.owners.clear();
    }
  }

  // Asks every shard about these keys. The pieces come by key, and the latest version first.
  std::vector<Piece> locate(const StoreBatch& batch, std::span<const std::uint32_t> keys,
                            store::Item item);
  // The same for a find whose pieces will not be read. They lack their extents, serials and tags.
  std::vector<Piece> locate_briefly(const StoreBatch& batch, std::span<const std::uint32_t> keys,
                                    std::uint8_t flags);
  // Of one key's pieces, the nearest that make up its latest whole version, or none.
  std::vector<Piece*> choose(Pieces pieces) const;
  // Completes their lists of extents, in a round of its own if any needs that.
  void list_extents(const StoreBatch& batch, std::span<Piece* const> pieces);
  // Adds to `plan` what moves between a piece and the buffers of its key.
  static void add_transfer(Plan& plan, const StoreBatch& batch, const Piece& piece);

  void hold_gil() { executor_.hold_gil(); }
  bool has_injected_faults() const {
    return !shards.empty() && shards.front().remote.device->injector().active();
  }
  std::uint64_t epoch() const { return ask_.epoch; }
  std::uint64_t number() const { return ask_.call; }
  bool knows_every_shard() const { return ask_.newest_shard == first_newest_shard_; }

  std::vector<Shard> shards;
  std::vector<Failure> failures;
  std::uint64_t evicted = 0;
  // This process's own memory or device has failed, so no other shard would do better.
  bool has_failed_locally = false;

 private:
  // Other threads wait this long at most, and a busy one would take 5 ms to give the GIL back.
  static constexpr Duration with_gil = 250us;

  void exchange(const Plan* data);
  // Once one shard has been cleared, none may serve what it had before.
  bool has_missed_a_clear() const;
  void add_messages(Plan& plan, std::uint32_t index);
  static const store::Slot& result_of(const Shard& shard, std::size_t item);

  StoreSession& session_;
  store::Ask ask_;
  const std::uint32_t first_newest_shard_;
  const std::uint64_t first_epoch_;
  double seconds_;
  Plan questions_{Opcode::atomic_load, ask_function};
  Executor executor_;
};

// Calls visit(key, its pieces) for each of `keys`, which ascend.
template <typename Visit>
void for_each_key(std::span<const std::uint32_t> keys, StoreCall::Pieces pieces, Visit visit) {
  auto next = pieces.begin();
  for (const std::uint32_t key : keys) {
    const auto first = next;
    while (next != pieces.end() && next->key == key) ++next;
    visit(key, StoreCall::Pieces(first, next));
  }
}

// Each settles what it can of these keys, and returns those that are worth another try.
std::vector<std::uint32_t> get_objects(StoreCall& call, StoreBatch& batch,
                                       std::span<const std::uint32_t> keys);
std::vector<std::uint32_t> put_objects(StoreCall& call, StoreBatch& batch,
                                       std::span<const std::uint32_t> keys,
                                       const StoreExtent& whole);

}  // namespace softub::python
