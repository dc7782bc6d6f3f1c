"""Wiring as routing sees it: neighbours, relaying nodes, and the up/down order."""

import rustworkx as rx

from softub._topology._tables import Wiring


class Graph:
    def __init__(self, wiring: Wiring) -> None:
        self.nodes = range(len(wiring.numbers))
        self.numbers = wiring.numbers
        self.is_switch = wiring.is_switch
        # For each node, by neighbour: the ports that lead there.
        self.ports: list[dict[int, tuple[int, ...]]] = [{} for _ in self.nodes]
        ends = [(a, a_port, b) for a, a_port, b, _ in wiring.links]
        ends += [(b, b_port, a) for a, _, b, b_port in wiring.links]
        for node, port, neighbour in sorted(ends):
            if node != neighbour:
                self.ports[node][neighbour] = (*self.ports[node].get(neighbour, ()), port)

        self.relays = self._find_relays()
        self.top_down = self._order()
        rank = {node: place for place, node in enumerate(self.top_down)}
        self.above = [{v for v in self.ports[u] if rank[v] < rank[u]} for u in self.nodes]
        self.below = [self.ports[u].keys() - self.above[u] for u in self.nodes]

    def _find_relays(self) -> list[bool]:
        """Switches, hosts cabled to hosts, and hosts between relays that nothing else connects."""
        relays = [
            self.is_switch[u] or not all(self.is_switch[v] for v in self.ports[u])
            for u in self.nodes
        ]
        islands = rx.connected_components(self._among(relays))
        island_of = {node: n for n, island in enumerate(islands) for node in island}
        return [relays[u] or len({island_of[v] for v in self.ports[u]}) > 1 for u in self.nodes]

    def _order(self) -> list[int]:
        """Breadth first from one root in each connected piece. Hosts that do not relay come last.

        The root is the first host, or its switch. From a leaf, every way between two hosts of a
        Clos goes up and then down, which needs one layer. From a spine, the other spines would not.
        """
        graph = self._among(self.relays)
        ordered: dict[int, None] = {}
        for first in sorted(self.nodes, key=lambda u: (self.is_switch[u], self.numbers[u])):
            root = first if self.relays[first] else next(iter(self.ports[first]), first)
            if root not in ordered:
                for layer in rx.bfs_layers(graph, [root]):
                    ordered |= dict.fromkeys(sorted(layer, key=self.numbers.__getitem__))
        return list(ordered | dict.fromkeys(self.nodes))

    def _among(self, chosen: list[bool]) -> "rx.PyGraph[int, None]":
        graph: rx.PyGraph[int, None] = rx.PyGraph()
        graph.add_nodes_from(self.nodes)
        graph.add_edges_from_no_data(
            [(u, v) for u in self.nodes if chosen[u] for v in self.ports[u] if u < v and chosen[v]]
        )
        return graph
