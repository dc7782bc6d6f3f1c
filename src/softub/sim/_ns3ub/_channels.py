"""Which transport channels carry each URMA task of a case."""

import random
from pathlib import Path

from softub._topology import MAX_PORTS
from softub.sim._limits import MAX_ID
from softub.sim._ns3ub._csv_file import CsvFile
from softub.sim._ns3ub._keys import Attributes
from softub.sim._ns3ub._network import Network
from softub.sim._ns3ub._routes import Hop, RoutingRows
from softub.sim._scenario import Channels

_COLUMNS = "nodeId1,portId1,tpn1,nodeId2,portId2,tpn2,priority,metric"

# The lower node, the higher node and the priority.
_Key = tuple[int, int, int]


def read_channels(path: Path, network: Network, warnings: list[str]) -> dict[_Key, list[Hop]]:
    """Each channel as the lower of its two nodes sees it."""
    listed: dict[_Key, list[Hop]] = {}
    taken: dict[tuple[int, int], int] = {}
    with CsvFile(path, _COLUMNS, 7, warnings) as file:
        ids, ports = network.ids(file, "nodeId"), file.wholes("portId", 0, MAX_PORTS - 1)
        numbers, priorities = file.wholes("tpn", 0, MAX_ID), file.wholes("priority", 0, 15)
        metrics = file.wholes("metric", 0, MAX_ID)
        for row in file:
            ends = sorted((ids[row[at]], ports[row[at + 1]], numbers[row[at + 2]]) for at in (0, 3))
            for node, port, number in ends:
                network.link_at(node, port)
                if (first := taken.setdefault((node, number), file.line)) != file.line:
                    raise ValueError(f"node {node} already has tpn {number}, on line {first}")
            (a, a_port, _), (b, b_port, _) = ends
            metric = metrics[row[7]] if row[7].strip() else MAX_ID + 1
            listed.setdefault((a, b, priorities[row[6]]), []).append(Hop(metric, a_port, b_port))
    return listed


class ChannelChooser:
    """Makes groups of channels as tasks ask for them."""

    def __init__(
        self, listed: dict[_Key, list[Hop]], routing: RoutingRows, given: Attributes, seed: int
    ) -> None:
        self.groups: list[Channels] = []
        self._listed = listed
        self._routing = routing
        self._shortest: bool = given["UbApp::UseShortestPaths"]
        self._multipath: bool = given["UbApp::EnableMultiPath"]
        self._random = random.Random(seed)
        # The groups that a task may pick from.
        self._offers: dict[_Key, range] = {}

    def choose(self, source: int, destination: int, priority: int) -> int | None:
        """An index into `groups`, or None if there is neither a channel nor a route."""
        a, b = (source, destination) if source < destination else (destination, source)
        if (offer := self._offers.get((a, b, priority))) is None:
            first = len(self.groups)
            if (a, b, priority) in self._listed:
                self._add_listed(a, b, priority)
            else:
                self._add_routed(source, destination, priority)
            offer = self._offers[a, b, priority] = range(first, len(self.groups))
        if len(offer) > 1:
            return self._random.choice(offer)
        return offer[0] if offer else None

    def _add_listed(self, a: int, b: int, priority: int) -> None:
        pairs = self._kept(self._listed[a, b, priority])
        for group in [pairs] if self._multipath else [(pair,) for pair in pairs]:
            self.groups.append(Channels(a, b, priority, group))

    def _add_routed(self, source: int, destination: int, priority: int) -> None:
        """Without multipath only the chosen channel is set up, so later tasks find no other."""
        pairs = self._kept(self._routing.between(source, destination))
        if len(pairs) > 1:
            pairs = (
                tuple(dict.fromkeys(pairs)) if self._multipath else (self._random.choice(pairs),)
            )
        if pairs:
            self.groups.append(Channels(source, destination, priority, pairs))

    def _kept(self, hops: list[Hop]) -> tuple[tuple[int, int], ...]:
        if self._shortest and len(hops) > 1:
            least = min(hops).metric
            hops = [hop for hop in hops if hop.metric == least]
        return tuple([hop[1:] for hop in hops])
