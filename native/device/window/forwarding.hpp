#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "device/window/layout.hpp"

namespace softub {

// Tells a window's heirs where its memory has moved to, or holds a copy once that is given up. It
// is in shared memory, so the heirs in forked children see what their parent writes.
class Forwarding {
 public:
  // With `has_room`, it reserves addresses for a copy.
  Forwarding(const Layout& layout, bool has_room);
  ~Forwarding();
  Forwarding(const Forwarding&) = delete;
  Forwarding& operator=(const Forwarding&) = delete;

  // For the process that made it. An extent's heirs use its first copy.
  void set(std::size_t index, const Extent& extent);
  void set_moving(std::size_t index, bool is_moving);
  // The window's bytes are to be put here, and then keep() makes them final.
  ByteSpan room() const;
  void keep();

  // For heirs. It changes whenever what the others return does.
  std::uint64_t version() const { return header_->version; }
  // Whether a change is under way, in a process that is alive.
  bool is_changing() const;
  // Empty unless that is still its version.
  std::optional<std::vector<Extent>> extents(std::uint64_t version) const;
  // The copy, laid out as the window's area, or null.
  std::byte* kept() const { return header_->is_kept ? copy_ : nullptr; }

 private:
  using Word = std::atomic<std::uint64_t>;
  struct Header {
    // Odd while a place is being written.
    Word version, moves, is_kept;
  };
  struct Place {
    Word eid_high, eid_low, token_id, token_value, address, size;
  };

  const Range bytes_;
  const std::size_t count_;
  const pid_t owner_;
  ByteSpan memory_;
  Header* header_ = nullptr;
  Place* places_ = nullptr;
  std::byte* copy_ = nullptr;
  std::mutex writing_;
  std::set<std::size_t> moving_;
};

}  // namespace softub
