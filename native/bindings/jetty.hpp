#pragma once

#include <deque>

#include "bindings/common.hpp"
#include "device/jetty.hpp"
#include "protocol/transaction/atomics.hpp"

namespace softub::python {

// What Python asks of one request, beyond its target and its local buffer.
struct Description {
  Opcode opcode = Opcode::write;
  Order order = Order::strong;
  bool fence = false;
  std::uint8_t function = 0;
  // The immediate or the notify data.
  std::uint64_t extra = 0;
  // The Jetty that gets an immediate, or the segment that gets notify data at `extra_offset`.
  const Remote* extra_target = nullptr;
  std::int64_t extra_offset = 0;
};

// A Jetty with its own receive and completion queues. It keeps each request's Python objects until
// its completion has been handed over. Its own fields are guarded by the GIL.
class JettyHandle {
 public:
  JettyHandle(std::shared_ptr<Device> owner, Jetty::Options options,
              std::optional<std::uint32_t> receive_token);
  ~JettyHandle() { close(); }
  JettyHandle(const JettyHandle&) = delete;
  JettyHandle& operator=(const JettyHandle&) = delete;

  // For an atomic or a masked write, `data` holds the operands or the mask and bytes.
  void post(nb::handle remote, Pin data, std::int64_t offset, nb::handle wr_id,
            const Description& description, bool will_wait = false);
  void post_receive(Pin buffer, nb::handle wr_id);

  nb::list poll(std::uint32_t most);
  // Exactly `count` completions, or none if they do not come in time.
  nb::list wait(std::uint32_t count, std::optional<double> seconds);
  // Returns the number by which `channel` will name this Jetty.
  std::uintptr_t arm(std::uint32_t count, std::shared_ptr<EventChannel> channel);
  void close();

  std::uint32_t id() const { return jetty_->id(); }
  bool reliable() const { return jetty_->options().mode != Mode::uno; }

 private:
  struct Posted {
    Pin pin;
    nb::object wr_id;
    nb::object remote;
    std::int64_t offset = 0;
    std::uint64_t length = 0;
    std::array<std::byte, max_atomic_width> old_value;
  };

  Guard lock() const;
  Posted& new_posted();
  nb::list take(std::uint32_t least, std::uint32_t most);
  static nb::object convert(const Completion& completion, const Posted& posted);

  std::shared_ptr<Device> device_;
  std::shared_ptr<CompletionQueue> completions_;
  std::shared_ptr<ReceiveQueue> receives_;
  std::shared_ptr<Jetty> jetty_;
  std::deque<Posted> posted_;
  std::vector<Posted*> spare_;
  std::uint32_t receives_posted_ = 0;
};

}  // namespace softub::python
