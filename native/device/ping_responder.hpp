#pragma once

#include "device/jetty.hpp"

namespace softub {

// Jetty 5, which the kernel keeps on real hosts: it sends each message back to its sender, with
// the same immediate.
class PingResponder final : Task {
 public:
  static constexpr std::uint32_t id = 5;

  explicit PingResponder(Device& device);
  ~PingResponder() override { device_.tasks().cancel(*this); }
  PingResponder(const PingResponder&) = delete;
  PingResponder& operator=(const PingResponder&) = delete;

 private:
  static constexpr std::uint32_t depth = 64;
  static constexpr std::uint32_t max_size = 4096;

  void advance(Guard& guard) override;
  void offer(std::uint64_t slot);
  std::byte* buffer(std::uint64_t slot) { return buffers_.data() + slot * max_size; }

  Device& device_;
  Bytes buffers_{std::size_t{depth} * max_size};
  std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<ReceiveQueue> receives_;
  Jetty jetty_;
};

}  // namespace softub
