// What a fabric's agents read from a network's nodes, and write into them.
#include <nanobind/stl/vector.h>

#include "bindings/network.hpp"

namespace softub::python {
namespace {

Typed<"dict[str, typing.Any]", nb::dict> port_state(NetworkHandle& self, std::uint32_t node,
                                                    std::uint16_t port) {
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

Typed<"list[dict[str, int]]", nb::list> port_counters(NetworkHandle& self, std::uint32_t index) {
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

CounterDict key_counters(NetworkHandle& self, std::uint32_t index, std::uint16_t port) {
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

CounterDict node_counters(NetworkHandle& self, std::uint32_t index) {
  Guard guard = self.lock();
  const NodeCounters copy = self.node(index).counters;
  guard = {};
  return to_dict(copy);
}

void set_routes(NetworkHandle& self, std::uint32_t index,
                Typed<"softub._topology._tables.Table"> table) {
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

void set_entity(NetworkHandle& self, std::uint32_t node, std::uint8_t entity, WideInt eid,
                std::uint32_t upi) {
  const Eid value = to_eid(eid);
  const Guard guard = self.lock();
  Node::Registration& slot = entity_slot(self.node(node), entity);
  if (std::exchange(slot.eid, value) != value) slot.allowed.reset();
  slot.upi = upi;
}

void set_access(NetworkHandle& self, std::uint32_t node, std::uint8_t entity,
                Typed<"list[int]"> eids) {
  std::optional<std::set<Eid>> allowed;
  if (!eids.is_none()) {
    allowed.emplace();
    for (const nb::handle eid : eids) allowed->insert(to_eid(eid));
  }
  const Guard guard = self.lock();
  entity_slot(self.node(node), entity).allowed = std::move(allowed);
}

// Each route is a prefix, its length, a CNA and an NPI.
void set_ip_routes(NetworkHandle& self, Typed<"list[softub._management._ip.IpRoute]"> routes) {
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

Typed<"list[tuple[typing.Any, ...]]", nb::list> take_reports(NetworkHandle& self) {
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

}  // namespace

void bind_management(nb::class_<NetworkHandle>& network) {
  network.def("key_counters", key_counters)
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
           [](NetworkHandle& self, WideInt eid, Address cna, std::uint32_t upi) {
             const Eid value = to_eid(eid);
             const Guard guard = self.lock();
             self.network().set_directory(value, cna, upi);
           })
      .def("set_ip_routes", set_ip_routes)
      .def("send", send_management)
      .def("take_events", take_reports)
      .def("wake_at", [](NetworkHandle& self, std::uint64_t time) {
        const Guard guard = self.lock();
        self.network().report_at({time});
      });
}

}  // namespace softub::python
