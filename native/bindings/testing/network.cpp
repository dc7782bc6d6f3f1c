// Watching and disturbing a network in virtual time.
#include "bindings/network.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/gil.hpp"
#include "bindings/testing/testing.hpp"
#include "protocol/packet/codec.hpp"

namespace softub::python {
namespace {

// `profile` has the fields of Profile and RouteLimits, and each port's faults as text. The device
// speaks as on the flat fabric, over IP.
void apply_profile(nb::handle profile, VirtualDevice& device) {
  const auto get = [&]<typename T>(const char* name, T& field) {
    field = attribute<T>(profile, name);
  };
  Profile& own = device.profile = {.execution_allowance = {}};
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
  device.limits.min_rto = time_attribute(profile, "min_rto");
  device.lookup_time = {};
  device.terms.channels = 1;
  for (const auto& text : attribute<std::vector<std::string>>(profile, "faults")) {
    Faults& faults = device.fixed_ports.emplace_back(parse_faults(text));
    faults.seed = Random(faults.seed).next() + 2 * device.fixed_ports.size() + device.terms.cna;
  }
}

DeviceHandle open_with_profile(NetworkHandle& self, std::uint32_t index, std::uint8_t entity,
                               std::uint64_t seed, nb::handle profile) {
  Node& node = self.node(index);
  VirtualDevice description = self.describe(node, entity, seed, Settings::read({}, false));
  apply_profile(profile, description);
  return {open_virtual(self.simulation, node, description)};
}

// `tap` is not owned, so that no cycle hides from the collector: Python keeps it alive.
void set_tap(NetworkHandle& self, nb::handle tap) {
  self.simulation->tap = nullptr;
  if (tap.is_none()) return;
  self.simulation->tap = [tap](std::uint32_t node, ByteView frame) {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(call_back(tap, node, nb::bytes(frame.data(), frame.size())));
  };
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

}  // namespace

void bind_network_probes(nb::module_& m) {
  m.def("open_with_profile", open_with_profile);
  m.def("set_tap", set_tap, "network"_a, "tap"_a.none());
  m.def("set_first_psn",
        [](NetworkHandle& self, std::uint32_t psn) { self.simulation->first_psn = psn; });
  m.def("inject_packet", inject_packet);
}

}  // namespace softub::python
