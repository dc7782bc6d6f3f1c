#pragma once

#include "bindings/collector.hpp"
#include "bindings/receives.hpp"
#include "device/queues/jetty.hpp"

namespace softub::python {

// What Python asks of one request, beyond its target and its local buffer.
struct Description {
  Opcode opcode = Opcode::write;
  Order order = Order::strong;
  bool fence = false;
  bool signalled = true;
  // That of an atomic or a reduction. The high four bits are a reduction's element type.
  std::uint8_t function = 0;
  // The immediate or the notify data.
  std::uint64_t extra = 0;
  // The Jetty that gets an immediate, or the segment that gets notify data at `extra_offset`.
  const Remote* extra_target = nullptr;
  std::int64_t extra_offset = 0;
  bool solicited = false;
  std::uint8_t hint = 0;
  // If it is refused, Python will ask again.
  bool is_shortcut = false;
};

// How messages reach a Jetty.
struct Reception {
  // Without one, it only sends.
  std::shared_ptr<Receives> queue;
  std::uint32_t token = 0;
  std::optional<std::uint32_t> group;
};

// A Jetty. It keeps each request's Python objects until its completion, or a later one if it is
// unsignalled, has been handed over. Its own fields are guarded by the GIL.
class JettyHandle {
 public:
  JettyHandle(const DeviceHandle& device, Jetty::Options options,
              std::shared_ptr<Collector> completions, Reception reception);
  ~JettyHandle() { close(); }
  JettyHandle(const JettyHandle&) = delete;
  JettyHandle& operator=(const JettyHandle&) = delete;

  // For an atomic or a masked write, `data` holds the operands or the mask and bytes.
  void post(nb::handle remote, Pins&& data, std::int64_t offset, nb::handle wr_id,
            const Description& description, bool will_wait = false,
            std::unique_ptr<StreamOrder> after_streams = {});
  // The same, for any data. With `will_wait`, the caller does not return before its completion.
  void post_data(nb::handle remote, nb::handle data, std::int64_t offset, nb::handle wr_id,
                 const Description& description, bool will_wait);
  // Confines it to one Jetty, both ways, and to that Jetty's device. Null sets it free.
  void bind(const Remote* peer);

  Jetty::State state() const;
  // False if there is no such move.
  bool set_state(Jetty::State state);
  CompletionList flush();
  void close();
  // Waits until nothing that was cancelled can take effect.
  void fence();

  // With the device's lock: gives up what a completion that was just taken stands for.
  Claimed claim(const Completion& completion, std::vector<Claimed>& unsignalled);

  Collector& completions() const { return *completions_; }
  std::uint32_t id() const { return jetty_->id(); }
  bool reliable() const { return jetty_->options().mode != Mode::uno; }

 private:
  Guard lock() const;
  void check_peer(const Remote& remote, const Description& description) const;
  std::uint32_t markers_waiting() const;
  [[noreturn]] void refuse_full() const;

  std::shared_ptr<Device> device_;
  std::shared_ptr<Collector> completions_;
  std::shared_ptr<Receives> receives_;
  std::shared_ptr<Jetty> jetty_;
  PostedPool posted_;
  // See Jetty::Options. The device's lock guards it, so a forked child leaves it alone.
  std::shared_ptr<Fifo<std::uint64_t>> unreported_ = make_fork_safe<Fifo<std::uint64_t>>();
  std::optional<std::pair<Eid, std::uint32_t>> peer_;
};

}  // namespace softub::python
