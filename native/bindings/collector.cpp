#include "bindings/collector.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/jetty.hpp"

namespace softub::python {
namespace {

// The depths of the queues that feed it bound it already.
constexpr std::uint32_t unlimited = UINT32_MAX;

// One descriptor for any number of a device's queues.
struct Wakeup {
  explicit Wakeup(const DeviceHandle& handle) : device(handle.device) {}

  // The queues that have fired, as watch() numbered them. Some may be gone by now.
  std::vector<std::uintptr_t> take() const {
    std::vector<std::uintptr_t> fired;
    if (const Guard guard = device->lock_anyway()) {
      while (const auto queue = channel->pop()) {
        fired.push_back(reinterpret_cast<std::uintptr_t>(*queue));
      }
    }
    return fired;
  }

  std::shared_ptr<Device> device;
  std::shared_ptr<EventChannel> channel = std::make_shared<EventChannel>();
};

}  // namespace

Collector::Collector(const DeviceHandle& device, bool shared)
    : device_(device.device),
      queue_(make_fork_safe<CompletionQueue>(*device_, unlimited)),
      shared_(shared) {
  device_->check_open();
  queue_->identity.events = device.events;
}

Guard Collector::lock() const {
  Guard guard = device_->lock();
  if (closed_) {
    throw Error(Error::closed, shared_ ? "the completion queue is closed" : "the Jetty is closed");
  }
  return guard;
}

CompletionList Collector::poll() {
  nb::list ready = take(1, unlimited);
  if (ready.size() != 0) return ready;
  {
    const ReleaseGil unlocked;
    Guard guard = lock();
    device_->driver().poll(guard);
  }
  return take(1, unlimited);
}

CompletionList Collector::wait(std::uint32_t count, std::optional<double> seconds) {
  const auto enough = [&] { return closed_ || queue_->size() >= count; };
  nb::list ready = take(count, count);
  if (ready.size() == count) return ready;
  // Another thread may take them between the wait and the GIL.
  const auto attempt = [&](Guard& guard, Instant until) {
    return device_->wait(guard, enough, until);
  };
  wait_interruptibly(*device_, seconds, attempt,
                     [&] { return (ready = take(count, count)).size() != 0; });
  return ready;
}

nb::list Collector::take(std::uint32_t least, std::uint32_t most) {
  // Python code can run at any allocation below, and close a Jetty, so nothing is left shared.
  std::vector<Ended> taken;
  std::vector<Claimed> unsignalled;
  {
    const Guard guard = lock();
    const std::uint32_t count = queue_->size() >= least ? std::min(most, queue_->size()) : 0;
    taken.reserve(count);
    for (Completion completion; taken.size() < count;) {
      queue_->take({&completion, 1});
      auto& jetty = *static_cast<JettyHandle*>(completion.user);
      taken.push_back({completion, jetty.claim(completion, unsignalled)});
    }
  }
  return to_python(taken);
}

std::uintptr_t Collector::watch(std::uint32_t count, std::shared_ptr<EventChannel> channel) {
  const Guard guard = lock();
  queue_->arm(0);
  queue_->moderate(0, {});
  queue_->channel = std::move(channel);
  queue_->arm(count);
  return reinterpret_cast<std::uintptr_t>(queue_.get());
}

int Collector::fileno() {
  const Guard guard = lock();
  if (!descriptor_) descriptor_ = std::make_shared<EventChannel>();
  return descriptor_->fd();
}

void Collector::arm(std::uint32_t count, bool solicited_only, std::optional<double> within) {
  fileno();
  const Guard guard = lock();
  // First, so that the old request does not fire under the new moderation.
  queue_->arm(0);
  const std::chrono::duration<double> period(within.value_or(0));
  queue_->moderate(within ? count : 0, std::chrono::ceil<Duration>(period));
  descriptor_->pop();
  queue_->channel = descriptor_;
  queue_->arm(within ? 1 : count, solicited_only);
}

void Collector::close() {
  if (const Guard guard = device_->lock_anyway()) {
    closed_ = true;
    queue_->fire();
    queue_->channel.reset();
    queue_->close();
    queue_->identity.events.reset();
    device_->driver().notify();
  }
  descriptor_.reset();
}

void bind_collector(nb::module_& m) {
  nb::class_<Wakeup>(m, "Wakeup")
      .def(nb::init<const DeviceHandle&>())
      .def("fileno", [](Wakeup& self) { return self.channel->fd(); })
      .def("take", &Wakeup::take);
  nb::class_<Collector>(m, "CompletionQueue", nb::is_weak_referenceable())
      .def(nb::init<const DeviceHandle&, bool>())
      .def("_poll", &Collector::poll)
      .def("_wait", &Collector::wait, "count"_a, "seconds"_a.none())
      .def("_watch", [](Collector& self, std::uint32_t count,
                        const Wakeup& wakeup) { return self.watch(count, wakeup.channel); })
      .def("_fileno", &Collector::fileno)
      .def("_arm", &Collector::arm, "count"_a, "solicited_only"_a, "within"_a.none())
      .def("_close", &Collector::close);
}

}  // namespace softub::python
