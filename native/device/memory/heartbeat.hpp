#pragma once

#include "device/queues/jetty.hpp"

namespace softub {

// Counts up in the low bits of a word of remote memory, so that others can tell that this device
// runs. The device does it, so it goes on whatever the program is doing, and in virtual time.
// Each beat is a compare-and-swap: once the word is someone else's, it is left alone for good.
// Every call needs the device's lock.
class Heartbeat final : Task {
 public:
  struct Options {
    std::shared_ptr<Target> target;
    // The word's address and tokens.
    TransactionHeader header;
    std::uint64_t word = 0;
    // The bits that count, and those that stay as they are for as long as the word is ours.
    std::uint64_t count_mask = 0;
    std::uint64_t owner_mask = 0;
    Duration interval{};
  };

  Heartbeat(Device& device, Options options);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;

  // Must be called before it is destroyed.
  void stop(Guard& guard);

 private:
  void advance(Guard& guard) override;
  void beat(Guard& guard);
  std::uint64_t next_word() const;

  Device& device_;
  Options options_;
  std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<Jetty> jetty_;
  Instant due_;
  std::uint64_t found_ = 0;
  bool in_flight_ = false;
  bool lost_ = false;
};

}  // namespace softub
