// The host-device mode: what softub.hostdev takes from a device, and sends through it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "bindings/common.hpp"
#include "bindings/gil.hpp"

namespace softub::python {
namespace {

// A CNA and an EID, of which only the short form counts.
using Correspondent = std::pair<Address, std::uint64_t>;
using Action = Typed<"collections.abc.Callable[[], None]">;

// It has a TokenID, which also names its message queue and the memory that it maps for DMA.
class MailboxHandle {
 public:
  MailboxHandle(const DeviceHandle& device, bool serves, std::uint32_t token_value)
      : device_(device.device) {
    const Guard guard = device_->lock();
    Endpoint& endpoint = device_->endpoint();
    if (serves && endpoint.configuration != nullptr) {
      throw Error(Error::invalid,
                  "serve: this device already serves a model; open another on the same host");
    }
    box_.serves = serves;
    box_.token_value = token_value;
    box_.on_arrival = [this] { announce(); };
    id_ = device_->segments().allocate_token_id();
    endpoint.mailboxes[id_] = &box_;
    if (serves) endpoint.configuration = &box_;
  }
  MailboxHandle(const MailboxHandle&) = delete;
  MailboxHandle& operator=(const MailboxHandle&) = delete;
  ~MailboxHandle() { close(); }

  std::uint32_t id() const { return id_; }
  std::uint32_t upi() const { return device_->endpoint().profile.upi; }

  std::uint64_t arrivals() const {
    const Guard guard = lock();
    return arrivals_;
  }

  std::optional<Mail> take() {
    const Guard guard = lock();
    if (box_.mail.empty()) return {};
    Mail mail = std::move(box_.mail.front());
    box_.mail.pop_front();
    return mail;
  }

  // Until `arrivals` is out of date, if it is given.
  void wait(std::optional<std::uint64_t> arrivals, double seconds) {
    const auto done = [&] { return closed_ || (arrivals && arrivals_ != *arrivals); };
    if (box_.serves) {
      // A model's thread gets no signals, so it need not wake for them.
      const auto span = std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
      const ReleaseGil unlocked;
      Guard guard = lock();
      device_->wait(guard, done, device_->driver().now() + span);
    } else {
      wait_interruptibly(*device_, seconds, [&](Guard& guard, Instant until) {
        return device_->wait(guard, done, until);
      });
    }
    lock();
  }

  void stir() {
    const Guard guard = lock();
    announce();
  }

  // The CNA, or 0 if the fabric has no such device or does not say.
  Address locate(WideInt eid) {
    Target target(to_eid(eid));
    const ReleaseGil unlocked;
    Guard guard = lock();
    Driver& driver = device_->driver();
    const Instant deadline = driver.now() + device_->endpoint().profile.timeout;
    bool known = false;
    const auto resolved = [&] { return known = known || driver.resolve(target); };
    // Nothing announces the answer to a sleeper, so it looks again at intervals.
    while (!device_->wait(guard, resolved, std::min(deadline, driver.now() + 1ms))) {
      if (deadline <= driver.now()) return 0;
    }
    // One that refuses this device is there all the same.
    const bool present = target.loss == Loss::none || target.loss == Loss::not_allowed;
    return present ? target.routes.front().address : 0;
  }

  void send(Correspondent to, std::uint16_t management, std::uint32_t queue, std::uint16_t number,
            const nb::bytes& pdu) {
    if (pdu.size() > 1024) throw nb::value_error("a PDU has at most 1024 bytes");
    TransactionHeader header{.opcode = Opcode::management};
    header.management = management;
    header.requester_id = queue;
    header.tassn = number;
    const Guard guard = lock();
    device_->endpoint().send_compact({0, to.second}, to.first, header, view_of(pdu),
                                     device_->driver().now());
    device_->driver().doorbell(true);
  }

  // `error` is a Response::Error, or 0 for success.
  void answer(const Mail& request, std::uint8_t error, const nb::bytes& data) {
    const Response response = error != 0 ? Response{Response::error, error} : Response{};
    const Guard guard = lock();
    device_->endpoint().answer(request, response, view_of(data), device_->driver().now());
    device_->driver().doorbell(true);
  }

  void map(const Buffer& memory, std::uint8_t rights) {
    const std::uint32_t value = box_.token_value;
    const Guard guard = lock();
    device_->segments().grant(id_, memory.bytes,
                              {.rights = rights, .primary = value, .backup = value}, nullptr);
  }

  void unmap(const Buffer& memory) {
    const Guard guard = device_->lock_anyway();
    if (!guard || closed_ || device_->closed()) return;
    device_->segments().withdraw(id_, reinterpret_cast<std::uintptr_t>(memory.bytes.data()));
  }

  // Makes this thread the device's Guest. It must keep both functions alive until it ends.
  void take_turns(Action resume, Action suspend) {
    const auto calling = [](nb::handle function) {
      return [function] {
        const HoldGil gil;
        PyObject* result = or_hang_at_exit([&] { return PyObject_CallNoArgs(function.ptr()); });
        if (result == nullptr) throw nb::python_error();
        Py_DECREF(result);
      };
    };
    const Guard guard = lock();
    device_->driver().set_guest({std::this_thread::get_id(), calling(resume), calling(suspend)});
    has_guest_ = true;
  }

  // Called last by that thread, since a later one may be given its id.
  void leave_turns() {
    const Guard guard = device_->lock_anyway();
    if (guard && std::exchange(has_guest_, false) && !device_->closed()) {
      device_->driver().set_guest({});
    }
  }

  void close() {
    const Guard guard = device_->lock_anyway();
    if (!guard || std::exchange(closed_, true)) return;
    Endpoint& endpoint = device_->endpoint();
    endpoint.mailboxes.erase(id_);
    if (box_.serves) endpoint.configuration = nullptr;
    if (device_->closed()) return;
    for (const Mail& mail : std::exchange(box_.mail, {})) {
      if (!box_.serves || mail.header.opcode == Opcode::management) continue;
      endpoint.answer(mail, aborted, {}, device_->driver().now());
    }
    device_->segments().free_token_id(id_);
    device_->driver().doorbell(true);
    announce();
  }

 private:
  Guard lock() const {
    Guard guard = device_->lock();
    if (closed_) throw Error(Error::closed, "the model or the claim is closed");
    return guard;
  }

  void announce() {
    ++arrivals_;
    device_->driver().notify();
  }

  std::shared_ptr<Device> device_;
  Mailbox box_;
  std::uint32_t id_ = 0;
  std::uint64_t arrivals_ = 0;
  bool closed_ = false;
  bool has_guest_ = false;
};

}  // namespace

void bind_mailbox(nb::module_& m) {
  nb::class_<Mail>(m, "Mail")
      .def_prop_ro("source", [](const Mail& self) { return Correspondent(self.cna, self.eid.low); })
      .def_prop_ro("opcode", [](const Mail& self) { return static_cast<int>(self.header.opcode); })
      .def_prop_ro("management", [](const Mail& self) { return self.header.management; })
      .def_prop_ro("queue", [](const Mail& self) { return self.header.requester_id; })
      .def_prop_ro("number", [](const Mail& self) { return self.header.tassn; })
      .def_prop_ro("token_value",
                   [](const Mail& self) {
                     const TransactionHeader& header = self.header;
                     return header.has_token ? std::optional(header.token_value) : std::nullopt;
                   })
      .def_prop_ro("address", [](const Mail& self) { return self.header.address; })
      .def_prop_ro("length", [](const Mail& self) { return self.header.length; })
      .def_prop_ro("payload", [](const Mail& self) {
        return nb::bytes(self.payload.view().data(), self.payload.size());
      });
  nb::class_<MailboxHandle>(m, "Mailbox")
      .def(nb::init<const DeviceHandle&, bool, std::uint32_t>())
      .def("take", &MailboxHandle::take)
      .def("wait", &MailboxHandle::wait, "arrivals"_a.none(), "seconds"_a)
      .def("stir", &MailboxHandle::stir)
      .def("locate", &MailboxHandle::locate)
      .def("send", &MailboxHandle::send)
      .def("answer", &MailboxHandle::answer)
      .def("map", &MailboxHandle::map)
      .def("unmap", &MailboxHandle::unmap)
      .def("take_turns", &MailboxHandle::take_turns)
      .def("leave_turns", &MailboxHandle::leave_turns)
      .def("close", &MailboxHandle::close)
      .def_prop_ro("id", &MailboxHandle::id)
      .def_prop_ro("upi", &MailboxHandle::upi)
      .def_prop_ro("arrivals", &MailboxHandle::arrivals);
}

}  // namespace softub::python
