"""Fitting routes into the layers of virtual lanes.

The nodes are in one order, so every hop goes up or down. A packet steps to the next layer where it
turns from down to up. Within a layer it therefore goes up and then down, and no cycle of waiting
can form there, whichever ways it takes. What is left to arrange is that it never runs out of
layers. Its progress is its phase: 0 is up on the first layer, 1 is down on it, 2 is up on the next.
"""

from collections.abc import Iterator, Set

from softub._topology._routes._destinations import Hops, once_and_twice
from softub._topology._routes._graph import Graph

# By phase, then by node: a set of destinations.
ByPhase = list[list[int]]


class Layers:
    def __init__(self, graph: Graph, count: int, shortest: Hops) -> None:
        self._graph = graph
        self._phases = 2 * count
        # The shortest hops, less those that need too many layers.
        self.hops = [dict(hops) for hops in shortest]
        self._can_finish = self._find_can_finish()
        self._arrivals = self._prune()
        self._may_run_out = self._find_may_run_out()
        for node in graph.nodes:
            self._route_upward(node, once_and_twice(shortest[node])[0] & ~self._can_finish[0][node])

    def affordable(self, node: int, neighbour: int) -> int:
        """The destinations for which any packet at `node` has the layers to go by `neighbour`."""
        downward = neighbour in self._graph.below[node]
        destinations = self._can_finish[0][neighbour]
        for phase, arrivals in enumerate(self._arrivals):
            if arrivals[node]:
                then = phase + (phase % 2 != downward)
                destinations &= ~(arrivals[node] & self._may_run_out[then][neighbour])
        return destinations

    def _sweep(self, phase: int, *, from_the_end: bool) -> Iterator[tuple[int, Set[int]]]:
        """Each node and its neighbours in the direction of the phase, in the order of travel."""
        graph, downward = self._graph, bool(phase % 2)
        onward = graph.below if downward else graph.above
        for node in graph.top_down if downward != from_the_end else reversed(graph.top_down):
            yield node, onward[node]

    def _find_can_finish(self) -> ByPhase:
        """The destinations that some shortest path reaches within the layers."""
        reach = [1 << number for number in self._graph.numbers]
        by_phase = [[0] * len(reach)]
        for phase in reversed(range(self._phases)):
            reach = list(reach)
            for node, onward in self._sweep(phase, from_the_end=True):
                for neighbour in onward:
                    reach[node] |= self.hops[node][neighbour] & reach[neighbour]
            by_phase.append(reach)
        return by_phase[::-1]

    def _prune(self) -> ByPhase:
        """Drop the hops after which a packet could not finish. Returns the arrivals by phase."""
        everything = sum(1 << number for number in self._graph.numbers)
        by_phase: ByPhase = []
        for phase in range(self._phases + 1):
            # Every node is a source, whose packets begin in phase 0.
            arrived = [0 if phase else everything] * len(self.hops)
            turning = by_phase[-1] if phase else arrived
            for node, onward in self._sweep(phase, from_the_end=False):
                if present := arrived[node] | turning[node]:
                    hops = self.hops[node]
                    for neighbour in onward:
                        hops[neighbour] &= ~present | self._can_finish[phase][neighbour]
                        arrived[neighbour] |= hops[neighbour] & present
            by_phase.append(arrived)
        return by_phase[:-1]

    def _find_may_run_out(self) -> ByPhase:
        """The destinations to which some remaining path needs too many layers."""
        by_phase = [[-1] * len(self.hops)]
        for phase in reversed(range(self._phases)):
            short, after_turning = [0] * len(self.hops), by_phase[-1]
            for node, onward in self._sweep(phase, from_the_end=True):
                for neighbour, destinations in self.hops[node].items():
                    beyond = short if neighbour in onward else after_turning
                    short[node] |= destinations & beyond[neighbour]
            by_phase.append(short)
        return by_phase[::-1]

    def _route_upward(self, node: int, stranded: int) -> None:
        """Send upward what no shortest way can carry. From the root, every way goes only down."""
        if not stranded:
            return
        hops, can_finish = self.hops[node], self._can_finish[0]
        near = {v: stranded & can_finish[v] for v in self._graph.above[node]}
        far = stranded & ~once_and_twice(near)[0]
        for neighbour, destinations in near.items():
            hops[neighbour] |= destinations | far
