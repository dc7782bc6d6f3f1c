// Descriptors and mappings that behave across fork().
#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include "protocol/base/bytes.hpp"
#include "protocol/base/time.hpp"

namespace softub {

// Rises in the child of each fork. Whatever was made under an earlier value is the parent's.
extern std::atomic<std::uint32_t> fork_generation;

class ForkStamp {
 public:
  bool inherited() const { return made_ != fork_generation.load(std::memory_order_relaxed); }

 private:
  std::uint32_t made_ = fork_generation.load(std::memory_order_relaxed);
};

// Like std::make_shared, but a forked child leaks the object: another thread of the parent may
// have been half-way through changing it.
template <typename T, typename... Args>
std::shared_ptr<T> make_fork_safe(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [stamp = ForkStamp()](T* object) {
            if (!stamp.inherited()) delete object;
          }};
}

// Owns a descriptor. A forked child closes them all at once, so that it neither reads its
// parent's traffic nor hides its parent's death from peers.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), stamp_(other.stamp_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(stamp_, other.stamp_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  ForkStamp stamp_;
};

// A descriptor that is readable from set() until clear().
class Signal {
 public:
  Signal();
  void set() const;
  void clear() const;
  int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

// A shared mapping of a whole memfd.
class Mapping {
 public:
  Mapping() = default;
  // Throws unless the file is sealed against shrinking and has `size` bytes: touching a page
  // past its end would be SIGBUS.
  Mapping(const Fd& file, std::size_t size, bool writable);
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return bytes_.data(); }
  std::size_t size() const { return bytes_.size(); }

 private:
  ByteSpan bytes_;
};

// Zeroed memory that other processes can map. All its pages are reserved when it is made, so a
// shortage is an error here and never a signal later.
struct SharedMemory {
  SharedMemory(const char* name, std::size_t size);
  // A descriptor through which it cannot be written. Empty if none can be had.
  Fd read_only() const;

  Fd file;
  Mapping mapping;
};

// The one object of this name in the process, made on first use and never destroyed. It is for
// libraries that a process may load under two names, and so twice.
void* process_wide(const char* name, void* (*make)());

// Returns `result`, or throws std::system_error if it is negative.
int checked(int result, const char* what);

bool set_option(const Fd& socket, int level, int name, int value);

// From the system's random source.
std::uint64_t secure_random();

// One call for many pages costs far less than a fault for each. If it fails, they fault as usual.
void populate(std::byte* memory, std::size_t size, bool writing);

// It runs while the host is suspended, so that stamps expire then too.
Instant monotonic_now();

// Sleeps until a descriptor is ready, or the deadline.
void poll_until(std::span<pollfd> fds, Deadline until);

// A thread that takes no signals, since those belong to the program's own.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace softub
