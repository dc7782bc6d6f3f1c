#pragma once

#include "device/queues/jetty.hpp"

namespace softub {

// A well-known Jetty that the device itself serves. It answers each message with one of its own,
// which has the same immediate.
class ServiceJetty final : Task {
 public:
  static constexpr std::uint32_t tickets = 1;
  // The kernel keeps this one on real hosts.
  static constexpr std::uint32_t ping = 5;
  static constexpr std::uint32_t max_size = 4096;
  // Replaces the first `length` bytes of `buffer` with the answer, and returns its length.
  using Answer = std::function<std::size_t(Eid asker, ByteSpan buffer, std::size_t length)>;

  ServiceJetty(Device& device, std::uint32_t id, Answer answer);
  ~ServiceJetty() override { device_.tasks().cancel(*this); }
  ServiceJetty(const ServiceJetty&) = delete;
  ServiceJetty& operator=(const ServiceJetty&) = delete;

 private:
  static constexpr std::uint32_t depth = 64;

  struct Question {
    Completion arrival;
    std::shared_ptr<Target> asker;
    Instant due;
  };

  void advance(Guard& guard) override;
  void reply(const Question& question);
  void offer(std::uint64_t slot);
  std::byte* buffer(std::uint64_t slot) { return buffers_.data() + slot * max_size; }

  Device& device_;
  Answer answer_;
  Bytes buffers_{std::size_t{depth} * max_size};
  std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<ReceiveQueue> receives_;
  Jetty jetty_;
  // Those whose askers the driver has yet to find a way to.
  std::vector<Question> waiting_;
};

}  // namespace softub
