#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/common.hpp"
#include "bindings/gil.hpp"
#include "device/drivers/open.hpp"

namespace softub::python {
namespace {

DeviceHandle open_device(const std::map<std::string, std::string>& given) {
  const ReleaseGil unlocked;
  Settings settings = Settings::read(given);
  settings.while_waiting = run_signal_handlers;
  DeviceHandle opened{.device = open_live(settings), .key = settings.key, .ports = settings.ports};
  opened.listen();
  return opened;
}

bool close_device(DeviceHandle& self) {
  const std::shared_ptr<AsyncEvents> events = self.events;
  const ReleaseGil unlocked;
  const bool released = self.device->close();
  if (const Guard guard = self.device->lock_anyway(); guard && events) {
    // Closed Jetties still refer to the queue, and must not keep its descriptor open.
    const AsyncEvents emptied = std::move(*events);
  }
  return released;
}

CounterDict counters(DeviceHandle& self) {
  Counters copy;
  {
    const Guard guard = self.device->lock();
    copy = self.device->counters();
  }
  return to_dict(copy);
}

std::uint32_t grant(DeviceHandle& self, const Buffer& buffer, std::size_t offset, std::size_t size,
                    std::uint8_t rights, std::uint32_t token_value) {
  const Guard guard = self.device->lock();
  self.device->prepare_for(buffer.bytes.data());
  Segments& segments = self.device->segments();
  const std::uint32_t token_id = segments.allocate_token_id();
  segments.grant(token_id, buffer.bytes.subspan(offset, size),
                 {.rights = rights, .primary = token_value, .backup = token_value}, buffer.shared);
  if (buffer.is_allocated) segments.allow_views(token_id);
  return token_id;
}

void set_token_values(DeviceHandle& self, std::uint32_t token_id, std::uint64_t address,
                      std::uint32_t primary, std::uint32_t backup) {
  const Guard guard = self.device->lock();
  self.device->segments().set_token_values(token_id, address, primary, backup);
}

void free_token_id(DeviceHandle& self, std::uint32_t token_id) {
  const Guard guard = self.device->lock();
  self.device->segments().free_token_id(token_id);
}

bool wait_until_unused(DeviceHandle& self, std::uint32_t token_id, double seconds) {
  return wait_interruptibly(*self.device, seconds, [&](Guard& guard, Instant until) {
    return self.device->segments().wait_until_unused(guard, token_id, until);
  });
}

std::pair<int, int> ends_of(PortRange ports) { return {ports.low, ports.high}; }

double timeout(DeviceHandle& self) {
  return std::chrono::duration<double>(self.device->endpoint().profile.timeout).count();
}

void extend_timeout(DeviceHandle& self, double seconds) {
  const Guard guard = self.device->lock();
  Duration& timeout = self.device->endpoint().profile.timeout;
  timeout = std::max(timeout, std::chrono::round<Duration>(std::chrono::duration<double>(seconds)));
}

}  // namespace

void bind_device(nb::module_& m) {
  m.def("is_on_this_host", [](WideInt eid) { return is_own_host(flat_address(to_eid(eid))); });
  m.def("eid_host", [](WideInt eid) { return host_text(flat_address(to_eid(eid))); });
  m.def("eid_address", [](WideInt eid) { return address_text(flat_address(to_eid(eid))); });
  m.def("is_ipv6", [](WideInt eid) { return is_ipv6(to_eid(eid).low); });
  m.def("learn_hosts", learn_hosts);
  m.def("default_ports", [] { return ends_of(default_ports()); });
  m.def("default_timeout", [] { return std::chrono::duration<double>(default_timeout()).count(); });
  m.def("keep_for_ever", [](nb::handle object) { object.inc_ref(); });
  nb::class_<DeviceHandle> device(m, "Device");
  bind_control(m, device);
  bind_key(m, device);
  device.def_static("open", open_device)
      .def("close", close_device)
      .def("check_open", [](DeviceHandle& self) { self.device->check_open(); })
      .def("counters", counters)
      .def("charge",
           [](DeviceHandle& self, std::uint64_t bytes) {
             const Guard guard = self.device->lock();
             self.device->segments().charge(bytes);
           })
      .def("refund",
           [](DeviceHandle& self, std::uint64_t bytes) {
             const Guard guard = self.device->lock();
             self.device->segments().refund(bytes);
           })
      .def("publish",
           [](DeviceHandle& self, const std::string& label, const std::string& text) {
             const Guard guard = self.device->lock();
             self.device->publish(label, text);
           })
      .def("owner_of",
           [](DeviceHandle& self, WideInt eid) {
             const Guard guard = self.device->lock();
             return self.device->driver().owner_of(to_eid(eid));
           })
      .def("grant", grant)
      .def("set_token_values", set_token_values)
      .def("free_token_id", free_token_id)
      .def("wait_until_unused", wait_until_unused)
      .def("forget",
           [](DeviceHandle& self, const Buffer& memory) {
             const Guard guard = self.device->lock();
             self.device->coherence().forget(
                 {reinterpret_cast<std::uintptr_t>(memory.bytes.data()), memory.bytes.size()});
           })
      .def("is_cached",
           [](DeviceHandle& self, const Buffer& memory) {
             const Guard guard = self.device->lock();
             return self.device->coherence().is_cached(
                 {reinterpret_cast<std::uintptr_t>(memory.bytes.data()), memory.bytes.size()});
           })
      .def("has_stores",
           [](DeviceHandle& self, std::uint64_t address, std::uint64_t size) {
             const Guard guard = self.device->lock();
             return self.device->coherence().has_stores({address, size});
           })
      .def("poisoned",
           [](DeviceHandle& self, std::uint64_t address, std::uint64_t size) {
             const Guard guard = self.device->lock();
             std::vector<std::pair<std::uint64_t, std::uint64_t>> runs;
             for (const Span run : self.device->coherence().poisoned({address, size})) {
               runs.emplace_back(run.address - address, run.size);
             }
             return runs;
           })
      .def("poison",
           [](DeviceHandle& self, std::uint64_t address, std::uint64_t size) {
             const Guard guard = self.device->lock();
             self.device->coherence().poison({address, size});
           })
      .def("extend_timeout", extend_timeout)
      .def_prop_ro("inherited", [](DeviceHandle& self) { return self.device->inherited(); })
      .def_prop_ro("ports", [](DeviceHandle& self) { return ends_of(self.ports); })
      .def_prop_ro("timeout", timeout)
      .def_prop_ro("queue_depth",
                   [](DeviceHandle& self) { return self.device->tunables.queue_depth; })
      .def_prop_ro("channels", [](DeviceHandle& self) { return self.device->driver().channels(); })
      .def_prop_ro("cna", [](DeviceHandle& self) { return self.device->endpoint().address(0); })
      .def_prop_ro("eid", [](DeviceHandle& self) { return to_int(self.device->endpoint().eid); });
}

}  // namespace softub::python
