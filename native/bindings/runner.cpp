// Packet-level simulations of whole workloads. Times are integer picoseconds.
#include "simulator/runner.hpp"

#include <malloc.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "bindings/network.hpp"
#include "simulator/sampler.hpp"

namespace softub::python {
namespace {

bool dedicated = false;
std::vector<std::pair<std::shared_ptr<Simulation>, std::unique_ptr<Runner>>> finished_runs;

// For a process that makes one run and exits. Its heap goes on huge pages, since a large run would
// miss the TLB at every step, and the run is not taken apart at the end.
void dedicate_process() {
  constexpr std::size_t heap = std::size_t{1} << 30;
  constexpr std::uintptr_t page = 2 << 20;
  dedicated = true;
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  const std::unique_ptr<std::byte[]> room(new (std::nothrow) std::byte[heap]);
  const std::uintptr_t start = (reinterpret_cast<std::uintptr_t>(room.get()) + page) / page * page;
  if (room) madvise(reinterpret_cast<void*>(start), heap - page, MADV_HUGEPAGE);
}

struct RunnerHandle {
  ~RunnerHandle() {
    if (dedicated) finished_runs.emplace_back(simulation, std::move(runner));
  }

  std::shared_ptr<Simulation> simulation;
  std::unique_ptr<Runner> runner;
  std::optional<Sampler> sampler;
};

// `model` is a softub.sim._model.Model. Where nothing can be lost, nothing is timed.
StationModel read_model(const FabricTerms& terms, nb::handle model, bool lossy) {
  const auto number = [&](const char* name) { return attribute<std::uint32_t>(model, name); };
  const auto flag = [&](const char* name) { return attribute<bool>(model, name); };
  StationModel result{.profile = VirtualDevice(terms).profile,
                      .mtu = terms.mtu,
                      .channels = terms.channels,
                      .cell_size = cell_size,
                      .memory_spray = flag("memory_spray"),
                      .memory_detours = flag("memory_detours"),
                      .stores = {number("store_size"), number("stores_outstanding")},
                      .loads = {number("load_size"), number("loads_outstanding")}};
  if (const auto s = attribute<std::optional<std::array<std::uint32_t, 6>>>(model, "frame_sizes")) {
    result.frame_sizes = std::bit_cast<FrameSizes>(*s);
  }
  if (!model.attr("credits").is_none()) {
    result.cell_size = attribute<std::uint32_t>(model.attr("credits"), "cell_size");
  }

  Profile& profile = result.profile;
  const auto retransmission = attribute<std::string>(model, "retransmission");
  profile.recovery = retransmission == "selective" ? Recovery::selective : Recovery::go_back_n;
  profile.fast_retransmit = retransmission != "none" && flag("fast_retransmit");
  profile.ack_every = number("ack_every");
  profile.separate_acks = profile.ack_every == 1;
  profile.segments_held = number("segments_held");
  profile.fixed_turns = attribute<std::string>(model, "turns") == "port";
  profile.last_byte_last = flag("last_byte_last");
  profile.aggregate_taacks = flag("aggregate_taacks");
  profile.spray = attribute<std::optional<bool>>(model, "spray").value_or(terms.spray);
  profile.any_length = result.frame_sizes.has_value();
  profile.hollow = true;
  profile.idle_timeout = never;
  if (const auto packets = attribute<std::optional<std::uint32_t>>(model, "max_in_flight")) {
    profile.reorder_window = *packets;
    profile.congestion_window = false;
    result.window = 1U << 31;
  }
  if (!lossy || retransmission == "none") {
    result.min_rto = profile.timeout = never;
  } else if (const auto wait = attribute<std::optional<std::int64_t>>(model, "retransmit_after")) {
    result.min_rto = Duration(*wait);
  }
  return result;
}

// A softub.sim._scenario.Task.
Transfer read_task(nb::handle task, const NetworkHandle& network) {
  static constexpr std::array<std::string_view, 6> kinds = {"write", "read", "send",
                                                            "store", "load", "compute"};
  const auto* kind = std::ranges::find(kinds, nb::cast<const char*>(task[4]));
  if (kind == kinds.end()) throw nb::value_error("a task has no such operation");
  return {.id = nb::cast<std::int64_t>(task[0]),
          .size = nb::cast<std::uint64_t>(task[3]),
          .delay = Duration(nb::cast<std::int64_t>(task[6])),
          .source = network.node(nb::cast<std::uint32_t>(task[1])).index,
          .destination = network.node(nb::cast<std::uint32_t>(task[2])).index,
          .group = nb::cast<std::int32_t>(task[10]),
          .kind = static_cast<Transfer::Kind>(kind - kinds.begin()),
          .priority = nb::cast<std::uint8_t>(task[5])};
}

void init_runner(RunnerHandle* self, const NetworkHandle& network,
                 Typed<"softub.sim._scenario.Scenario"> scenario, bool lossy, bool samples) {
  std::vector<ChannelGroup> groups;
  for (const nb::handle each : scenario.attr("channels")) {
    ChannelGroup& group = groups.emplace_back(
        ChannelGroup{nb::cast<std::uint32_t>(each[0]), nb::cast<std::uint32_t>(each[1]),
                     nb::cast<std::uint8_t>(each[2]), nb::cast<decltype(group.ports)>(each[3])});
    if (group.ports.empty() || group.ports.size() > max_group_size) {
      throw nb::value_error("a group has from 1 to 1024 channels");
    }
    for (const auto& [a_port, b_port] : group.ports) {
      network.node(group.a, a_port);
      network.node(group.b, b_port);
    }
  }
  auto runner = std::make_unique<Runner>(network.network(),
                                         read_model(network.terms, scenario.attr("model"), lossy),
                                         std::move(groups));
  for (const nb::handle task : scenario.attr("tasks")) {
    runner->add(read_task(task, network), nb::cast<std::int64_t>(task[7]),
                nb::cast<std::vector<std::int64_t>>(task[8]));
  }
  new (self) RunnerHandle{network.simulation, std::move(runner), {}};
  if (samples) self->sampler.emplace(network.network());
}

const char* run(RunnerHandle& self, std::optional<std::uint64_t> until, std::uint64_t events) {
  static constexpr std::array names = {"done", "paused", "stuck", "failed"};
  const ReleaseGil unlocked;
  Network& network = self.simulation->network;
  const Deadline limit = until ? Deadline(Instant{*until}) : Deadline{};
  const Deadline sample_at = self.sampler ? Deadline(self.sampler->due()) : Deadline{};
  const Runner::Outcome outcome = self.runner->run(earliest(limit, sample_at), !limit, events);
  if (self.sampler && (outcome == Runner::Outcome::done || is_due(sample_at, network.now()))) {
    self.sampler->sample();
  }
  return names.at(static_cast<std::size_t>(outcome));
}

// Each task's start and completion, or -1.
Typed<"tuple[list[int], list[int]]", nb::tuple> times(const RunnerHandle& self) {
  nb::list starts;
  nb::list completions;
  const auto number = [](Deadline time) { return time ? static_cast<std::int64_t>(time->ps) : -1; };
  for (const Runner::Progress& each : self.runner->progress()) {
    starts.append(number(each.start));
    completions.append(number(each.completion));
  }
  return nb::make_tuple(starts, completions);
}

Typed<"list[tuple[int, ...]]", nb::list> traffic(const RunnerHandle& self) {
  Network& network = self.simulation->network;
  nb::list ports;
  for (std::uint32_t index = 0; index < network.node_count(); ++index) {
    Node& node = network.node(index);
    for (std::uint16_t number = 0; number < node.inner_port(); ++number) {
      const Network::Usage& usage = network.usage({index, number});
      const Node::Port& port = node.port(number);
      if (usage.frames == 0 && port.stalled == 0) continue;
      ports.append(nb::make_tuple(index, number, usage.bytes, usage.frames, usage.first.ps,
                                  usage.last.ps, port.time_stalled(network.now()).count(),
                                  port.counters.peak_queued_bytes));
    }
  }
  return ports;
}

Typed<"list[tuple[int, ...]]", nb::list> samples(const RunnerHandle& self) {
  nb::list all;
  if (!self.sampler) return all;
  for (const Sampler::Interval& interval : self.sampler->intervals()) {
    for (const Sampler::Sample& s : interval.samples) {
      all.append(nb::make_tuple(interval.end.ps, s.port.node, s.port.port, s.queue, s.bytes,
                                s.stalled.count()));
    }
  }
  return all;
}

Typed<"dict[str, dict[str, int]]", nb::dict> totals(const RunnerHandle& self) {
  Network& network = self.simulation->network;
  Counters endpoints;
  PortCounters ports;
  NodeCounters nodes;
  self.runner->for_each_endpoint([&](const Endpoint& each) { endpoints += each.counters; });
  for (std::uint32_t index = 0; index < network.node_count(); ++index) {
    Node& node = network.node(index);
    nodes += node.counters;
    for (int port = 0; port < node.inner_port(); ++port) ports += node.port(port).counters;
  }
  nb::dict result;
  result["endpoints"] = to_dict(endpoints);
  result["ports"] = to_dict(ports);
  result["nodes"] = to_dict(nodes);
  return result;
}

// The nodes that lacked a route, with the CNA that each last lacked one for, and the ports that
// are waiting for room.
Typed<"tuple[list[tuple[int, int]], list[tuple[int, int]]]", nb::tuple> obstacles(
    const RunnerHandle& self) {
  Network& network = self.simulation->network;
  nb::list unroutable;
  nb::list stalled;
  for (std::uint32_t index = 0; index < network.node_count(); ++index) {
    Node& node = network.node(index);
    if (node.counters.no_route != 0) unroutable.append(nb::make_tuple(index, node.last_unroutable));
    for (int port = 0; port < node.inner_port(); ++port) {
      if (node.port(port).stalled != 0) stalled.append(nb::make_tuple(index, port));
    }
  }
  return nb::make_tuple(unroutable, stalled);
}

}  // namespace

void bind_runner(nb::module_& m) {
  m.def("dedicate_process", dedicate_process);
  nb::class_<RunnerHandle>(m, "Runner")
      .def("__init__", init_runner, "network"_a, "scenario"_a, "lossy"_a, "samples"_a)
      .def("run", run, "until"_a.none(), "events"_a,
           nb::sig("def run(self, until: int | None, events: int) -> "
                   "typing.Literal['done', 'paused', 'stuck', 'failed']"))
      .def("times", times)
      .def("traffic", traffic)
      .def("samples", samples)
      .def("totals", totals)
      .def("obstacles", obstacles)
      .def_prop_ro("completed", [](const RunnerHandle& self) { return self.runner->completed(); })
      .def_prop_ro("failed", [](const RunnerHandle& self) { return self.runner->failed(); });
}

}  // namespace softub::python
