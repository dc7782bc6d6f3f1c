// The keys and buffers of one call on a store, and what has become of each key.
#pragma once

#include "bindings/plan.hpp"
#include "device/store/messages.hpp"

namespace softub::python {

// It is made and destroyed with the GIL. A call may run it several times, each for the keys that
// are not settled.
struct StoreBatch {
  enum class Verb : std::uint8_t { look_up, get, read, fetch, put, remove };
  // As softub.store.Outcome numbers them. `none` is a miss, or a put that reached no shard.
  enum class Outcome : std::uint8_t {
    none,
    done,
    exists,
    full,
    too_large,
    dropped,
    wrong_size,
    wrong_tag,
  };
  struct Key {
    store::KeyDigest digest;
    // Where its text is in `texts`, and its parts in `parts`.
    std::size_t text = 0;
    std::size_t first_part = 0;
    std::size_t end_part = 0;
    std::uint64_t buffer_size = 0;
    // Where a read starts, and the size of the object that was found.
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    std::uint32_t tag = 0;
    std::uint16_t text_size = 0;
    Outcome outcome = Outcome::none;
    // For a put that has a key twice: the place of the one that is stored.
    std::optional<std::uint32_t> twin;
  };
  static constexpr std::size_t max_keys = 1 << 20;

  // With `named`, keys have a limit and are stored with their objects.
  StoreBatch(Verb what, nb::handle given_keys, std::uint8_t item_flags, bool named);
  StoreBatch(const StoreBatch&) = delete;
  StoreBatch& operator=(const StoreBatch&) = delete;

  // For each key a buffer or a list of them; one buffer with a row for each; or raw addresses.
  // With `block_size`, each key's must add up to that.
  void take_buffers(nb::handle buffers, bool must_be_apart, std::uint64_t block_size);
  void take_rows(nb::handle rows, std::uint64_t block_size);
  void take_addresses(nb::handle addresses, nb::handle sizes);
  // Gives a key of a fetch a bytes object of its size.
  void allocate(Key& key);

  bool is_settled(const Key& key) const {
    return key.twin || (key.outcome != Outcome::none && !must_reach_all);
  }

  const Verb verb;
  const std::uint8_t flags;
  // Every copy of each key has to be found.
  const bool must_reach_all;
  std::uint8_t copies = 1;
  // The lower half of the versions that it puts, in every try. 0 until the first.
  std::uint32_t mark = 0;
  std::vector<Key> keys;
  // Each is padded to whole units.
  std::vector<std::byte> texts;
  std::vector<ByteSpan> parts;
  bool has_accelerated_parts = false;
  std::shared_ptr<StreamOrder> after_streams;
  // What a fetch has made, by the key's place.
  std::vector<nb::object> values;
  // Totals for the handle's counters.
  std::uint64_t evicted = 0;
  std::uint64_t overwritten = 0;
  std::uint64_t single_copies = 0;

 private:
  void pair_twins();
  void add_part(Key& key, ByteSpan part);
  void check_size(const Key& key, std::uint64_t block_size) const;
  void check_apart() const;

  std::vector<Pin> pins_;
};

}  // namespace softub::python
