// Building a network, and what its management reads and writes.
#include "bindings/network.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "protocol/packet/codec.hpp"

namespace softub::python {
namespace {

// The place among `names` of the text in an attribute.
template <typename Enum>
Enum choice(nb::handle object, const char* name, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, attribute<std::string>(object, name));
  if (found == names.end()) throw nb::value_error(name);
  return static_cast<Enum>(found - names.begin());
}

// `settings` is a softub.fabric._settings.Settings.
FabricTerms read_terms(nb::handle settings, bool live) {
  const auto timeout = attribute<std::optional<std::int64_t>>(settings, "timeout");
  const auto cap = attribute<std::optional<std::uint64_t>>(settings, "max_registered");
  return {
      .timeout = timeout ? Duration(*timeout)
                 : live  ? Duration(5s)
                         : Duration(50ms),
      .tunables = {.max_registered = cap.value_or(UINT64_MAX),
                   .moderation = time_attribute(settings, "moderation"),
                   .queue_depth = attribute<std::uint32_t>(settings, "queue_depth"),
                   .eid_cache = attribute<std::uint32_t>(settings, "eid_cache")},
      .mtu = attribute<std::uint32_t>(settings, "mtu"),
      .layers = attribute<std::uint8_t>(settings, "layers"),
      .channels = attribute<std::uint8_t>(settings, "channels"),
      .congestion = choice<Congestion>(settings, "congestion", {"none", "dcqcn", "caqm", "ldcp"}),
      .spray = attribute<std::string>(settings, "balancing") != "flow",
      .detours = choice<bool>(settings, "paths", {"shortest", "all"}),
  };
}

// `model` is a softub.sim._model.Model. Its routes are fixed, so a deadlock is for it to report.
void apply_model(nb::handle model, Network::Options& options) {
  options.interframe_gap = time_attribute(model, "interframe_gap");
  options.node.turns_by_port = choice<bool>(model, "turns", {"source", "port"});
  options.node.murmur = choice<bool>(model, "hash", {"softub", "murmur3"});
  options.node.queue_timeout = never;
  if (!model.attr("quanta").is_none()) {
    const auto quanta = attribute<std::vector<std::uint32_t>>(model, "quanta");
    std::copy_n(quanta.begin(), std::min<std::size_t>(quanta.size(), virtual_lanes),
                options.node.scheduling.quantum.begin());
  }

  LinkOptions& link = options.link;
  std::uint32_t cell = cell_size;
  if (const nb::object credits = model.attr("credits"); !credits.is_none()) {
    const auto number = [&](const char* name) { return attribute<std::uint32_t>(credits, name); };
    cell = number("cell_size");
    const std::uint32_t payload = std::max({link.mtu, attribute<std::uint32_t>(model, "store_size"),
                                            attribute<std::uint32_t>(model, "load_size")});
    const nb::object sizes = model.attr("frame_sizes");
    const std::uint32_t largest = sizes.is_none()
                                      ? flits_of(max_frame_size - max_mtu + payload) * flit_size
                                      : payload + attribute<std::uint32_t>(sizes, "data");
    const bool credited = link.flow_control != FlowControl::none && model.attr("pfc").is_none();
    link.credit_terms = {number("initial"),
                         number("shared"),
                         number("data_grain"),
                         number("control_grain"),
                         number("threshold"),
                         (largest + cell - 1) / cell,
                         credited ? number("initial") + number("shared") : link.buffer / cell};
  }
  if (const auto pfc =
          attribute<std::optional<std::pair<std::uint32_t, std::uint32_t>>>(model, "pfc")) {
    link.flow_control = FlowControl::pfc;
    link.pause_at = std::max(pfc->first / cell, 1U);
    link.resume_at = std::min(pfc->second / cell, link.pause_at - 1);
  }
}

void init_network(NetworkHandle* self, nb::handle settings, std::uint64_t seed, bool live,
                  std::uint64_t start, nb::handle model) {
  const FabricTerms terms = read_terms(settings, live);
  Network::Options options{
      .node = {.scheduling = {terms.layers,
                              choice<bool>(settings, "scheduler", {"priority", "dwrr"})},
               .adaptive = attribute<std::string>(settings, "balancing") == "adaptive",
               .congestion = terms.congestion,
               .queue_timeout = std::max<Duration>(terms.timeout / 4, live ? 1s : 10ms)},
      .link = {.flow_control =
                   choice<FlowControl>(settings, "flow_control", {"none", "credits", "shared"}),
               .buffer = attribute<std::uint32_t>(settings, "buffer"),
               .credit_share = attribute<double>(settings, "credit_share"),
               .mtu = terms.mtu},
      // Live, the software takes longer than any allocator would.
      .allocation_time = live ? Duration{} : time_attribute(settings, "allocation_time"),
      .start = live ? monotonic_now() : Instant{start},
      .seed = live ? secure_random() : seed};
  const auto weights = attribute<std::vector<std::uint32_t>>(settings, "weights");
  for (std::size_t level = 0; level < virtual_lanes; ++level) {
    options.node.scheduling.quantum[level] =
        terms.mtu * (level < weights.size() ? weights[level] : 1);
  }
  if (!model.is_none()) apply_model(model, options);
  const auto simulation = make_fork_safe<Simulation>(options);
  new (self) NetworkHandle{
      simulation, live ? make_fork_safe<LiveNetwork>(simulation->network) : nullptr, terms};
}

// `link` is a softub.fabric._topology.Link.
Cable cable_of(nb::handle link) {
  return {attribute<double>(link, "rate"), time_attribute(link, "delay"),
          attribute<double>(link, "error_rate")};
}

void connect(NetworkHandle& self, nb::handle link, bool trained) {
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
               nb::handle link, Address peer) {
  const Cable cable = cable_of(link);
  const Guard guard = self.lock();
  running(self).trunks().add(number, self.node(node, port), port, cable, peer);
}

nb::dict port_state(NetworkHandle& self, std::uint32_t node, std::uint16_t port) {
  static constexpr std::array training = {"Link_Idle", "Probe",          "Discovery",
                                          "Config",    "Send_NullBlock", "Link_Active"};
  static constexpr std::array data_link = {"DLL_Disabled", "DLL_Param_Init", "DLL_Credit_Init",
                                           "DLL_Normal"};
  struct {
    Lmsm::State training{};
    Link::State state{};
    Link::End neighbour;
    std::uint32_t granted = 0;
  } seen;
  Duration stalled{};
  {
    const Guard guard = self.lock();
    if (const std::optional<Link>& link = self.node(node, port).port(port).link) {
      seen = {link->training(), link->state(), link->up() ? link->neighbour() : Link::End{},
              link->granted()};
    }
    stalled = self.node(node, port).port(port).time_stalled(self.network().now());
  }
  nb::dict result;
  result["up"] = seen.state == Link::State::normal;
  result["lmsm"] = training.at(static_cast<std::size_t>(seen.training));
  result["dll"] = data_link.at(static_cast<std::size_t>(seen.state));
  result["neighbour"] = to_int(seen.neighbour.guid);
  result["neighbour_port"] = seen.neighbour.port;
  result["cell_flits"] = cell_flits;
  result["credits"] = seen.granted;
  result["stalled_seconds"] = std::chrono::duration<double>(stalled).count();
  return result;
}

nb::list port_counters(NetworkHandle& self, std::uint32_t index) {
  std::vector<PortCounters> copies;
  {
    const Guard guard = self.lock();
    Node& node = self.node(index);
    for (int port = 0; port < node.inner_port(); ++port) copies.push_back(node.port(port).counters);
  }
  nb::list result;
  for (const PortCounters& counters : copies) result.append(to_dict(counters));
  return result;
}

nb::dict key_counters(NetworkHandle& self, std::uint32_t index, std::uint16_t port) {
  nb::dict result;
  if (!self.live) return result;
  Guard guard = self.lock();
  const Counters* found =
      self.live->has_trunks() ? self.live->trunks().counters(self.node(index), port) : nullptr;
  if (found == nullptr) return result;
  const Counters copy = *found;
  guard = {};
#define SOFTUB_REPORT(name) result[#name] = copy.name;
  SOFTUB_KEY_COUNTERS(SOFTUB_REPORT)
  SOFTUB_REPORT(send_errors)
#undef SOFTUB_REPORT
  return result;
}

nb::dict node_counters(NetworkHandle& self, std::uint32_t index) {
  Guard guard = self.lock();
  const NodeCounters copy = self.node(index).counters;
  guard = {};
  return to_dict(copy);
}

// `table` is a softub.fabric._tables.Table.
void set_routes(NetworkHandle& self, std::uint32_t index, nb::handle table) {
  const auto ports = [&](nb::handle numbers) {
    auto list = nb::cast<PortList>(numbers);
    for (const std::uint16_t port : list) self.node(index, port);
    return list;
  };
  RouteTable routes;
  std::unordered_map<PyObject*, std::uint32_t> added;
  const auto ways = [&](nb::handle w) {
    const auto [entry, is_new] = added.try_emplace(w.ptr());
    if (is_new) entry->second = routes.add_ways({ports(w[0]), ports(w[1]), ports(w[2])});
    return entry->second;
  };
  const auto cna_of = [](nb::handle number) {
    const auto cna = nb::cast<std::uint32_t>(number);
    if (cna >> cna_bits != 0) throw nb::value_error("a CNA has 24 bits");
    return cna;
  };
  for (const auto [key, value] : attribute<nb::dict>(table, "prefixes")) {
    routes.add_prefix(cna_of(key[0]), nb::cast<std::uint32_t>(key[1]), ways(value));
  }
  for (const auto [cna, value] : attribute<nb::dict>(table, "exact")) {
    routes.add_exact(cna_of(cna), ways(value));
  }
  if (!table.attr("default").is_none()) routes.set_default(ways(table.attr("default")));
  for (const auto [in, outs] : attribute<nb::dict>(table, "steps")) {
    for (const std::uint16_t out : ports(outs)) routes.add_step(nb::cast<std::uint16_t>(in), out);
  }
  const Guard guard = self.lock();
  self.node(index).set_routes(std::move(routes), self.network().now());
}

Node::Registration& registration(Node& node, std::uint8_t entity) {
  if (entity == 0 || entity >= max_entities) throw nb::index_error("an Entity is from 1 to 63");
  return node.registration(entity);
}

void set_entity(NetworkHandle& self, std::uint32_t node, std::uint8_t entity, nb::handle eid,
                std::uint32_t upi) {
  const Eid value = to_eid(eid);
  const Guard guard = self.lock();
  Node::Registration& slot = registration(self.node(node), entity);
  if (std::exchange(slot.eid, value) != value) slot.allowed.reset();
  slot.upi = upi;
}

void set_access(NetworkHandle& self, std::uint32_t node, std::uint8_t entity, nb::handle eids) {
  std::optional<std::set<Eid>> allowed;
  if (!eids.is_none()) {
    allowed.emplace();
    for (const nb::handle eid : eids) allowed->insert(to_eid(eid));
  }
  const Guard guard = self.lock();
  registration(self.node(node), entity).allowed = std::move(allowed);
}

// Each route is a prefix, its length, a CNA and an NPI.
void set_ip_routes(NetworkHandle& self, nb::handle routes) {
  IpRoutes table;
  for (const nb::handle route : routes) {
    const Eid prefix = to_eid(route[0]);
    const auto length = nb::cast<std::uint32_t>(route[1]);
    if (length > 128) throw nb::value_error("a prefix has at most 128 bits");
    table.add({prefix.high, prefix.low}, length, nb::cast<Address>(route[2]),
              nb::cast<std::uint32_t>(route[3]));
  }
  const Guard guard = self.lock();
  self.network().directory.ip = std::move(table);
}

void send_management(NetworkHandle& self, std::uint32_t node, const nb::bytes& packet) {
  const Guard guard = self.lock();
  if (!self.network().send_management(self.node(node), view_of(packet))) {
    throw nb::value_error("a management packet has from 8 to 2108 bytes");
  }
}

nb::list take_reports(NetworkHandle& self) {
  Guard guard = self.lock();
  const std::vector<Report> reports =
      self.live ? self.live->take_reports() : self.network().take_reports();
  guard = {};
  nb::list events;
  for (const Report& r : reports) {
    if (r.kind == Report::management) {
      events.append(nb::make_tuple("management", r.node, r.port == Frame::local ? -1 : int{r.port},
                                   nb::bytes(r.packet.data(), r.packet.size())));
    } else if (r.kind == Report::detached) {
      events.append(nb::make_tuple("detached", r.node, r.port));
    } else if (r.kind == Report::timer) {
      events.append(nb::make_tuple("timer"));
    } else {
      events.append(nb::make_tuple("link", r.node, r.port, r.kind == Report::link_up));
    }
  }
  return events;
}

void admit(NetworkHandle& self, int fd, std::uint32_t index, std::uint8_t entity) {
  Fd socket(fd);
  const Guard guard = self.lock();
  Node& node = self.node(index);
  running(self).admit(node, std::move(socket), self.terms_for(node, entity));
}

}  // namespace

Node& NetworkHandle::node(std::uint32_t index, std::uint16_t port) const {
  Node& found = node(index);
  if (port >= found.inner_port()) throw nb::index_error("the node has no such port");
  return found;
}

FabricTerms NetworkHandle::terms_for(Node& node, std::uint8_t entity) const {
  const Node::Registration& slot = registration(node, entity);
  if (node.cna == 0 || slot.eid == Eid{} || slot.entity != nullptr) {
    throw Error(Error::invalid, "the Entity is not registered, or has a device already");
  }
  FabricTerms own = terms;
  own.eid = slot.eid;
  own.cna = node.cna + entity;
  own.upi = slot.upi;
  own.line_rate = network().line_rate(node);
  own.patience = network().patience();
  own.channels = std::clamp<std::uint16_t>(node.inner_port(), 1, terms.channels);
  return own;
}

void bind_network(nb::module_& m) {
  nb::class_<NetworkHandle> network(m, "Network");
  bind_simulation(network);
  network
      .def("__init__", init_network, "settings"_a, "seed"_a = 0, "live"_a = false, "start"_a = 0,
           "model"_a.none() = nb::none())
      .def(
          "add_node",
          [](NetworkHandle& self, nb::handle guid, std::uint16_t ports,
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
             const std::optional<KeyHandle>& key) {
            const Guard guard = self.lock();
            running(self).open_trunks(address, count, key ? key->key : nullptr);
          },
          "address"_a, "count"_a, "key"_a.none() = nb::none())
      .def("key_counters", key_counters)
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
      .def("port", port_state)
      .def("counters", port_counters)
      .def("node_counters", node_counters)
      .def("set_cna",
           [](NetworkHandle& self, std::uint32_t node, Address cna) {
             const Guard guard = self.lock();
             self.node(node).cna = node_cna(cna);
           })
      .def("set_routes", set_routes)
      .def("set_entity", set_entity)
      .def("set_access", set_access, "node"_a, "entity"_a, "eids"_a.none())
      .def("set_directory",
           [](NetworkHandle& self, nb::handle eid, Address cna, std::uint32_t upi) {
             const Eid value = to_eid(eid);
             const Guard guard = self.lock();
             self.network().set_directory(value, cna, upi);
           })
      .def("set_ip_routes", set_ip_routes)
      .def("send", send_management)
      .def("take_events", take_reports)
      .def("wake_at",
           [](NetworkHandle& self, std::uint64_t time) {
             const Guard guard = self.lock();
             self.network().report_at({time});
           })
      .def("fileno", [](NetworkHandle& self) { return running(self).fd(); })
      .def("admit", admit)
      .def("close", [](NetworkHandle& self) { self.live.reset(); })
      .def_prop_ro("now", [](NetworkHandle& self) {
        return (self.live ? monotonic_now() : self.network().now()).ps;
      });
}

}  // namespace softub::python
