// Building a network, and joining live devices and other parts to it.
#include "bindings/network.hpp"

#include <nanobind/stl/optional.h>

namespace softub::python {
namespace {

void init_network(NetworkHandle* self, SettingsObject settings, std::uint64_t seed, bool live,
                  std::uint64_t start, ModelObject model) {
  const FabricTerms terms = read_terms(settings, live);
  const auto simulation =
      make_fork_safe<Simulation>(read_options(settings, model, terms, live, seed, start));
  new (self) NetworkHandle{
      simulation, live ? make_fork_safe<LiveNetwork>(simulation->network) : nullptr, terms};
}

Cable cable_of(LinkObject link) {
  return {attribute<double>(link, "rate"), time_attribute(link, "delay"),
          attribute<double>(link, "error_rate")};
}

void connect(NetworkHandle& self, LinkObject link, bool trained) {
  const auto a_port = attribute<std::uint16_t>(link, "a_port");
  const auto b_port = attribute<std::uint16_t>(link, "b_port");
  Node& a = self.node(attribute<std::uint32_t>(link, "a"), a_port);
  Node& b = self.node(attribute<std::uint32_t>(link, "b"), b_port);
  const Cable cable = cable_of(link);
  const Guard guard = self.lock();
  self.network().connect(a, a_port, b, b_port, cable, trained);
}

LiveNetwork& running(const NetworkHandle& self) {
  if (!self.live) throw Error(Error::closed, "the network is not running live");
  return *self.live;
}

void add_trunk(NetworkHandle& self, std::uint32_t number, std::uint32_t node, std::uint16_t port,
               LinkObject link, Address peer) {
  const Cable cable = cable_of(link);
  const Guard guard = self.lock();
  running(self).trunks().add(number, self.node(node, port), port, cable, peer);
}

void admit(NetworkHandle& self, int fd, std::uint32_t index, std::uint8_t entity) {
  Fd socket(fd);
  const Guard guard = self.lock();
  Node& node = self.node(index);
  running(self).admit(node, std::move(socket), self.terms_for(node, entity));
}

}  // namespace

void bind_network(nb::module_& m) {
  nb::class_<NetworkHandle> network(m, "Network");
  bind_management(network);
  bind_simulation(network);
  network
      .def("__init__", init_network, "settings"_a, "seed"_a = 0, "live"_a = false, "start"_a = 0,
           "model"_a.none() = nb::none())
      .def(
          "add_node",
          [](NetworkHandle& self, WideInt guid, std::uint16_t ports,
             std::optional<std::int64_t> time) {
            const Guid value = to_eid(guid);
            const Guard guard = self.lock();
            return self.network()
                .add_node(value, ports, time ? std::optional(Duration(*time)) : std::nullopt)
                .index;
          },
          "guid"_a, "ports"_a, "allocation_time"_a.none() = nb::none())
      .def("connect", connect, "link"_a, "trained"_a = false)
      .def(
          "open_trunks",
          [](NetworkHandle& self, Address address, std::uint32_t count,
             const std::optional<KeyHandle>& key, bool trusted) {
            const Guard guard = self.lock();
            running(self).open_trunks(address, count, key ? key->key : nullptr, trusted);
          },
          "address"_a, "count"_a, "key"_a.none(), "trusted"_a)
      .def("add_trunk", add_trunk)
      .def("plug",
           [](NetworkHandle& self, std::uint32_t node, std::uint16_t port, bool plugged) {
             const Guard guard = self.lock();
             self.network().plug(self.node(node, port), port, plugged);
           })
      .def("change_cable",
           [](NetworkHandle& self, std::uint32_t node, std::uint16_t port, double rate,
              double errors) {
             const Guard guard = self.lock();
             self.network().change_cable(self.node(node, port), port, rate, errors);
           })
      .def("fileno", [](NetworkHandle& self) { return running(self).fd(); })
      .def("admit", admit)
      .def_prop_ro("failed", [](NetworkHandle& self) { return self.live && self.live->failed(); })
      .def("close", [](NetworkHandle& self) { self.live.reset(); })
      .def_prop_ro("now", [](NetworkHandle& self) {
        return (self.live ? monotonic_now() : self.network().now()).ps;
      });
}

}  // namespace softub::python
