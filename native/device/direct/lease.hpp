#pragma once

#include <climits>

#include "device/direct/user.hpp"
#include "protocol/transaction/atomics.hpp"

namespace softub {

// The Home's permission to touch one segment with this process's own CPU. Once it has begun, any
// thread may use it without the device's lock. Whatever it cannot do is left to packets, so that
// only the Home's UMMU ever refuses.
class Lease : public std::enable_shared_from_this<Lease> {
 public:
  enum class Outcome : std::uint8_t { done, more, use_packets, bad_memory };
  // The most that is copied between two checks that the lease stands.
  static constexpr std::uint64_t chunk = 4 << 20;
  struct Piece {
    std::byte* local;
    std::uint64_t address;
    std::uint64_t size;
  };
  static constexpr std::size_t max_copies = IOV_MAX;

  Lease(std::shared_ptr<UserLink> link, std::uint32_t slot);
  ~Lease() { link_->return_slot(slot_); }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  void begin(const LinkMessage& attached, const Fd& file);
  bool answered() const { return answered_; }
  const char* describe() const;
  bool mapped() const { return memory_ != nullptr; }

  // Whether copies between it and `local` are for a DmaRun, and not for the calls below.
  bool is_accelerated(const std::byte* local) const {
    return on_accelerator(base_ | reinterpret_cast<std::uintptr_t>(local));
  }

  // Whether advance() can do some of the request.
  bool serves(const Request& request) const;
  // Does the next chunk, and adds it to `issued`.
  Outcome advance(Request& request);

  // One piece of at most a chunk. If `stream`, it is part of a copy too large for the cache.
  Outcome write(std::uint64_t address, const std::byte* data, std::uint64_t size,
                bool stream = false);
  Outcome read(std::uint64_t address, std::byte* data, std::uint64_t size, bool stream = false);
  // Does them in turn, in one system call at most: up to max_copies and a chunk, out of `total`
  // bytes. False if some may not have moved, which advance() then does or explains.
  bool copy_many(bool writing, std::span<const Piece> pieces, std::uint64_t total);
  Outcome atomic(Opcode opcode, AtomicFunction function, std::uint64_t address, std::uint32_t width,
                 const std::byte* operands, std::byte* old);

  // For a writer that will soon use the pages near these too.
  void prefault_around(std::uint64_t address, std::uint64_t size);

  // For windows. Whether mapping the range would show nothing but what the lease covers.
  bool covers_pages(std::uint64_t address, std::uint64_t size, std::uint64_t page_size) const;
  std::byte* find(std::uint64_t address) const { return memory_ + (address - base_); }
  // From an enter() that succeeds until leave(), the Home's revocation waits.
  bool enter();
  void leave() { word_.fetch_sub(1, std::memory_order_release); }
  // A use that outlasts the link, which then does not wait for it to leave.
  void count_lasting(int change) { link_->count_view(slot_, change); }
  bool is_diverted() const { return (word_.load() & LinkMemory::diverted) != 0; }
  bool is_barred() const { return (word_.load() & LinkMemory::barred) != 0; }
  bool home_is_alive() const { return beacon_.lit(); }
  bool stands() const { return (word_.load() & LinkMemory::ended) == 0 && home_is_alive(); }

  // For an accelerator's memory. Why this process can have no view of it, or null. That maps it.
  const char* view_obstacle() const;
  // With the device's lock. The Home's own memory, or null if the lease does not allow loads and
  // stores there. It cannot be recalled, so the Home's revocation waits for as long as it lives.
  std::shared_ptr<std::byte> view(std::uint64_t address, std::uint64_t size);

 private:
  friend class DmaRun;

  bool covers(std::uint64_t address, std::uint64_t size, Rights right) const {
    const std::uint64_t offset = address - base_;
    return (rights_ & right) != 0 && offset <= size_ && size <= size_ - offset;
  }
  template <bool is_atomic = false, typename Action>
  Outcome while_granted(Action action);
  void store(std::uint64_t address, const std::byte* data, std::uint64_t size, bool stream);
  void load(std::uint64_t address, std::byte* data, std::uint64_t size, bool stream);
  Outcome cross_many(bool writing, std::span<const Piece> pieces);
  void prefault(std::uint64_t address, std::uint64_t size, bool writing);
  Outcome read_reduce(const Request& request, std::uint32_t size);
  Outcome cross(bool writing, std::uint64_t address, std::byte* data, std::uint64_t size);

  Outcome accelerate(Request& request, const Buffers& local, std::uint64_t length);
  void begin_on_accelerator(const Fd& file);
  const char* describe_accelerator() const;

  std::atomic<std::uint32_t>& word_;
  const Beacon& beacon_;
  const StallGuard::Word& home_stall_;
  std::uint64_t base_ = 0;
  std::uint64_t size_ = 0;
  std::uint8_t rights_ = 0;
  bool answered_ = false;
  // The segment has no bytes after those of the lease.
  bool reaches_end_ = false;
  std::byte* memory_ = nullptr;  // where base_ is in the mapping
  std::shared_ptr<Mapping> mapping_;
  std::shared_ptr<PinnedMemory> pinned_;
  std::shared_ptr<ExportedMemory> exported_;
  // For each block of the mapping, whether it has been prefaulted.
  std::unique_ptr<std::atomic<bool>[]> prefaulted_;
  std::shared_ptr<UserLink> link_;
  std::uint32_t slot_;
};

}  // namespace softub
