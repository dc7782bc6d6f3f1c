#include "bindings/receives.hpp"

namespace softub::python {

Receives::Receives(const DeviceHandle& device, std::uint32_t depth, bool shared)
    : device_(device.device),
      queue_(make_fork_safe<ReceiveQueue>(ReceiveQueue::Options{.depth = depth})),
      shared_(shared) {
  const Guard guard = device_->lock();
  queue_->identity.events = device.events;
  if (!shared) return;
  // Events name the queue by an id, which an inbox that takes nothing keeps for it.
  queue_->identity.id = device_->fresh_id();
  device_->inboxes().add(id(),
                         {queue_, std::make_shared<CompletionQueue>(*device_, 0), nullptr, false});
}

Guard Receives::lock() const {
  Guard guard = device_->lock();
  if (closed_) {
    throw Error(Error::closed, shared_ ? "the receive queue is closed" : "the Jetty is closed");
  }
  return guard;
}

void Receives::post(Pins buffer, nb::handle wr_id) {
  const Guard guard = lock();
  if (posted_.in_use() == queue_->options.depth) {
    throw Error(Error::limit, std::string(shared_ ? "the receive queue" : "the Jetty") +
                                  " already has its depth of " + std::to_string(posted_.in_use()) +
                                  " receives uncollected; poll() or wait() first, or create it "
                                  "deeper");
  }
  Buffers local = buffer.buffers();
  device_->prepare_for(local.front());
  Claimed posted(
      new Posted{.wr_id = nb::borrow(wr_id), .length = local.size(), .pins = std::move(buffer)});
  queue_->post({std::move(local), posted_.add(std::move(posted))});
}

void Receives::watch(std::uint32_t low_water) {
  const Guard guard = lock();
  queue_->watch(low_water, queue_->identity, EventType::jfr_limit);
}

const std::shared_ptr<ReceiveQueue>& Receives::attach(std::uint32_t jetty_id, std::uint32_t token) {
  ++jetties_;
  queue_->options.token = token;
  if (!shared_) queue_->identity.id = jetty_id;
  return queue_;
}

void Receives::detach() {
  --jetties_;
  if (closed_ || !shared_) close();
}

void Receives::close() {
  const bool first = !std::exchange(closed_, true);
  if (const Guard guard = device_->lock_anyway()) {
    if (first && shared_) device_->inboxes().remove(id());
    if (jetties_ == 0) queue_->receives = {};
  }
  if (jetties_ == 0) std::exchange(posted_, {});
}

void bind_receives(nb::module_& m) {
  nb::class_<Receives>(m, "ReceiveQueue", nb::is_weak_referenceable())
      .def(nb::init<const DeviceHandle&, std::uint32_t, bool>())
      .def(
          "_post",
          [](Receives& self, nb::handle buffer, nb::handle wr_id) {
            Accelerated accelerated;
            Pins pins = Pins::take(buffer, true, true, accelerated);
            accelerated.wait();
            self.post(std::move(pins), wr_id);
          },
          "buffer"_a.none(), "wr_id"_a.none())
      .def("_watch", &Receives::watch)
      .def("_close", &Receives::close)
      .def_prop_ro("_id", &Receives::id);
}

}  // namespace softub::python
