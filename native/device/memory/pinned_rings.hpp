#pragma once

#include "accelerator/accelerator.hpp"
#include "protocol/transaction/staging.hpp"

namespace softub {

// A device's staging: for each accelerator that it uses, a stream, a ring of pinned memory for
// loads and another for stores. Every call needs the device's lock.
class PinnedRings final : public Staging {
 public:
  // Room for about 30 channels to load ahead. With more, some bytes are loaded twice.
  static constexpr std::uint64_t load_capacity = 32 << 20;
  static constexpr std::uint64_t store_capacity = 1 << 20;

  // Makes the rings for that memory's accelerator, or throws. No packet could report that.
  void prepare(const std::byte* memory);
  void wait_for_loads() override;

 private:
  struct Rings {
    // The bytes at a position lie at that modulo the capacity.
    std::byte* load_at(std::uint64_t position) const {
      return pinned.get() + position % load_capacity;
    }
    void start_stores();
    void start_loads();
    void wait_for_load(std::uint64_t position);
    // False if `action` throws. Nothing is then queued or running, and no earlier load is valid.
    template <typename Action>
    bool attempt(Action action);

    std::unique_ptr<Stream> stream;
    std::shared_ptr<std::byte> pinned;

    std::vector<Copy> stores;
    // Of the stores since they last landed: their bytes, and those that have been started.
    std::uint64_t stored = 0;
    std::uint64_t started = 0;
    bool lost_stores = false;
    // After a failure each store lands by itself, so that its own request hears of the next.
    bool cautious = false;

    std::vector<Copy> loads;
    // Those that have been started, each with the position at which it ends.
    Fifo<std::pair<std::uint64_t, std::unique_ptr<Event>>> batches;
    std::uint64_t valid_from = load_capacity;
    std::uint64_t loaded_until = load_capacity;
    std::uint64_t head = load_capacity;
  };

  bool queue_store(std::byte* to, ByteView data) override;
  bool wait_for_stores() override;
  std::uint64_t queue_load(const Buffers& from, std::uint64_t offset, std::uint32_t size) override;
  void start_loads() override;
  const std::byte* loaded(std::uint64_t found_by) override;
  static void land(Rings& rings);

  // By accelerator. Those that it does not use have no stream.
  std::vector<Rings> rings_;
};

}  // namespace softub
