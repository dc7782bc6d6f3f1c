#pragma once

#include "device/queues/jetty.hpp"
#include "device/window/changes.hpp"
#include "device/window/layout.hpp"

namespace softub {

// A cached window's requests: each goes where the decoder says, on a Jetty of the window's own.
// One thread at a time may call it. A call returns when all its requests have completed, and throws
// WindowFailure when an extent has no copy left. After any exception, only close() may follow.
//
// It gives the device no memory that can fault to the window, which would need the device to serve
// that fault.
class Transfers {
 public:
  // The most that one read fetches. It divides a granule.
  static constexpr std::uint64_t piece_size = 256 << 10;
  using Arrived = std::function<void(Range piece, const std::byte* data)>;

  Transfers(Device& device, Layout& layout);
  ~Transfers() { close(); }
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;

  // Calls `arrived` for each piece as it comes, without the device's lock. What a piece has beyond
  // the window's bytes is zeros.
  void read(std::span<const Range> pieces, const Arrived& arrived);
  // To every copy, from the same places in `source`.
  void write(std::span<const Change> changes, std::byte* source);
  // Reads a byte of each extent in the range that has not answered since `mark`.
  void confirm(Range range, std::uint64_t mark);
  std::uint64_t mark() const { return answers_; }
  void close();

 private:
  static constexpr std::uint32_t depth = 512;
  static constexpr std::uint32_t staged_pieces = 8;

  struct Pending {
    Range range;
    std::uint32_t tpg = 0;
  };

  Work& prepare(Opcode opcode, Range range, const Decoder::Descriptor& where);
  void post_read(Range piece, std::uint32_t slot);
  void wait(Guard& guard);
  // False if it failed, but another copy can stand in.
  bool settle(const Completion& completion, const Pending& request);

  Device& device_;
  Layout& layout_;
  Area staging_{staged_pieces * piece_size};
  std::array<Pending, staged_pieces> reads_;
  std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<Jetty> jetty_;
  // Counts the requests that succeeded. For each extent, what it stood at after its latest.
  std::atomic<std::uint64_t> answers_ = 0;
  std::vector<std::uint64_t> answered_;
};

}  // namespace softub
