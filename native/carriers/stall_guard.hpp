#pragma once

#include <atomic>
#include <memory>

#include "os/system.hpp"
#include "protocol/profile.hpp"

namespace softub {

// A thread can be stopped between checking a packet's stamp and storing its bytes, for so long that
// the request is reported as failed. It will still store them. Until it has, nobody else may touch
// this process's memory: neither its other devices nor, through shared memory, its direct users.
class StallGuard {
 public:
  // Counts the threads that are executing packets, below the time since which some were.
  class Word {
   public:
    bool is_stalled() const {
      const std::uint64_t word = value_.load(std::memory_order_acquire);
      return (word & count_mask) != 0 && is_old_now(word);
    }

   private:
    friend class StallGuard;
    static constexpr int count_bits = 24;
    static constexpr std::uint64_t count_mask = (1U << count_bits) - 1;
    static bool is_old(std::uint64_t word, Instant now) {
      return now - Instant{word & ~count_mask} >= stall_allowance;
    }

    // Out of line, so that a direct copy saves no registers for a call that it seldom makes.
    [[gnu::cold]] static bool is_old_now(std::uint64_t word);

    std::atomic<std::uint64_t> value_;
  };

  // Held while a thread executes packets that have arrived.
  class Scope {
   public:
    // `recently` is any earlier time.
    Scope(StallGuard& guard, Instant recently) : word_(guard.word()), now(enter(recently)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { word_.value_.fetch_sub(1, std::memory_order_release); }

   private:
    Instant enter(Instant recently);
    Word& word_;

   public:
    // The time for those packets. One from before they arrived would make old stamps look new.
    const Instant now;
  };

  // That of this process, which lasts while some device has it.
  static std::shared_ptr<StallGuard> get();

  const Fd& file() const { return memory_.file; }

 private:
  Word& word() const { return *reinterpret_cast<Word*>(memory_.mapping.data()); }

  SharedMemory memory_{"softub-stall-guard", sizeof(Word)};
};

}  // namespace softub
