#include "bindings/collector.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/jetty.hpp"

namespace softub::python {
namespace {

// The depths of the queues that feed it bound it already.
constexpr std::uint32_t unlimited = UINT32_MAX;

// What softub._completion gives this module. Never freed.
struct CompletionKit {
  nb::object type;
  // Gives a failed completion its error.
  nb::object explain;
  nb::object no_arguments = nb::tuple();
  nb::object wr_id = nb::steal(PyUnicode_InternFromString("wr_id"));
  nb::object nbytes = nb::steal(PyUnicode_InternFromString("nbytes"));
  nb::object jetty_id = nb::steal(PyUnicode_InternFromString("jetty_id"));
  nb::object opcode = nb::steal(PyUnicode_InternFromString("_opcode"));
  nb::object sender = nb::steal(PyUnicode_InternFromString("_sender"));
};
CompletionKit* kit = nullptr;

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

// As softub._opcodes has them.
int opcode_of(const Completion& c) {
  constexpr int received = 0x80;
  constexpr int marker = 0x40;
  return c.tag == 0 ? marker : static_cast<int>(c.opcode) | (c.is_receive ? received : 0);
}

nb::object old_value(const Posted& posted) {
  const auto* bytes = reinterpret_cast<const char*>(posted.old_value.data());
  if (posted.length > 8) {
    return nb::handle(reinterpret_cast<PyObject*>(&PyLong_Type))
        .attr("from_bytes")(nb::bytes(bytes, posted.length), "little");
  }
  std::uint64_t narrow = 0;
  std::memcpy(&narrow, bytes, posted.length);
  return nb::int_(narrow);
}

}  // namespace

nb::object to_python(const Completion& c, const Posted& posted) {
  auto* type = reinterpret_cast<PyTypeObject*>(kit->type.ptr());
  nb::object result = nb::steal(PyBaseObject_Type.tp_new(type, kit->no_arguments.ptr(), nullptr));
  if (!result) throw nb::python_error();
  nb::setattr(result, kit->wr_id, posted.wr_id ? nb::handle(posted.wr_id) : nb::handle(Py_None));
  nb::setattr(result, kit->nbytes, nb::int_(c.length));
  nb::setattr(result, kit->jetty_id, nb::int_(c.local_id));
  nb::setattr(result, kit->opcode, nb::int_(opcode_of(c)));
  if (c.source != Eid{}) {
    // Left raw, since most receivers never ask.
    const std::array<std::uint64_t, 3> sender{c.source.high, c.source.low, c.source_id};
    nb::setattr(result, kit->sender, nb::bytes(sender.data(), sizeof sender));
  }
  if (c.status != Status::success) {
    kit->explain(result, static_cast<int>(c.status), static_cast<int>(c.loss),
                 posted.remote ? posted.remote : nb::none(), posted.offset, posted.length);
  } else if (c.is_receive && has_immediate(c.opcode)) {
    result.attr("immediate") = c.immediate;
  } else if (is_atomic(c.opcode) && c.opcode != Opcode::atomic_store) {
    result.attr("value") = old_value(posted);
  }
  // One that holds only numbers can be in no cycle, and a long list of them keeps the collector
  // busy.
  const bool plain_id = !posted.wr_id || PyObject_IS_GC(posted.wr_id.ptr()) == 0;
  if (plain_id && c.status == Status::success) PyObject_GC_UnTrack(result.ptr());
  return result;
}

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

nb::list Collector::poll() {
  nb::list ready = take(1, unlimited);
  if (ready.size() != 0) return ready;
  {
    const ReleaseGil unlocked;
    Guard guard = lock();
    device_->driver().poll(guard);
  }
  return take(1, unlimited);
}

nb::list Collector::wait(std::uint32_t count, std::optional<double> seconds) {
  const auto enough = [&] { return closed_ || queue_->size() >= count; };
  nb::list ready = take(count, count);
  // Another thread may take them between the wait and the GIL.
  while (ready.size() < count &&
         wait_interruptibly(*device_, seconds, [&](Guard& guard, Instant until) {
           return device_->wait(guard, enough, until);
         })) {
    ready = take(count, count);
  }
  return ready;
}

nb::list Collector::take(std::uint32_t least, std::uint32_t most) {
  // Python code can run at any allocation below, and close a Jetty, so nothing is left shared.
  std::vector<std::pair<Completion, Posted>> taken;
  std::vector<Posted> unsignalled;
  {
    const Guard guard = lock();
    if (queue_->size() >= least) taken.resize(std::min(most, queue_->size()));
    for (auto& [completion, posted] : taken) {
      queue_->take({&completion, 1});
      posted = static_cast<JettyHandle*>(completion.user)->claim(completion, unsignalled);
    }
  }
  nb::list result;
  for (const auto& [completion, posted] : taken) result.append(to_python(completion, posted));
  return result;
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
  m.def("set_completion_type", [](nb::object type, nb::object explain) {
    kit = new CompletionKit{std::move(type), std::move(explain)};
  });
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
