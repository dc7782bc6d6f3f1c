#pragma once

#include <vector>

#include "protocol/base/fifo.hpp"
#include "protocol/transaction/request.hpp"
#include "protocol/transport/operation.hpp"

namespace softub {

class Context;

// Carries payloads between packets and an accelerator's memory, which the CPU cannot touch. A
// device gives it pinned rings to do that through.
//
// Stores gather while a carrier hands over the packets that have arrived, and land before it pulls
// any, so no ack is ahead of its bytes. Loads run ahead of the packets that need them.
class Staging {
 public:
  // The most that one load takes, and what is loaded ahead at once.
  static constexpr std::uint32_t unit = 64 << 10;
  static constexpr std::uint32_t batch = 512 << 10;

  virtual ~Staging() = default;

  // These two are false if the accelerator has failed.
  bool store(const Buffers& to, std::uint64_t offset, Payload payload);
  // Waits for the stores so far, before something that must follow them.
  bool land() {
    if (storing_ && !wait_for_stores()) lost_ = true;
    return !lost_;
  }
  bool is_storing() const { return storing_; }
  // Completes the request once its buffers have their bytes, and are no longer read.
  void complete(Context& context, Request& request);
  // Lands, and completes the requests that waited for that. False if some store was lost.
  bool finish(Context& context);
  // Waits until no buffer is being read.
  virtual void wait_for_loads() = 0;

  // Each returns the bytes, until the next call, or null if the accelerator has failed.
  const std::byte* fetch(const Buffers& from, std::uint64_t offset, std::uint32_t size);
  const std::byte* fetch(const Request& request, std::uint64_t offset, std::uint32_t size);
  // Of the answer to a read, which `following` may have more of.
  const std::byte* fetch(Context& context, const Operation& reply, const Fifo<Operation>& following,
                         std::uint32_t offset, std::uint32_t size);

 protected:
  virtual bool queue_store(std::byte* to, ByteView data) = 0;
  virtual bool wait_for_stores() = 0;
  // Returns an even number other than 0, by which loaded() finds the bytes.
  virtual std::uint64_t queue_load(const Buffers& from, std::uint64_t offset,
                                   std::uint32_t size) = 0;
  virtual void start_loads() = 0;
  // Waits for them. Null if later loads have taken their place, or this one has failed.
  virtual const std::byte* loaded(std::uint64_t position) = 0;

 private:
  void load_ahead(const Request& first);
  void load_ahead(Context& context, const Operation& first, const Fifo<Operation>& following);

  bool storing_ = false;
  bool lost_ = false;
  std::vector<Request*> landing_;
};

}  // namespace softub
