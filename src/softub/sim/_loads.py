"""How busy each direction of each link was in a run.

A *wire* is one direction: twice the link's index from its `a` end, and one more from its `b` end.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from softub._base import phrases
from softub._topology import Link, Node, neighbours_of
from softub.sim._result import Result, Sample, Traffic
from softub.sim._scenario import Fault

# The picoseconds that a byte takes at one bit per second.
BYTE_TIME = 8e12
# The load from which a link counts as full.
FULL = 0.7


def tiers_of(nodes: Sequence[Node], links: Sequence[Link]) -> list[int]:
    """Each node's hops from the nearest host. A switch that reaches none counts as 1."""
    tiers = [0 if node.kind == "host" else -1 for node in nodes]
    near = neighbours_of(nodes, links)
    reached = [node for node, tier in enumerate(tiers) if tier == 0]
    for node in reached:
        for other in near[node]:
            if tiers[other] < 0:
                tiers[other] = tiers[node] + 1
                reached.append(other)
    return [abs(tier) for tier in tiers]


class Loads:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.nodes = result.scenario.topology.nodes
        self.links = result.scenario.topology.links
        self.end = max(result.completions, default=0)

        # By node and port.
        self.wires: list[dict[int, int]] = [{} for _ in self.nodes]
        for n, link in enumerate(self.links):
            self.wires[link.a][link.a_port] = 2 * n
            self.wires[link.b][link.b_port] = 2 * n + 1
        self.traffic: dict[int, Traffic] = {
            self.wires[sent.node][sent.port]: sent for sent in result.traffic
        }

        # By wire, the times and the new rates.
        self.rate_changes: dict[int, list[tuple[int, float]]] = {}
        for fault in sorted(result.scenario.faults, key=lambda fault: fault.at):
            if fault.change == "rate" and fault.at < self.end:
                for side in fault.sides:
                    changes = self.rate_changes.setdefault(2 * fault.link + side, [])
                    changes.append((fault.at, fault.value))

        # By wire, the share of the run that it spent sending.
        self.load = [0.0] * (2 * len(self.links))
        for wire, sent in self.traffic.items():
            self.load[wire] = self.share(wire, sent.bytes, 0, self.end)
        if self.rate_changes:
            self._weigh_rate_changes()

    def _weigh_rate_changes(self) -> None:
        """A byte keeps a link busy for longer once it has slowed, so when it was sent matters."""
        changed = (wire for wire in self.traffic if wire in self.rate_changes)
        for wire, kept in self.samples_of(changed).items():
            sent = self.traffic[wire]
            spans = [(each.bytes, self.interval_before(each.time), each.time) for each in kept]
            # Flow mode has no samples, and a large fabric's leave out the less loaded ports.
            spans.append((sent.bytes - sum(each.bytes for each in kept), sent.first, sent.last))
            busy = sum(
                self.share(wire, n, start, stop) * (stop - start) for n, start, stop in spans
            )
            self.load[wire] = min(1.0, busy / self.end)

    def samples_of(self, wires: Iterable[int]) -> dict[int, list[Sample]]:
        samples: dict[int, list[Sample]] = {wire: [] for wire in wires}
        for sample in self.samples:
            if (kept := samples.get(self.wires[sample.node][sample.port])) is not None:
                kept.append(sample)
        return samples

    def share(self, wire: int, nbytes: int, start: int, stop: int) -> float:
        """How much of what the wire could send between two times these bytes are."""
        rate, since, capacity = self.links[wire // 2].rate, start, 0.0
        for at, changed in self.rate_changes.get(wire, ()):
            at = min(max(at, start), stop)
            capacity += rate * (at - since)
            rate, since = changed, at
        capacity += rate * (stop - since)
        return min(1.0, nbytes * BYTE_TIME / capacity) if capacity > 0 else 0.0

    def load_in_use(self, wire: int) -> float:
        """The load between the wire's first byte and its last."""
        sent = self.traffic[wire]
        return self.share(wire, sent.bytes, sent.first, sent.last)

    def stall(self, wire: int) -> float:
        """The share of the run for which it waited for room at the far end."""
        return min(1.0, self.traffic[wire].stalled / self.end) if self.end else 0.0

    def mean(self, wires: Iterable[int]) -> float:
        loads = [self.load[wire] for wire in wires]
        return sum(loads) / len(loads) if loads else 0.0

    def slowest_rate(self, wire: int) -> float:
        changes = self.rate_changes.get(wire, ())
        return min([self.links[wire // 2].rate, *(rate for _, rate in changes)])

    def ends(self, wire: int) -> tuple[int, int]:
        """The node that sends, and the node that receives."""
        link = self.links[wire // 2]
        return (link.b, link.a) if wire % 2 else (link.a, link.b)

    def name(self, wire: int) -> str:
        link = self.links[wire // 2]
        near, far = self.ends(wire)
        port = link.b_port if wire % 2 else link.a_port
        return f"{self.nodes[near].name} (port {port}) to {self.nodes[far].name}"

    def describe(self, fault: Fault) -> str:
        match fault.change:
            case "rate":
                change = f"changes to {phrases.rate(fault.value)}"
            case "error_rate":
                change = f"gets an error rate of {fault.value:g}"
            case _:
                change = f"goes {fault.change}"
        return f"the link from {self.name(2 * fault.link + fault.sides[0])} {change}"

    @cached_property
    def tiers(self) -> list[int]:
        return tiers_of(self.nodes, self.links)

    @cached_property
    def _interval(self) -> int:
        times = sorted({sample.time for sample in self.result.samples})
        # Idle intervals are missing, and the last may be cut short.
        sampled = math.gcd(*(times[:-1] or times)) or 1
        # A packet counts whole in one interval, so in short ones the load would jump about.
        slowest = min(map(self.slowest_rate, self.traffic), default=math.inf)
        packets = 6 * self.result.scenario.topology.settings.mtu * BYTE_TIME / slowest
        return sampled * max(1, round(min(packets, self.end / 10) / sampled))

    @cached_property
    def samples(self) -> list[Sample]:
        """The result's, merged into intervals that hold several packets."""
        last = max((sample.time for sample in self.result.samples), default=0)
        merged: dict[tuple[int, int, int], list[int]] = {}
        for time, node, port, queue, sent, stalled in self.result.samples:
            stop = min(last, time + -time % self._interval)
            totals = merged.setdefault((stop, node, port), [0, 0, 0])
            if time == stop:
                totals[0] = queue
            totals[1] += sent
            totals[2] += stalled
        return [Sample._make((*key, *totals)) for key, totals in merged.items()]

    def interval_before(self, time: int) -> int:
        """The start of the sampling interval that ends at this time."""
        return max(0, (time - 1) // self._interval * self._interval)
