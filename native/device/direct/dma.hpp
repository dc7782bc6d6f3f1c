// What a lease needs for copies that an accelerator makes. Any thread may use these.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "accelerator/accelerator.hpp"
#include "os/system.hpp"

namespace softub {

// It would keep a Home's memory from other uses after its lease has ended.
class DmaAccess {
 public:
  virtual ~DmaAccess() = default;
  // Copies that are under way keep what they use.
  virtual void end() = 0;
};

// A Home's host memory, mapped here and pinned where it lies, block by block as it is used.
class PinnedBlocks {
 public:
  static constexpr std::uint64_t block_size = 32 << 20;

  // Of `mapping`, only the pages that `used` touches.
  PinnedBlocks(std::shared_ptr<Mapping> mapping, ByteSpan used, bool writable);
  ~PinnedBlocks();
  PinnedBlocks(const PinnedBlocks&) = delete;
  PinnedBlocks& operator=(const PinnedBlocks&) = delete;

  struct Block {
    bool is_pinned;
    bool starts_here;
    std::uint64_t bytes_left;
  };
  // The block that has this byte, which is pinned now if it can be.
  Block pin(Accelerator& accelerator, const std::byte* memory);

 private:
  enum class State : std::uint8_t { untried, pinned, refused };

  std::shared_ptr<Mapping> mapping_;
  ByteSpan pages_;
  bool writable_;
  std::mutex mutex_;
  std::vector<std::atomic<State>> blocks_;
  Accelerator* pinner_ = nullptr;
};

// A lease's blocks, from its first copy by an accelerator until its end.
class PinnedMemory final : public DmaAccess {
 public:
  PinnedMemory(std::shared_ptr<Mapping> mapping, ByteSpan used, bool writable)
      : mapping_(std::move(mapping)), used_(used), writable_(writable) {}

  // Null once it has ended.
  std::shared_ptr<PinnedBlocks> blocks();
  void end() override;

  // Whether some block could not be pinned.
  std::atomic<bool> has_failed{false};

 private:
  std::mutex mutex_;
  std::shared_ptr<Mapping> mapping_;
  const ByteSpan used_;
  const bool writable_;
  std::shared_ptr<PinnedBlocks> blocks_;
};

// A Home's accelerator memory, as this process maps it.
class ExportedMemory final : public DmaAccess {
 public:
  // What the Home puts in the descriptor that comes with the lease.
  struct Record {
    Accelerator::Uuid uuid;
    Accelerator::Export exported;
    // From alloc(), so that no other buffer shares it or is given it later.
    bool is_allocated = false;
  };
  enum class State : std::uint8_t { untried, mapped, unreachable };

  // `own` is where the memory is, if its Home is in this process.
  ExportedMemory(const Record& record, std::byte* own) : record_(record), own_(own) {}

  // This process's number for the Home's accelerator, if it uses that already or may `start` to.
  Accelerator* find_accelerator(bool start);
  // Where the lease's first byte is for that accelerator. Null if it cannot reach it.
  std::shared_ptr<std::byte> map(Accelerator& accelerator);
  void end() override;

  bool is_allocated() const { return record_.is_allocated; }
  State state() const { return state_; }

 private:
  const Record record_;
  std::byte* const own_;
  std::mutex mutex_;
  Accelerator* same_ = nullptr;
  Deadline next_search_;
  std::map<std::uint32_t, std::shared_ptr<std::byte>> mappings_;
  bool ended_ = false;
  std::atomic<State> state_{State::untried};
};

}  // namespace softub
