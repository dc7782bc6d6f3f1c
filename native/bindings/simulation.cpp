// What only a network in virtual time can do.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "bindings/gil.hpp"
#include "bindings/network.hpp"

namespace softub::python {
namespace {

constexpr int steps_per_signal_check = 1 << 16;

DeviceHandle open_virtual(NetworkHandle& self, std::uint32_t index, std::uint8_t entity,
                          std::uint64_t seed, const std::map<std::string, std::string>& given) {
  const Settings settings = Settings::read(given, false);
  Node& node = self.node(index);
  DeviceHandle opened{
      open_virtual(self.simulation, node, self.describe(node, entity, seed, settings))};
  const Guard guard = opened.device->lock();
  opened.device->injector().add(settings.injection);
  return opened;
}

// It is not owned, so that no cycle hides from the collector: Python keeps it alive.
void set_listener(NetworkHandle& self, Typed<"collections.abc.Callable[[], object]"> listener) {
  self.network().listener = nullptr;
  if (listener.is_none()) return;
  self.network().listener = [listener] {
    const nb::gil_scoped_acquire gil;
    call_back(listener);
  };
}

// `done` is asked at the start, and whenever the listener has had reports.
bool run_until(NetworkHandle& self, Typed<"collections.abc.Callable[[], bool]"> done,
               std::int64_t duration) {
  Network& network = self.network();
  const Instant limit = network.now() + Duration(duration);
  const auto finished = [&] { return !done.is_none() && nb::bool_(done()); };
  if (finished()) return true;
  for (std::uint64_t steps = 1;; ++steps) {
    const bool had_reports = network.has_reports();
    if (!network.step(limit)) return finished();
    if (had_reports && finished()) return true;
    if (steps % steps_per_signal_check == 0 && PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

Typed<"list[tuple[int, int, int, int, int]]", nb::list> trace(NetworkHandle& self) {
  nb::list hops;
  if (!self.network().trace) return hops;
  for (const Network::Hop& hop : *self.network().trace) {
    hops.append(nb::make_tuple(hop.time.ps, hop.node, hop.port, hop.size, hop.vl));
  }
  return hops;
}

}  // namespace

void bind_simulation(nb::class_<NetworkHandle>& network) {
  network.def("open", open_virtual, "node"_a, "entity"_a, "seed"_a, "settings"_a)
      .def("set_listener", set_listener, "listener"_a.none())
      .def("run_until", run_until)
      .def("run_for", [](NetworkHandle& self,
                         std::int64_t duration) { run_until(self, nb::handle(Py_None), duration); })
      .def("record_trace", [](NetworkHandle& self) { self.network().record_trace(); })
      .def("trace", trace);
}

}  // namespace softub::python
