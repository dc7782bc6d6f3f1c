"""Flow mode: tasks as fluids on the routes that packets would take."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from softub._base import SimulationStuck, listed
from softub.sim._flow._arrays import Ints, Reals, maxima
from softub.sim._flow._network import Network
from softub.sim._flow._phases import Phases
from softub.sim._flow._tasks import Transfers
from softub.sim._flow._traffic import InFlight
from softub.sim._order import SHOWN, check_order, check_time
from softub.sim._result import Result
from softub.sim._scenario import Scenario


def run(scenario: Scenario, *, progress: Callable[[int, int], None] | None = None) -> Result:
    """The result's scenario has a warning for each thing that flow mode does not model."""
    check_order(scenario.tasks)
    simulation = _Simulation(scenario)
    phases = simulation.phases
    while phases.done < len(scenario.tasks):
        simulation.step()
        if progress:
            progress(phases.done, len(scenario.tasks))
    check_time(phases.completions.max(initial=0))
    warnings = _not_modelled(scenario, simulation.in_flight.blocked)
    return Result(
        scenario=replace(scenario, warnings=(*scenario.warnings, *warnings)),
        starts=[round(time) for time in phases.starts.tolist()],
        completions=[round(time) for time in phases.completions.tolist()],
        traffic=simulation.in_flight.traffic(),
    )


class _Simulation:
    """A stream that is added late counts from when it was due, so no lateness builds up."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._network = Network(scenario)
        self._transfers = Transfers(scenario, self._network.port_counts)
        self.in_flight = InFlight(scenario, self._network, self._transfers)
        network, transfers = self._network, self._transfers
        fastest = maxima(network.node, network.rate, len(network.port_counts))[transfers.source]
        max_delay = self.in_flight.slack * transfers.body / np.where(fastest > 0, fastest, np.inf)
        self.phases = Phases(scenario.tasks, transfers.moves, max_delay)
        self._faults = deque(sorted(scenario.faults, key=lambda fault: fault.at))
        self._now = 0.0

        count = len(scenario.tasks)
        # By task: the streams that have yet to end, and the latest ack of those that have.
        self._open = np.zeros(count, np.int64)
        self._acked = np.zeros(count)
        # The tasks whose final segment waits for the acks of the rest.
        self._held = np.zeros(0, np.int64)

    def step(self) -> None:
        due = []
        while self._faults and self._faults[0].at <= self._now:
            due.append(self._faults.popleft())
        if due:
            self._network.apply(due)
            self.in_flight.reroute()
        self._start_what_is_due()
        self._now = max(
            self._now, self._next_time(self.in_flight.share(self._now, self.phases.starts))
        )
        self._finish(*self.in_flight.advance(self._now))

    def _start_what_is_due(self) -> None:
        transfers, phases = self._transfers, self.phases
        is_due = self._acked[self._held] <= self._now
        tasks, self._held = self._held[is_due], self._held[~is_due]
        fresh = phases.take_due(self._now)
        sizes = np.append(self._transfers.final[tasks], transfers.body[fresh])
        times = np.append(self._acked[tasks], phases.starts[fresh])
        self._transfers.final[tasks] = 0
        if len(sizes):
            streams = transfers.cut(np.append(tasks, fresh), sizes, times)
            np.add.at(self._open, streams.task, 1)
            self.in_flight.add(streams, streams.begun)

    def _next_time(self, ends: Reals) -> float:
        """The last of the events that come before any has waited too long."""
        start, latest_start = self.phases.next_start()
        fault = self._faults[0].at if self._faults else math.inf
        times = np.append(ends, self._acked[self._held])
        begun = self.phases.starts[np.append(self.in_flight.streams.task, self._held)]
        slack = self.in_flight.slack
        deadline = (times + slack * (times - begun)).min(initial=min(fault, latest_start))
        earliest, latest = self.in_flight.horizon
        if min(deadline, latest) == math.inf:
            raise self._stuck()
        if min(start, fault) > deadline:
            deadline = times[times <= deadline].max()
        return float(min(max(min(deadline, latest), earliest), fault))

    def _finish(self, tasks: Ints, acked: Reals) -> None:
        np.subtract.at(self._open, tasks, 1)
        np.maximum.at(self._acked, tasks, acked)
        tasks = np.unique(tasks[self._open[tasks] == 0])
        holds = self._transfers.final[tasks] > 0
        self._held = np.append(self._held, tasks[holds])
        self.phases.complete(tasks[~holds], self._acked[tasks[~holds]])

    def _stuck(self) -> SimulationStuck:
        tasks, nodes = self._scenario.tasks, self._scenario.topology.nodes
        stranded = [tasks[n] for n in np.unique(self.in_flight.streams.task)]
        named = (
            f"task {task.id} ({nodes[task.source].name} to {nodes[task.destination].name})"
            for task in stranded
        )
        return SimulationStuck(
            f"the run is stuck at {self._now / 1e6:g} us with {len(tasks) - self.phases.done} "
            f"tasks waiting: there is no route for {listed(named, SHOWN)}; "
            "check the routes and the links that are down"
        )


def _not_modelled(scenario: Scenario, blocked: bool) -> list[str]:
    topology, model, faults = scenario.topology, scenario.model, scenario.faults
    settings, credits = topology.settings, None if model.pfc else model.credits
    starved = credits is not None and credits.initial < credits.threshold
    errors = [link.error_rate for link in topology.links]
    errors += [fault.value for fault in faults if fault.change == "error_rate"]
    queued = Counter(
        (task.source, task.op, task.after)
        for task in scenario.tasks
        if task.op in ("store", "load")
    )
    limits = {
        f"congestion control ({settings.congestion})": settings.congestion != "none",
        "all of the backpressure between these hashed flows, so the times may be short": blocked,
        "that a node serves its loads, or its stores, one task at a time, so the times may be "
        "short": max(queued.values(), default=0) > 1,
        "the deadlock of a link whose credit is below the threshold at which it is returned": (
            settings.flow_control == "credits" and starved
        ),
        "bit errors": any(errors),
        "PFC's pauses": model.pfc is not None,
        "loss from full buffers": settings.flow_control == "none" and model.pfc is None,
        "adaptive balancing, and sprays evenly instead": settings.balancing == "adaptive",
        f"the {model.hash} hash, and uses softub's": model.hash != "softub",
        "the packets lost when a link goes down, or the time to resend them": any(
            fault.change == "down" for fault in faults
        ),
    }
    return [f"flow mode does not model {what}" for what, applies in limits.items() if applies]
