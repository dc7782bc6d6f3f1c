// What only a network in virtual time can do.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/network.hpp"
#include "protocol/packet/codec.hpp"

namespace softub::python {
namespace {

constexpr int steps_per_signal_check = 1 << 16;

// Calls Python from between two packets. A device's lock may be held, so the collector must not
// run: it might close one of that device's Jetties.
template <typename... Args>
nb::object call_back(nb::handle function, Args&&... args) {
  const auto restore = [](const int* was_enabled) {
    if (*was_enabled != 0) PyGC_Enable();
  };
  const int was_enabled = PyGC_Disable();
  const std::unique_ptr<const int, decltype(restore)> scope(&was_enabled, restore);
  return function(std::forward<Args>(args)...);
}

// `profile` has the fields of Profile and RouteLimits, and each port's faults as text. The device
// speaks as on the flat fabric, over IP.
void apply_profile(nb::handle profile, VirtualDevice& device) {
  const auto get = [&]<typename T>(const char* name, T& field) {
    field = attribute<T>(profile, name);
  };
  Profile& own = device.profile = {};
  own.recovery = attribute<bool>(profile, "selective") ? Recovery::selective : Recovery::go_back_n;
  get("fast_retransmit", own.fast_retransmit);
  get("reorder_window", own.reorder_window);
  get("ack_every", own.ack_every);
  get("congestion_window", own.congestion_window);
  get("first_psn", own.first_psn);
  get("aggregate_taacks", own.aggregate_taacks);
  get("mtu", device.limits.mtu);
  get("window", device.limits.window);
  own.ack_delay = time_attribute(profile, "ack_delay");
  own.timeout = time_attribute(profile, "timeout");
  own.idle_timeout = time_attribute(profile, "idle_timeout");
  device.limits.patience = time_attribute(profile, "patience");
  device.lookup_time = {};
  device.terms.channels = 1;
  for (const auto& text : attribute<std::vector<std::string>>(profile, "faults")) {
    Faults& faults = device.fixed_ports.emplace_back(parse_faults(text));
    faults.seed = Random(faults.seed).next() + 2 * device.fixed_ports.size() + device.terms.cna;
  }
}

DeviceHandle open_virtual(NetworkHandle& self, std::uint32_t index, std::uint8_t entity,
                          std::uint64_t seed, const std::map<std::string, std::string>& given,
                          nb::handle profile) {
  const Settings settings = Settings::read(given, false);
  Node& node = self.node(index);
  FabricTerms terms = self.terms_for(node, entity);
  settings.override(terms.timeout, terms.tunables);
  VirtualDevice description(terms);
  description.profile.first_psn = self.simulation->first_psn;
  if (!profile.is_none()) apply_profile(profile, description);
  // A successor in the same place must not get its predecessor's TokenIDs and channel numbers.
  description.seed =
      Random(Random(seed).next() ^ terms.cna << 32 ^ node.registration(entity).epoch).next();
  DeviceHandle opened{open_virtual(self.simulation, node, description)};
  const Guard guard = opened.device->lock();
  opened.device->injector().add(settings.injection);
  return opened;
}

// Neither callback is owned, so that no cycle hides from the collector: Python keeps it alive.
void set_listener(NetworkHandle& self, Typed<"collections.abc.Callable[[], object]"> listener) {
  self.network().listener = nullptr;
  if (listener.is_none()) return;
  self.network().listener = [listener] {
    const nb::gil_scoped_acquire gil;
    call_back(listener);
  };
}

void set_tap(NetworkHandle& self, Typed<"collections.abc.Callable[[int, bytes], bool]"> tap) {
  self.simulation->tap = nullptr;
  if (tap.is_none()) return;
  self.simulation->tap = [tap](std::uint32_t node, ByteView frame) {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(call_back(tap, node, nb::bytes(frame.data(), frame.size())));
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

// As if it had come over a link.
void inject_packet(NetworkHandle& self, std::uint32_t index, std::uint8_t entity,
                   const nb::bytes& bytes) {
  Entity* device = self.node(index).registration(entity).entity;
  if (device == nullptr) return;
  FramePtr frame = self.network().pool.make(Frame::Kind::packet);
  frame->keep(view_of(bytes));
  frame->corrupt = decode(frame->bytes, Framing::native, frame->packet) != DecodeResult::ok;
  device->deliver(std::move(frame), self.network().now());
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
  network
      .def("open", open_virtual, "node"_a, "entity"_a, "seed"_a, "settings"_a,
           "profile"_a.none() = nb::none())
      .def("set_listener", set_listener, "listener"_a.none())
      .def("set_tap", set_tap, "tap"_a.none())
      .def("set_first_psn",
           [](NetworkHandle& self, std::uint32_t psn) { self.simulation->first_psn = psn; })
      .def("inject", inject_packet)
      .def("run_until", run_until)
      .def("run_for", [](NetworkHandle& self,
                         std::int64_t duration) { run_until(self, nb::handle(Py_None), duration); })
      .def("record_trace", [](NetworkHandle& self) { self.network().record_trace(); })
      .def("trace", trace);
}

}  // namespace softub::python
