#include <nanobind/stl/optional.h>

#include "bindings/common.hpp"
#include "device/direct/lease.hpp"

namespace softub::python {
namespace {

// A size of 0 makes it a Jetty.
void init(Remote* self, DeviceHandle& device, nb::handle eid, std::uint32_t id,
          std::uint32_t token_value, std::uint64_t address, std::uint64_t size) {
  std::optional<Target::Segment> segment;
  if (size != 0) segment = {id, token_value, address};
  auto target = std::make_shared<Target>(to_eid(eid), segment);
  new (self) Remote{device.device, std::move(target), id, token_value, address, size, nullptr};
}

// Call after the first request. Returns the path, if there is one, and the reason.
nb::tuple settle(Remote& self) {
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

void release(Remote& self) {
  self.target.reset();
  self.lease.reset();
}

}  // namespace

const std::shared_ptr<Target>& Remote::open_target() const {
  device->check_open();
  if (!target) throw Error(Error::closed, "this import is closed; import the ticket again");
  return target;
}

void bind_remote(nb::module_& m) {
  nb::class_<Remote>(m, "Remote", nb::is_weak_referenceable())
      .def("__init__", init)
      .def("_settle", settle)
      .def("_release", release);
}

}  // namespace softub::python
