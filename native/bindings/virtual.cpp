// Virtual time. Times are integer picoseconds.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/common.hpp"
#include "device/virtual_driver.hpp"

namespace softub::python {
namespace {

struct NetworkHandle {
  std::shared_ptr<VirtualNetwork> network;
};

void init(NetworkHandle* self, std::int64_t allocation_time,
          std::optional<std::array<std::uint32_t, 3>> sizes, bool instant_setup,
          std::uint64_t start) {
  VirtualNetwork::Options options{Duration(allocation_time), {}, instant_setup, {start}};
  if (sizes) options.frame_sizes = {(*sizes)[0], (*sizes)[1], (*sizes)[2]};
  new (self) NetworkHandle{std::make_shared<VirtualNetwork>(options)};
}

void link(NetworkHandle& self, Address a, Address b, double bits_per_second, std::int64_t delay,
          const std::string& faults) {
  self.network->link(a, b, {bits_per_second, Duration(delay), parse_faults(faults)});
}

// `settings` is a softub._virtual.Profile.
DeviceHandle open_device(NetworkHandle& self, Address node, nb::handle settings,
                         std::uint64_t seed) {
  const auto get = [&]<typename T>(const char* name, T& field) {
    field = nb::cast<T>(settings.attr(name));
  };
  const auto get_time = [&](const char* name, Duration& field) {
    field = Duration(nb::cast<std::int64_t>(settings.attr(name)));
  };
  Profile profile;
  RouteLimits limits;
  profile.recovery =
      nb::cast<bool>(settings.attr("selective")) ? Recovery::selective : Recovery::go_back_n;
  get("fast_retransmit", profile.fast_retransmit);
  get("reorder_window", profile.reorder_window);
  get("ack_every", profile.ack_every);
  get("congestion_window", profile.congestion_window);
  get("first_psn", profile.first_psn);
  get("aggregate_taacks", profile.aggregate_taacks);
  get("mtu", limits.mtu);
  get("window", limits.window);
  get_time("ack_delay", profile.ack_delay);
  get_time("timeout", profile.timeout);
  get_time("idle_timeout", profile.idle_timeout);
  get_time("patience", limits.patience);
  return {open_virtual(self.network, node, profile, limits, seed)};
}

// The tap is not owned, so that no cycle hides from the collector: Python keeps it alive.
void set_tap(NetworkHandle& self, nb::handle tap) {
  self.network->tap = nullptr;
  if (tap.is_none()) return;
  self.network->tap = [tap](Address sender, ByteView frame) {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(tap(sender, nb::bytes(frame.data(), frame.size())));
  };
}

void run_for(NetworkHandle& self, std::int64_t duration) {
  const Instant limit = self.network->now() + Duration(duration);
  while (self.network->step(limit)) {
  }
}

}  // namespace

void bind_virtual(nb::module_& m) {
  nb::class_<NetworkHandle>(m, "Network")
      .def("__init__", init, "allocation_time"_a, "frame_sizes"_a.none(), "instant_setup"_a,
           "start"_a)
      .def("add_node",
           [](NetworkHandle& self, bool is_switch) { return self.network->add_node(is_switch); })
      .def("link", link)
      .def("open", open_device)
      .def("set_tap", set_tap, "tap"_a.none())
      .def("inject",
           [](NetworkHandle& self, Address node, const nb::bytes& frame) {
             self.network->inject(node,
                                  {static_cast<const std::byte*>(frame.data()), frame.size()});
           })
      .def("run_for", run_for)
      .def_prop_ro("now", [](NetworkHandle& self) { return self.network->now().ps; });
}

}  // namespace softub::python
