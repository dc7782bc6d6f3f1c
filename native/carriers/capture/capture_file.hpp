// A pcapng file that any number of devices and processes append to. Its section header has a
// comment with the totals, which each writer reads and rewrites under flock(). That numbers the
// interfaces, applies the limits to the file as a whole, and tells where the last whole block ends.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <vector>

#include "os/system.hpp"

namespace softub {

struct CaptureLimits {
  // The bytes that are kept of each packet.
  std::uint32_t snaplen = 65535;
  std::uint64_t count = UINT64_MAX;
  std::uint64_t size = 1 << 30;
};

struct CaptureTotals {
  std::uint64_t interfaces = 0;
  std::uint64_t packets = 0;
  // For want of buffer or disk. What comes after a limit is not counted.
  std::uint64_t dropped = 0;
  std::uint64_t bytes = 0;
  // A limit has been reached.
  bool full = false;
};

class CaptureFile {
 public:
  // A live capture drops what its thread cannot keep up with. Virtual time waits for the disk.
  enum class Pace : std::uint8_t { live, virtual_time };
  enum LinkType : std::uint16_t { raw_ip = 101, native = 147 };
  // As pcapng has them.
  enum Flags : std::uint32_t { inbound = 1, outbound = 2, damaged = 1 << 24 };

  struct Interface {
    std::string name;
    std::string description;
  };
  struct Record {
    // Its place among the interfaces that open() was given.
    std::uint32_t interface = 0;
    std::uint32_t flags = 0;
    std::uint64_t nanoseconds = 0;
    // The whole packet's, of which `head` and `rest` are the start.
    std::size_t size = 0;
    ByteView head;
    ByteView rest;
  };

  // Makes the file or joins it. These two throw std::invalid_argument, with the cause, for a file
  // that cannot be used.
  static std::shared_ptr<CaptureFile> open(const std::string& path, const CaptureLimits& limits,
                                           Pace pace, LinkType type,
                                           const std::vector<Interface>& interfaces);
  // Also cuts off what a killed writer left half written.
  static CaptureTotals totals(const std::string& path);

  CaptureFile(Fd file, const CaptureLimits& limits, Pace pace);
  ~CaptureFile();
  CaptureFile(const CaptureFile&) = delete;
  CaptureFile& operator=(const CaptureFile&) = delete;

  bool full() const { return full_.load(std::memory_order_relaxed); }
  void add(const Record& record);
  void flush();

 private:
  void describe(LinkType type, const std::vector<Interface>& interfaces);
  void keep_writing();
  void append_drops();
  void count_as_dropped(ByteView blocks);

  const Fd file_;
  const CaptureLimits limits_;
  const Pace pace_;
  const ForkStamp stamp_;
  std::uint32_t first_interface_ = 0;
  std::atomic<bool> full_ = false;

  // Held by whoever writes, and taken before `mutex_`, which is never held across a system call.
  std::mutex writing_;
  std::vector<std::byte> batch_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::byte> waiting_;
  std::vector<std::uint64_t> dropped_;
  std::uint64_t drops_untold_ = 0;
  std::uint64_t last_time_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

std::uint64_t wall_nanoseconds();

}  // namespace softub
