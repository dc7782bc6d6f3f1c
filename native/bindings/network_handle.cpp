// What the test module also needs of a network, so both modules compile this file.
#include "bindings/network.hpp"

namespace softub::python {

Node::Registration& entity_slot(Node& node, std::uint8_t entity) {
  if (entity == 0 || entity >= max_entities) throw nb::index_error("an Entity is from 1 to 63");
  return node.registration(entity);
}

Node& NetworkHandle::node(std::uint32_t index, std::uint16_t port) const {
  Node& found = node(index);
  if (port >= found.inner_port()) throw nb::index_error("the node has no such port");
  return found;
}

FabricTerms NetworkHandle::terms_for(Node& node, std::uint8_t entity) const {
  const Node::Registration& slot = entity_slot(node, entity);
  if (node.cna == 0 || slot.eid == Eid{} || slot.entity != nullptr) {
    throw Error(Error::invalid, "the Entity is not registered, or has a device already");
  }
  FabricTerms own = terms;
  own.eid = slot.eid;
  own.cna = node.cna + entity;
  own.upi = slot.upi;
  own.line_rate = network().line_rate(node);
  own.min_rto = network().min_rto();
  own.channels = std::clamp<std::uint16_t>(node.inner_port(), 1, terms.channels);
  return own;
}

VirtualDevice NetworkHandle::describe(Node& node, std::uint8_t entity, std::uint64_t seed,
                                      const Settings& settings) const {
  FabricTerms own = terms_for(node, entity);
  settings.override(own.timeout, own.tunables);
  VirtualDevice description(own);
  description.profile.first_psn = simulation->first_psn;
  // A successor in the same place must not get its predecessor's TokenIDs and channel numbers.
  description.seed =
      Random(Random(seed).next() ^ own.cna << 32 ^ node.registration(entity).epoch).next();
  return description;
}

}  // namespace softub::python
