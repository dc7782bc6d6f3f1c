#pragma once

#include "device/direct/lease.hpp"

namespace softub {

// Reads or writes that have an accelerator's memory at either end, and that it makes together
// under any of the leases on one Home. Those leases count as in use while it lives.
class DmaRun {
 public:
  // What one run should take at most. Where the CPU has no part, that is a few milliseconds.
  static constexpr std::uint64_t max_bytes = 256 << 20;
  static constexpr std::size_t max_pieces = 16384;

  explicit DmaRun(bool writing) : writing_(writing) {}
  ~DmaRun();
  DmaRun(const DmaRun&) = delete;
  DmaRun& operator=(const DmaRun&) = delete;

  // False if it cannot join those before it, or, if it is the first, needs packets.
  bool add(Lease& lease, const Lease::Piece& piece);
  // False if some may not have moved. Packets then move them, or meet the same failure.
  bool finish();

 private:
  // Where the Home's memory is: mapped here, on an accelerator, or only in its own process.
  enum class Reach : std::uint8_t { mapped, exported, cross };
  struct Entered {
    Lease* lease;
    // Its first byte. Null if that cannot be reached.
    std::shared_ptr<std::byte> start;
    std::shared_ptr<PinnedBlocks> pinned;
  };

  const Entered* enter(Lease& lease, const std::byte* local);
  bool cross(std::span<const Copy> copies) const;

  const bool writing_;
  Reach reach_ = Reach::mapped;
  std::uint32_t local_tag_ = 0;
  // Sorted.
  std::vector<Entered> entered_;
  std::vector<Copy> copies_;
  bool all_pinned_ = true;
};

}  // namespace softub
