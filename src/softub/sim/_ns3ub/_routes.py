"""A case's routing_table.csv, which is most of its bytes."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from softub._topology import MAX_PORTS, Routes, Table, Ways, cna_of
from softub.sim._limits import MAX_ID
from softub.sim._ns3ub._csv_file import CsvFile, Memo
from softub.sim._ns3ub._network import Network

_COLUMNS = "nodeId,dstNodeId,dstPortId,outPorts,metrics"
# From a node's primary CNA to the address that stands for its port 0.
_PORT_0 = 2


class Hop(NamedTuple):
    metric: int
    port: int
    far_port: int


class RoutingRows:
    """Rows differ mostly in their nodes, so the rest of each is read once and given an index."""

    def __init__(self, path: Path, network: Network, warnings: list[str]) -> None:
        self._hops: list[list[Hop]] = []
        # By node and destination, the indexes of its rows.
        self._rows: list[dict[int, tuple[int, ...]]] = [{} for _ in network.nodes]
        port_counts = [node.ports for node in network.nodes]
        unlinked = [~sum(1 << port for port in cables) for cables in network.cables]

        with CsvFile(path, _COLUMNS, 5, warnings) as file:
            ids, far_ids = network.ids(file, "nodeId"), network.ids(file, "dstNodeId")
            ports = file.wholes("a port", 0, MAX_PORTS - 1)
            metrics = file.wholes("a metric", 0, MAX_ID)
            rests = Memo[tuple[str, str, str], tuple[tuple[int], int, int]](
                lambda fields: self._add(fields, ports, metrics)
            )
            for node_id, far_id, far_port_id, out_ports, costs in file:
                node, far = ids[node_id], far_ids[far_id]
                index, far_port, mask = rests[far_port_id, out_ports, costs]
                if mask & unlinked[node] or far_port >= port_counts[far]:
                    network.check_port(far, far_port)
                    for hop in self._hops[index[0]]:
                        network.link_at(node, hop.port)
                rows = self._rows[node]
                if far not in rows:
                    rows[far] = index
                elif index[0] not in rows[far]:
                    rows[far] += index

    def between(self, node: int, far: int) -> list[Hop]:
        return self._merged(self._rows[node].get(far, ()))

    def routes(self, *, by_port: bool) -> Routes:
        """`by_port` adds the routes to port 0, which loads and stores follow."""
        ways = Memo[tuple[int, ...], Ways](lambda indexes: _ways(self._merged(indexes)))
        to_port_0 = Memo[tuple[int, ...], Ways](
            lambda indexes: _ways(hop for hop in self._merged(indexes) if hop.far_port == 0)
        )
        numbers = range(1, len(self._rows) + 1)
        cnas = [cna_of(number) for number in numbers]
        tables = []
        for rows in self._rows:
            exact = {cnas[far]: ways[indexes] for far, indexes in rows.items()}
            prefixes = {
                (cnas[far] + _PORT_0, 24): own
                for far, indexes in (rows.items() if by_port else ())
                if (own := to_port_0[indexes]).shortest and own != ways[indexes]
            }
            tables.append(Table(prefixes, exact, None, {}))
        return Routes(list(numbers), tables)

    def _merged(self, indexes: tuple[int, ...]) -> list[Hop]:
        return [hop for index in indexes for hop in self._hops[index]]

    def _add(
        self, fields: tuple[str, str, str], ports: Memo[str, int], metrics: Memo[str, int]
    ) -> tuple[tuple[int], int, int]:
        """The new index, the destination's port, and a bit for each out port."""
        far_port = ports[fields[0]]
        out_ports = [ports[text] for text in fields[1].split()]
        costs = [metrics[text] for text in fields[2].split()]
        if not out_ports or len(out_ports) != len(costs):
            raise ValueError(
                f"outPorts has {len(out_ports)} entries and metrics has {len(costs)}; "
                "give one or more ports, and a metric for each, with spaces between"
            )
        self._hops.append([Hop(*pair, far_port) for pair in zip(costs, out_ports, strict=True)])
        return (len(self._hops) - 1,), far_port, sum(1 << port for port in set(out_ports))


def _ways(hops: Iterable[Hop]) -> Ways:
    listed = list(hops)
    least = min((hop.metric for hop in listed), default=0)
    shortest = {hop.port for hop in listed if hop.metric == least}
    other = {hop.port for hop in listed} - shortest
    return Ways(tuple(sorted(shortest)), tuple(sorted(other)))
