// All that softub needs from a GPU's or NPU's runtime. Addresses in its memory are tagged.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "protocol/base/bytes.hpp"
#include "protocol/base/tagged_address.hpp"

namespace softub {

class AcceleratorError : public std::runtime_error {
 public:
  explicit AcceleratorError(const std::string& message, bool is_shortage = false)
      : std::runtime_error(message), out_of_memory(is_shortage) {}

  bool out_of_memory;
};

// Between an accelerator's memory, and that or pinned host memory.
struct Copy {
  std::byte* to;
  const std::byte* from;
  std::uint64_t size;
};

// Makes the last copy longer instead, if this one follows it at both ends.
void append_joined(std::vector<Copy>& copies, Copy next);

// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool has_passed() = 0;
  virtual void wait() = 0;
};

// Work that runs in order, beside the program's own. One thread uses it at a time.
class Stream {
 public:
  // Staging holds a device's lock, so it must not wait for the program's kernels. Bulk copies may
  // be made by a kernel, which is quicker with many small ones.
  enum class Use : std::uint8_t { staging, bulk };
  // The most that start() is given. The first of them run while the next are checked.
  static constexpr std::size_t copies_per_start = 200;

  virtual ~Stream() = default;

  // Starts them, after all earlier ones. Where two store to the same bytes, the later wins.
  void copy(std::span<const Copy> copies);
  virtual std::unique_ptr<Event> mark() = 0;
  virtual void wait() = 0;
  // As the runtime knows it.
  virtual std::uintptr_t handle() const = 0;

 private:
  // They may run in any order.
  virtual void start(std::span<const Copy> copies) = 0;
};

// One accelerator, as this process sees it. Any thread may use it. It is never destroyed.
class Accelerator {
 public:
  using Uuid = std::array<std::byte, 16>;
  // What another process needs to map some memory.
  struct Export {
    std::array<std::byte, 64> handle{};
    // Of the memory, in the allocation that the handle stands for.
    std::uint64_t offset = 0;
  };

  explicit Accelerator(std::uint32_t its_number) : number(its_number) {}
  virtual ~Accelerator() = default;

  virtual Uuid uuid() const = 0;
  // Whether this process has a context on it already. Making one takes time and much memory.
  virtual bool is_in_use() = 0;
  // The bytes that are free, and all that it has.
  virtual std::pair<std::uint64_t, std::uint64_t> capacity() = 0;

  // Zeroed, and exported with no other allocation's bytes.
  virtual std::byte* allocate(std::uint64_t size) = 0;
  virtual std::byte* allocate_pinned(std::uint64_t size) = 0;
  // For every accelerator. False if it cannot be done. No copy may cross its bounds.
  virtual bool pin(ByteSpan host, bool writable) = 0;
  // Empty for memory that other processes cannot map.
  virtual std::optional<Export> export_memory(ByteView memory) = 0;
  // Returns the start of the allocation, or null if this accelerator cannot reach it.
  virtual std::byte* map(const Export& exported) = 0;

  // These undo those, and may wait for all the work on the accelerator. See release_later.
  virtual void free(std::byte* memory) noexcept = 0;
  virtual void free_pinned(std::byte* memory) noexcept = 0;
  virtual void unpin(std::byte* host) noexcept = 0;
  virtual void unmap(std::byte* allocation) noexcept = 0;

  // Waits for all the program's work on it.
  virtual void wait_until_idle() noexcept = 0;
  virtual std::unique_ptr<Stream> make_stream(Stream::Use use) = 0;
  // The end of the work that one of the program's streams has now. Null if it has none.
  virtual std::unique_ptr<Event> mark(std::uintptr_t stream) = 0;

  const std::uint32_t number;
};

// What the runtime knows of an address.
struct Placement {
  enum Kind : std::uint8_t { unknown, pinned, accelerator };

  bool holds(std::uint64_t address, std::uint64_t length) const {
    return address - start < size && length <= size - (address - start);
  }

  Kind kind = unknown;
  std::uint32_t number = 0;
  // The untagged range around it that is all of this kind.
  std::uint64_t start = 0;
  std::uint64_t size = 0;
};

// A runtime gives these four. The first two start it, and throw if that cannot be done.
std::uint32_t accelerator_count();
Accelerator& accelerator(std::uint32_t number);
bool accelerators_are_started();
Placement find_placement(std::uint64_t address);

inline Accelerator& accelerator_at(const void* address) {
  return accelerator(accelerator_number(address));
}

// Looks up many buffers, which mostly lie in a few allocations.
class Placements {
 public:
  // `unknown` unless all of the range is of one kind, and pinned memory in one piece.
  Placement find(std::uint64_t address, std::uint64_t size);

 private:
  // By their starts.
  std::vector<Placement> known_;
};

// Runs it on another thread, so that no lock is held while it waits for the program's kernels.
void release_later(std::function<void()> release) noexcept;

// Host memory that accelerators can copy to and from by themselves.
std::shared_ptr<std::byte> allocate_pinned(Accelerator& accelerator, std::uint64_t size);

}  // namespace softub
