#pragma once

#include "bindings/common.hpp"
#include "device/fabric/live_network.hpp"
#include "device/fabric/virtual_driver.hpp"

namespace softub::python {

// A fabric's hardware, live or in virtual time. Times are integer picoseconds.
struct NetworkHandle {
  // Empty in virtual time.
  Guard lock() const { return live ? live->lock() : Guard(); }
  Network& network() const { return simulation->network; }
  Node& node(std::uint32_t index) const { return network().node(index); }
  // Throws unless the node has such a port.
  Node& node(std::uint32_t index, std::uint16_t port) const;
  // For a device that is about to become this Entity.
  FabricTerms terms_for(Node& node, std::uint8_t entity) const;
  // The same, for one in virtual time.
  VirtualDevice describe(Node& node, std::uint8_t entity, std::uint64_t seed,
                         const Settings& settings) const;

  std::shared_ptr<Simulation> simulation;
  std::shared_ptr<LiveNetwork> live;
  // What all of its devices have in common.
  FabricTerms terms;
};

using LinkObject = Typed<"softub._topology._model.Link">;
using SettingsObject = Typed<"softub._topology._settings.Settings">;
// None outside the simulator.
using ModelObject = Typed<"softub.sim._model.Model">;

template <typename T>
T attribute(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}
inline Duration time_attribute(nb::handle object, const char* name) {
  return Duration(attribute<std::int64_t>(object, name));
}

// Throws unless it is an Entity's number.
Node::Registration& entity_slot(Node& node, std::uint8_t entity);

FabricTerms read_terms(SettingsObject settings, bool live);
Network::Options read_options(SettingsObject settings, ModelObject model, const FabricTerms& terms,
                              bool live, std::uint64_t seed, std::uint64_t start);

void bind_management(nb::class_<NetworkHandle>& network);
void bind_simulation(nb::class_<NetworkHandle>& network);

}  // namespace softub::python
