#include "bindings/jetty.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

namespace softub::python {
namespace {

// What softub._completion gives this module. Never freed.
struct CompletionKit {
  nb::object type;
  // Gives a failed completion its error.
  nb::object explain;
  nb::object no_arguments = nb::tuple();
  nb::object wr_id = nb::steal(PyUnicode_InternFromString("wr_id"));
  nb::object nbytes = nb::steal(PyUnicode_InternFromString("nbytes"));
  nb::object opcode = nb::steal(PyUnicode_InternFromString("_opcode"));
};
CompletionKit* kit = nullptr;

TransactionHeader header_for(const Remote& remote, std::int64_t offset, const Description& d) {
  TransactionHeader header{.opcode = d.opcode, .order = d.order, .has_token = true};
  header.has_function = d.opcode == Opcode::atomic_load || d.opcode == Opcode::atomic_store;
  header.function = d.function;
  (is_send(d.opcode) ? header.target_id : header.token_id) = remote.id;
  header.token_value = remote.token_value;
  header.address = remote.address + offset;
  header.extra = d.extra;
  if (const Remote* other = d.extra_target) {
    other->open_target();
    (d.opcode == Opcode::write_notify ? header.notify_token_id : header.target_id) = other->id;
    header.notify_address = other->address + d.extra_offset;
    header.extra_token_value = other->token_value;
  }
  return header;
}

[[noreturn]] void refuse_full(const char* what, std::uint32_t depth) {
  throw Error(Error::limit, "the Jetty already has its depth of " + std::to_string(depth) + " " +
                                what + " uncollected; poll() or wait() first, or create it deeper");
}

// One descriptor for any number of a device's Jetties.
struct Event {
  explicit Event(const DeviceHandle& handle) : device(handle.device) {}

  // The Jetties that have fired, as arm() numbered them. Some may be gone by now.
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

JettyHandle::JettyHandle(std::shared_ptr<Device> owner, Jetty::Options options,
                         std::optional<std::uint32_t> receive_token)
    : device_(std::move(owner)),
      completions_(make_fork_safe<CompletionQueue>(*device_, 2 * options.depth)) {
  const Guard guard = device_->lock();
  options.id = device_->fresh_id();
  options.rnr_patience = device_->endpoint().profile.timeout;
  jetty_ = make_fork_safe<Jetty>(*device_, options, completions_);
  if (!receive_token) return;
  receives_ = make_fork_safe<ReceiveQueue>(ReceiveQueue::Options{options.depth, receive_token});
  device_->inboxes().add(options.id, {receives_, completions_});
}

Guard JettyHandle::lock() const {
  Guard guard = device_->lock();
  if (jetty_->closed()) throw Error(Error::closed, "the Jetty is closed");
  return guard;
}

JettyHandle::Posted& JettyHandle::new_posted() {
  if (spare_.empty()) return posted_.emplace_back();
  Posted& posted = *spare_.back();
  spare_.pop_back();
  return posted;
}

void JettyHandle::post(nb::handle remote_object, Pin data, std::int64_t offset, nb::handle wr_id,
                       const Description& description, bool will_wait) {
  const Remote& remote = *nb::inst_ptr<Remote>(remote_object);
  const std::shared_ptr<Target>& target = remote.open_target();
  if (remote.device != device_) {
    throw Error(Error::invalid, "that ticket was imported on another device than this Jetty's");
  }
  const TransactionHeader header = header_for(remote, offset, description);
  const Opcode op = header.opcode;
  const std::uint64_t length = is_atomic(op)   ? data.size() / 2
                               : is_masked(op) ? data.size() / 9 * 8
                                               : data.size();
  // The Home judges each segment alone, so it would execute those before the one that overruns.
  const bool in_range =
      is_send(op) || (remote.covers(offset, length) &&
                      (op != Opcode::write_notify ||
                       description.extra_target->covers(description.extra_offset, 8)));

  Guard guard = lock();
  Work* work = jetty_->prepare();
  if (work == nullptr) refuse_full("requests", jetty_->options().depth);
  Posted& posted = new_posted();
  work->target = target;
  work->header = header;
  work->fence = description.fence;
  work->length = length;
  work->tag = reinterpret_cast<std::uintptr_t>(&posted);
  work->local = Buffers(is_atomic(op) ? posted.old_value.data() : data.data(), length);
  if (is_atomic(op) || is_masked(op)) work->own = Bytes(ByteView(data.data(), data.size()));
  if (!in_range) {
    work->status = Status::access_denied;
    ++device_->endpoint().counters.access_denied;
  }
  posted.pin = std::move(data);
  posted.wr_id = nb::borrow(wr_id);
  posted.remote = nb::borrow(remote_object);
  posted.offset = offset;
  posted.length = length;
  jetty_->post(*work);

  if (will_wait) {
    device_->tasks().schedule(*jetty_);
  } else if (length < long_copy) {
    jetty_->ring(guard);
  } else {
    guard.unlock();
    const ReleaseGil unlocked;
    Guard again = lock();
    jetty_->ring(again);
  }
}

void JettyHandle::post_receive(Pin buffer, nb::handle wr_id) {
  const Guard guard = lock();
  if (!receives_ || receives_posted_ == jetty_->options().depth) {
    refuse_full("receives", receives_posted_);
  }
  ++receives_posted_;
  Posted& posted = new_posted();
  receives_->post(
      {Buffers(buffer.data(), buffer.size()), reinterpret_cast<std::uintptr_t>(&posted)});
  posted.length = buffer.size();
  posted.pin = std::move(buffer);
  posted.wr_id = nb::borrow(wr_id);
}

nb::list JettyHandle::poll(std::uint32_t most) {
  nb::list ready = take(1, most);
  if (ready.size() != 0) return ready;
  {
    const ReleaseGil unlocked;
    Guard guard = lock();
    device_->driver().poll(guard);
  }
  return take(1, most);
}

nb::list JettyHandle::wait(std::uint32_t count, std::optional<double> seconds) {
  const auto enough = [&] { return jetty_->closed() || completions_->size() >= count; };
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

nb::list JettyHandle::take(std::uint32_t least, std::uint32_t most) {
  // Python code can run at any allocation below, and close this Jetty, so nothing is left shared.
  std::vector<std::pair<Completion, Posted>> taken;
  {
    const Guard guard = lock();
    if (completions_->size() >= least) taken.resize(std::min(most, completions_->size()));
    for (auto& [completion, posted] : taken) {
      completions_->take({&completion, 1});
      Posted* slot = spare_.emplace_back(reinterpret_cast<Posted*>(completion.tag));
      posted = std::move(*slot);
      if (completion.is_receive) --receives_posted_;
    }
  }
  nb::list result;
  for (const auto& [completion, posted] : taken) result.append(convert(completion, posted));
  return result;
}

nb::object JettyHandle::convert(const Completion& c, const Posted& posted) {
  auto* type = reinterpret_cast<PyTypeObject*>(kit->type.ptr());
  nb::object result = nb::steal(PyBaseObject_Type.tp_new(type, kit->no_arguments.ptr(), nullptr));
  if (!result) throw nb::python_error();
  constexpr int receive_flag = 0x80;
  nb::setattr(result, kit->wr_id, posted.wr_id);
  nb::setattr(result, kit->nbytes, nb::int_(c.length));
  nb::setattr(result, kit->opcode,
              nb::int_(static_cast<int>(c.opcode) | (c.is_receive ? receive_flag : 0)));
  if (c.status != Status::success) {
    kit->explain(result, static_cast<int>(c.status), static_cast<int>(c.loss),
                 posted.remote ? posted.remote : nb::none(), posted.offset, posted.length);
  } else if (c.is_receive && has_immediate(c.opcode)) {
    result.attr("immediate") = c.immediate;
  } else if (is_atomic(c.opcode) && c.opcode != Opcode::atomic_store) {
    const auto* bytes = reinterpret_cast<const char*>(posted.old_value.data());
    std::uint64_t narrow = 0;
    std::memcpy(&narrow, bytes, std::min<std::size_t>(posted.length, 8));
    result.attr("value") = posted.length <= 8
                               ? nb::int_(narrow)
                               : nb::handle(reinterpret_cast<PyObject*>(&PyLong_Type))
                                     .attr("from_bytes")(nb::bytes(bytes, posted.length), "little");
  }
  return result;
}

std::uintptr_t JettyHandle::arm(std::uint32_t count, std::shared_ptr<EventChannel> channel) {
  const Guard guard = lock();
  completions_->channel = std::move(channel);
  completions_->arm(count);
  return reinterpret_cast<std::uintptr_t>(completions_.get());
}

void JettyHandle::close() {
  if (Guard guard = device_->lock_anyway()) {
    if (!jetty_->closed()) device_->inboxes().remove(jetty_->id());
    jetty_->close(guard);
    completions_->fire();
    completions_->channel.reset();
    // Requests that were cancelled leave fake packets to send.
    if (!device_->closed()) device_->driver().doorbell(true);
  }
  spare_.clear();
  std::exchange(posted_, {});
}

void bind_jetty(nb::module_& m) {
  m.def("set_completion_type", [](nb::object type, nb::object explain) {
    kit = new CompletionKit{std::move(type), std::move(explain)};
  });
  nb::class_<Event>(m, "Event")
      .def(nb::init<const DeviceHandle&>())
      .def("fileno", [](Event& self) { return self.channel->fd(); })
      .def("take", &Event::take);

  nb::class_<JettyHandle>(m, "Jetty", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](JettyHandle* self, DeviceHandle& device, std::uint32_t depth, int mode, int transport,
             std::optional<std::uint32_t> receive_token) {
            const Jetty::Options options{.depth = depth,
                                         .mode = static_cast<Mode>(mode),
                                         .transport = static_cast<Transport>(transport)};
            new (self) JettyHandle(device.device, options, receive_token);
          },
          "device"_a, "depth"_a, "mode"_a, "transport"_a, "receive_token"_a.none())
      .def(
          "_post",
          [](JettyHandle& self, nb::pointer_and_handle<Remote> remote, int opcode, nb::handle data,
             std::int64_t offset, nb::handle wr_id, int order, bool fence, std::uint8_t function,
             std::uint64_t extra, const Remote* extra_target, std::int64_t extra_offset) {
            const Description description{static_cast<Opcode>(opcode),
                                          static_cast<Order>(order),
                                          fence,
                                          function,
                                          extra,
                                          extra_target,
                                          extra_offset};
            self.post(remote.h, Pin::take(data, description.opcode == Opcode::read), offset, wr_id,
                      description);
          },
          "remote"_a, "opcode"_a, "data"_a.none(), "offset"_a, "wr_id"_a.none(), "order"_a,
          "fence"_a, "function"_a = 0, "extra"_a = 0, "extra_target"_a.none() = nb::none(),
          "extra_offset"_a = 0)
      .def(
          "_call",
          [](JettyHandle& self, nb::pointer_and_handle<Remote> remote, int opcode, nb::handle data,
             std::int64_t offset, std::uint8_t function) -> nb::object {
            const Description description{static_cast<Opcode>(opcode), Order::none, false,
                                          function};
            self.post(remote.h, Pin::take(data, description.opcode == Opcode::read), offset,
                      nb::none(), description, true);
            return self.wait(1, {})[0];
          },
          "remote"_a, "opcode"_a, "data"_a.none(), "offset"_a, "function"_a)
      .def(
          "_post_receive",
          [](JettyHandle& self, nb::handle buffer, nb::handle wr_id) {
            self.post_receive(Pin::take(buffer, true), wr_id);
          },
          "buffer"_a.none(), "wr_id"_a.none())
      .def("_poll", &JettyHandle::poll)
      .def("_wait", &JettyHandle::wait, "count"_a, "seconds"_a.none())
      .def("_arm", [](JettyHandle& self, std::uint32_t count,
                      const Event& event) { return self.arm(count, event.channel); })
      .def("_close", &JettyHandle::close)
      .def_prop_ro("_id", &JettyHandle::id);
}

}  // namespace softub::python
