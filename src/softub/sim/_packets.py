"""Packet mode: a scenario on the links, switches and transport that live devices use."""

from collections.abc import Callable

from softub._capture import record_if_asked
from softub._core import _native
from softub._topology import Routes, cna_of, guid_of
from softub.sim._order import check_order, check_time
from softub.sim._result import Result, Sample, Traffic
from softub.sim._scenario import Fault, Scenario
from softub.sim._stuck import explain

# A few hundredths of a second, so that Ctrl-C and the progress bar are prompt.
_EVENTS_PER_CALL = 200_000
# How long the fabric manager is taken to need for new tables.
_REROUTE_AFTER = 10_000_000
# Only a link that starts out with errors keeps copies to send again.
_TINY_ERROR_RATE = 1e-300
_COUNTERS = {
    "endpoints": "retransmits timeouts failovers congestion_signals out_of_order",
    "ports": "credit_stalls credit_blocks marked link_retries link_downs rerouted dropped",
    "nodes": "no_route out_of_layers",
}


def run(
    scenario: Scenario,
    *,
    samples: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> Result:
    check_order(scenario.tasks)
    fabric = _Fabric(scenario)
    cuts = any(fault.change == "down" for fault in scenario.faults)
    unguarded = scenario.topology.settings.flow_control == "none" or scenario.model.pfc is not None
    runner = _native.Runner(fabric.network, scenario, cuts or unguarded, samples)

    with record_if_asked(fabric.network, scenario.topology):
        while (outcome := runner.run(fabric.next_change, _EVENTS_PER_CALL)) == "paused":
            check_time(fabric.network.now)
            fabric.make_changes()
            if progress:
                progress(runner.completed, len(scenario.tasks))
    if outcome != "done":
        raise explain(scenario, runner, fabric.numbers, fabric.network.now)

    starts, completions = runner.times()
    check_time(max(completions, default=0))
    traffic = list(map(Traffic._make, runner.traffic()))
    totals = runner.totals()
    return Result(
        scenario=scenario,
        starts=starts,
        completions=completions,
        traffic=traffic,
        samples=list(map(Sample._make, runner.samples())),
        packet_hops=sum(port.frames for port in traffic),
        counters={
            name: totals[of][name] for of, names in _COUNTERS.items() for name in names.split()
        },
    )


class _Fabric:
    """The scenario's network, with its links trained and its routes in place."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        topology = scenario.topology
        self.network = _native.Network(topology.settings, scenario.seed, model=scenario.model)
        self._links = list(topology.links)
        for fault in scenario.faults:
            if fault.change == "error_rate" and not self._links[fault.link].error_rate:
                self._links[fault.link] = self._links[fault.link]._replace(
                    error_rate=_TINY_ERROR_RATE
                )
        self._down: set[int] = set()
        # By node and port, the rate and the error rate that faults have given it.
        self._cables: dict[tuple[int, int], tuple[float, float]] = {}
        # Latest first. None stands for new tables.
        self._changes: list[tuple[int, Fault | None]] = [(f.at, f) for f in scenario.faults]
        if scenario.routes is None:
            recabled = (f.at for f in scenario.faults if f.change in ("down", "up"))
            self._changes += [(at + _REROUTE_AFTER, None) for at in recabled]
        self._changes.sort(key=lambda change: change[0])
        self._changes.reverse()

        routes = scenario.routes or scenario.computed_routes()
        self.numbers = routes.numbers
        for index, node in enumerate(topology.nodes):
            time = scenario.allocation_times.get(index)
            self.network.add_node(guid_of(topology, index), node.ports, time)
            self.network.set_cna(index, cna_of(self.numbers[index]))
        for link in self._links:
            self.network.connect(link, True)
        self._install(routes)
        self.make_changes()

    @property
    def next_change(self) -> int | None:
        return self._changes[-1][0] if self._changes else None

    def make_changes(self) -> None:
        while self._changes and self._changes[-1][0] <= self.network.now:
            if fault := self._changes.pop()[1]:
                self._apply(fault)
            else:
                self._install(self._scenario.computed_routes(self._down))

    def _apply(self, fault: Fault) -> None:
        link = self._links[fault.link]
        if fault.change in ("down", "up"):
            (self._down.add if fault.change == "down" else self._down.discard)(fault.link)
            self.network.plug(link.a, link.a_port, fault.change == "up")
            return
        for side in fault.sides:
            end = (link.b, link.b_port) if side else (link.a, link.a_port)
            rate, errors = self._cables.get(end, (link.rate, link.error_rate))
            cable = (fault.value, errors) if fault.change == "rate" else (rate, fault.value)
            self._cables[end] = cable
            self.network.change_cable(*end, *cable)

    def _install(self, routes: Routes) -> None:
        for index, table in enumerate(routes.tables):
            self.network.set_routes(index, table)
