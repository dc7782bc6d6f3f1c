#include <nanobind/stl/optional.h>

#include "bindings/common.hpp"
#include "device/direct/lease.hpp"
#include "device/memory/heartbeat.hpp"

namespace softub::python {
namespace {

// A size of 0 makes it a Jetty.
void init_remote(Remote* self, DeviceHandle& device, WideInt eid, std::uint32_t id,
                 std::uint32_t token_value, std::uint64_t address, std::uint64_t size,
                 std::uint8_t rights) {
  std::optional<Target::Segment> segment;
  if (size != 0) segment = {id, token_value, address};
  auto target = std::make_shared<Target>(to_eid(eid), segment);
  new (self) Remote{device.device,
                    std::move(target),
                    id,
                    token_value,
                    address,
                    size,
                    rights,
                    is_in_this_process(to_eid(eid)),
                    nullptr};
}

// Call after the first request. Returns the path, if there is one, and the reason.
Typed<"tuple[typing.Literal['direct', 'wire'], str]", nb::tuple> settle(Remote& self) {
  const Target& target = *self.open_target();
  PathKind path{};
  const char* reason = nullptr;
  {
    const Guard guard = self.device->lock();
    path = target.path;
    reason = target.reason;
    if (target.lease && target.lease->answered()) self.lease = target.lease;
    // A sandbox can take process_vm_writev away at any time.
    if (self.lease) reason = self.lease->describe();
  }
  return nb::make_tuple(path == PathKind::direct ? "direct" : "wire", reason);
}

// Takes the way that an import from the same Home has just found on the wire. Finding it again
// would take several system calls.
void share_routes(Remote& self, const Remote& other) {
  Target& target = *self.open_target();
  const Target& found = *other.open_target();
  const Guard guard = self.device->lock();
  if (self.device != other.device || target.eid != found.eid || found.path != PathKind::wire) {
    throw nb::value_error("that is no import from the same Home on the wire");
  }
  target.path = found.path;
  target.reason = found.reason;
  target.routes = found.routes;
  target.mtu = found.mtu;
}

void release(Remote& self) {
  self.target.reset();
  self.lease.reset();
}

class HeartbeatHandle {
 public:
  HeartbeatHandle(const Remote& remote, std::uint64_t offset, std::uint64_t word,
                  std::uint64_t count_mask, std::uint64_t owner_mask, double interval)
      : device_(remote.device) {
    Heartbeat::Options options{
        .target = remote.open_target(),
        .header = {.has_token = true,
                   .token_id = remote.id,
                   .token_value = remote.token_value,
                   .address = remote.address + offset},
        .word = word,
        .count_mask = count_mask,
        .owner_mask = owner_mask,
        .interval = std::chrono::ceil<Duration>(std::chrono::duration<double>(interval))};
    const Guard guard = device_->lock();
    heartbeat_ = make_fork_safe<Heartbeat>(*device_, std::move(options));
  }
  HeartbeatHandle(const HeartbeatHandle&) = delete;
  HeartbeatHandle& operator=(const HeartbeatHandle&) = delete;
  ~HeartbeatHandle() { stop(); }

  void stop() {
    Guard guard = device_->lock_anyway();
    if (!guard || !heartbeat_) return;
    heartbeat_->stop(guard);
    heartbeat_.reset();
  }

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<Heartbeat> heartbeat_;
};

// The device has the hold until this is ended or dropped.
class HoldHandle {
 public:
  HoldHandle(const DeviceHandle& device, std::uint64_t number)
      : device_(device.device), number_(number) {
    const Guard guard = device_->lock();
    device_->holds().own.insert(number_);
  }
  HoldHandle(const HoldHandle&) = delete;
  HoldHandle& operator=(const HoldHandle&) = delete;
  ~HoldHandle() { end(); }

  std::uint64_t number() const { return number_; }
  void end() {
    const Guard guard = device_->lock_anyway();
    if (guard && !std::exchange(ended_, true)) device_->holds().own.extract(number_);
  }

 private:
  std::shared_ptr<Device> device_;
  std::uint64_t number_;
  bool ended_ = false;
};

int judge_hold(const DeviceHandle& handle, WideInt holder, std::uint64_t hold) {
  Device& device = *handle.device;
  const Guard guard = device.lock();
  const Holds::Answer answer = device.holds().judge(to_eid(holder), hold);
  device.driver().doorbell(true);
  return static_cast<int>(answer);
}

void drain_writes(const Remote& self) {
  const Eid home = self.open_target()->eid;
  const ReleaseGil unlocked;
  Guard guard = self.device->lock();
  self.device->holds().drain(guard, home, {self.address, self.size});
}

}  // namespace

const std::shared_ptr<Target>& Remote::open_target() const {
  device->check_open();
  if (!target) throw Error(Error::closed, "this import is closed; import the ticket again");
  return target;
}

void Remote::refuse_unless_copy(Opcode opcode, bool reduces) {
  const char* what = is_atomic(opcode)   ? "an atomic, which locks and counters need too,"
                     : is_masked(opcode) ? "a masked write"
                     : reduces           ? "a reduction"
                                         : nullptr;
  if (what == nullptr) return;
  throw Error(Error::unsupported, std::string(what) +
                                      " cannot be done on GPU memory, which takes only reads, "
                                      "writes and messages; use host memory for it");
}

void bind_remote(nb::module_& m) {
  nb::class_<Remote>(m, "Remote", nb::is_weak_referenceable())
      .def("__init__", init_remote, "device"_a, "eid"_a, "id"_a, "token_value"_a, "address"_a,
           "size"_a, "rights"_a = 0)
      .def("_settle", settle)
      .def("_share_routes", share_routes)
      .def("_has_lapsed", [](const Remote& self) { return self.lease && !self.lease->stands(); })
      .def("_is_diverted",
           [](const Remote& self) { return self.lease && self.lease->is_diverted(); })
      .def("_drain_writes", drain_writes)
      .def("_release", release);
  nb::class_<HoldHandle>(m, "Hold")
      .def(nb::init<const DeviceHandle&, std::uint64_t>())
      .def_prop_ro("number", &HoldHandle::number)
      .def("end", &HoldHandle::end);
  m.def("judge_hold", judge_hold, "device"_a, "holder"_a, "hold"_a);
  nb::class_<HeartbeatHandle>(m, "Heartbeat")
      .def(nb::init<const Remote&, std::uint64_t, std::uint64_t, std::uint64_t, std::uint64_t,
                    double>())
      .def("stop", &HeartbeatHandle::stop);
}

}  // namespace softub::python
