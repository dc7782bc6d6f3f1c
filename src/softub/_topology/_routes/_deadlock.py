"""A check of route tables that knows how switches read them, and not how they were made."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import rustworkx as rx

from softub._base import Error
from softub._topology._routes._destinations import members, once_and_twice
from softub._topology._settings import Settings
from softub._topology._tables import ENTITY_BITS, Table, Ways, Wiring

# A node and one of its ports.
End = tuple[int, int]


class UnsafeRoutes(Error):
    """Tables that could deadlock, or that lose packets while every link is up."""


class _Exits(NamedTuple):
    """By port: the destinations for which a node may send there, as in Ways."""

    shortest: dict[int, int]
    other: dict[int, int]
    backup: dict[int, int]


def check(wiring: Wiring, tables: Sequence[Table], settings: Settings) -> None:
    """Raise UnsafeRoutes unless both of these hold.

    Whatever links fail, the channel dependency graph has no cycle. While none has failed, every way
    from any node to any that it is joined to arrives, within the layers.
    """
    if len(tables) != len(wiring.numbers):
        raise UnsafeRoutes(f"there are {len(tables)} tables for {len(wiring.numbers)} nodes")
    checker = _Checker(wiring, tables, settings)
    checker.find_cycles()
    checker.find_dead_ends()
    checker.count_layers()


class _Checker:
    def __init__(self, wiring: Wiring, tables: Sequence[Table], settings: Settings) -> None:
        self._numbers = wiring.numbers
        self._layers = settings.layers
        self._far_end: dict[End, End] = {}
        graph: rx.PyGraph[int, None] = rx.PyGraph()
        graph.add_nodes_from(wiring.numbers)
        for a, a_port, b, b_port in wiring.links:
            self._far_end[a, a_port], self._far_end[b, b_port] = (b, b_port), (a, a_port)
            graph.add_edge(a, b, None)

        # For each node, the others that it is joined to.
        self._reachable = [0] * len(wiring.numbers)
        for piece in rx.connected_components(graph):
            everyone = sum(1 << wiring.numbers[node] for node in piece)
            for node in piece:
                self._reachable[node] = everyone ^ 1 << wiring.numbers[node]

        self._exits = [self._read(node, table, settings) for node, table in enumerate(tables)]
        sets = {ports: frozenset(ports) for table in tables for ports in table.steps.values()}
        self._steps = defaultdict[End, frozenset[int]](frozenset)
        for node, table in enumerate(tables):
            self._steps.update({(node, port): sets[onto] for port, onto in table.steps.items()})

    def _read(self, node: int, table: Table, settings: Settings) -> _Exits:
        """A default's set is negative: it holds every number above, though no node has them."""
        by_ways: dict[Ways, int] = defaultdict(int)
        left = ~(1 << self._numbers[node])
        for (cna, length), ways in sorted(table.prefixes.items(), key=lambda item: -item[0][1]):
            if length > 24 - ENTITY_BITS:
                raise UnsafeRoutes(f"{self._name(node)} has a prefix that splits a node's CNAs")
            span = 1 << 24 - ENTITY_BITS - length
            covered = left & (1 << span) - 1 << (cna >> ENTITY_BITS)
            by_ways[ways] |= covered
            left ^= covered
        listed = 0
        for cna, ways in table.exact.items():
            covered = left & 1 << (cna >> ENTITY_BITS)
            by_ways[ways] |= covered
            listed |= covered
        if table.default:
            by_ways[table.default] |= left ^ listed

        exits = _Exits(defaultdict(int), defaultdict(int), defaultdict(int))
        for ways, destinations in by_ways.items():
            for by_port, ports in zip(exits, ways, strict=True):
                for port in ports:
                    by_port[port] |= destinations
        for port in {*exits.shortest, *exits.other, *exits.backup}:
            if (node, port) not in self._far_end:
                raise UnsafeRoutes(f"{self._name(node)} routes by port {port}, which has no link")
        return exits if settings.paths == "all" else exits._replace(other={})

    def find_cycles(self) -> None:
        """A step only leads to a higher layer, so a cycle lies within one.

        Every node is a source, and failures can force it onto any of its ways, so the first layer
        has every dependency that the others have. A backup may leave by the port it came in by.
        """
        carried: list[dict[int, int]] = [defaultdict(int) for _ in self._exits]
        for by_port, exits in zip(carried, self._exits, strict=True):
            for port, destinations in (item for kind in exits for item in kind.items()):
                by_port[port] |= destinations
        channels = [(node, port) for node, by_port in enumerate(carried) for port in by_port]
        index = {channel: n for n, channel in enumerate(channels)}
        leaving = [
            [(port, destinations, index[node, port]) for port, destinations in by_port.items()]
            for node, by_port in enumerate(carried)
        ]

        graph: rx.PyDiGraph[End, None] = rx.PyDiGraph()
        graph.add_nodes_from(channels)
        for n, (sender, port) in enumerate(channels):
            node, ingress = arrival = self._far_end[sender, port]
            arriving, steps = carried[sender][port], self._steps[arrival]
            returning = arriving & self._exits[node].backup.get(ingress, 0)
            graph.add_edges_from_no_data(
                [
                    (n, onward)
                    for egress, destinations, onward in leaving[node]
                    if egress not in steps
                    and (returning if egress == ingress else arriving & destinations)
                ]
            )
        if rx.is_directed_acyclic_graph(graph):
            return

        component = max(rx.strongly_connected_components(graph), key=len)
        cycle = [channels[n] for n, _ in rx.digraph_find_cycle(graph, component[0])]
        circling = self._reachable[cycle[0][0]]
        for node, port in cycle:
            circling &= carried[node][port]
        where = ", ".join(f"{self._name(node)} port {port}" for node, port in cycle)
        if circling:
            raise UnsafeRoutes(f"packets for node {next(members(circling))} loop through {where}")
        raise UnsafeRoutes(f"credit can deadlock on the cycle of {where}")

    def find_dead_ends(self) -> None:
        spread = [once_and_twice(exits.shortest) for exits in self._exits]
        for sender, exits in enumerate(self._exits):
            self._refuse(sender, self._reachable[sender] & ~spread[sender][0], "has no route to")
            for port, arriving in (*exits.shortest.items(), *exits.other.items()):
                node, ingress = self._far_end[sender, port]
                only_back = self._exits[node].shortest.get(ingress, 0) & ~spread[node][1]
                lost = arriving & only_back & self._reachable[node]
                self._refuse(node, lost, f"would loop back by port {ingress} what is for")

    def count_layers(self) -> None:
        """Follow all packets at once. Those that came by ports with the same steps are alike."""
        # A node, the steps of the ingress port, the layer, and whether a detour is still allowed.
        State = tuple[int, frozenset[int], int, bool]
        fresh: dict[State, int] = {
            (node, frozenset(), 0, True): others for node, others in enumerate(self._reachable)
        }
        seen = defaultdict(int, fresh)
        while fresh:
            reached: dict[State, int] = defaultdict(int)
            for (node, steps, layer, may_detour), present in fresh.items():
                exits = self._exits[node]
                kinds = [(exits.shortest, may_detour), (exits.other if may_detour else {}, False)]
                for by_port, may_still in kinds:
                    for port, destinations in by_port.items():
                        if going := present & destinations:
                            onto = layer + (port in steps)
                            if onto == self._layers:
                                self._refuse(node, going, "runs out of layers, or loops, toward")
                            end = self._far_end[node, port]
                            reached[end[0], self._steps[end], onto, may_still] |= going
            fresh = {}
            for state, present in reached.items():
                if new := present & ~seen[state]:
                    fresh[state] = new
                    seen[state] |= new

    def _refuse(self, node: int, destinations: int, fault: str) -> None:
        if destinations:
            raise UnsafeRoutes(f"{self._name(node)} {fault} node {next(members(destinations))}")

    def _name(self, node: int) -> str:
        return f"node {self._numbers[node]}"
