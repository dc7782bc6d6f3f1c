"""A case's nodes and links, and the faults on them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from softub._base import RATE, TIME, InvalidScenario
from softub._topology import MAX_LINKS, MAX_NODES, MAX_PORTS, Link, Node
from softub.sim._ns3ub._csv_file import CsvFile, Memo, amount, choice, whole
from softub.sim._scenario import Fault

_KINDS: dict[str, Literal["host", "switch"]] = {"DEVICE": "host", "SWITCH": "switch"}
_NODE_COLUMNS = "nodeId,nodeType,portNum,forwardDelay,systemId"
_LINK_COLUMNS = "nodeId1,portId1,nodeId2,portId2,bandwidth,delay"
_FAULT_COLUMNS = "taskId,type,drop percent,delay,node port Mbps,packets,random drop percent"
_RULE_COLUMNS = (
    "ruleId,enabled,taskId,nodeId,portId,direction,packetType,psn,lastPacket,dropCount,delayNs,"
    "delayCount,comment"
)
_PACKET_FAULTS = {0: "steady drop", 1: "added delay", 3: "a run of drops", 5: "random drop"}


class Network:
    """What node.csv and topology.csv say."""

    def __init__(self, folder: Path, warnings: list[str]) -> None:
        self.nodes: list[Node] = []
        self.allocation_times: dict[int, int] = {}
        self.links: list[Link] = []
        self._read_nodes(folder / "node.csv", warnings)
        # By node and port, the index of its link.
        self.cables: list[dict[int, int]] = [{} for _ in self.nodes]
        self._read_links(folder / "topology.csv", warnings)

    def ids(self, file: CsvFile, column: str) -> Memo[str, int]:
        return file.wholes(f"{column} (a node of node.csv)", 0, len(self.nodes) - 1)

    def check_port(self, node: int, port: int) -> None:
        if port >= (count := self.nodes[node].ports):
            raise ValueError(
                f"node {node} has no port {port}; node.csv gives it {count}, counted from 0"
            )

    def link_at(self, node: int, port: int) -> int:
        if port not in self.cables[node]:
            self.check_port(node, port)
            raise ValueError(f"port {port} of node {node} has no link in topology.csv")
        return self.cables[node][port]

    def _read_nodes(self, path: Path, warnings: list[str]) -> None:
        found: dict[int, Node] = {}
        with CsvFile(path, _NODE_COLUMNS, 3, warnings) as file:
            for ids, written_kind, count, delay, _ in file:
                low, dots, high = ids.partition("..")
                first = whole("nodeId", low, 0, MAX_NODES - 1)
                last = whole("the end of nodeId", high, first, MAX_NODES - 1) if dots else first
                kind = choice("nodeType", written_kind, _KINDS)
                ports = file.whole("portNum", count, 0, MAX_PORTS)
                for node in range(first, last + 1):
                    if node in found:
                        raise ValueError(f"node {node} is listed twice")
                    found[node] = Node(f"{kind}{node}", kind, ports)
                if delay.strip():
                    time = amount("forwardDelay", delay, TIME, "0", "1ms")
                    self.allocation_times.update(dict.fromkeys(range(first, last + 1), time))
        for node in range(max(found, default=0) + 1):
            if node not in found:
                raise InvalidScenario(f"{path}: node {node} is missing; ids run from 0 with no gap")
            self.nodes.append(found[node])

    def _read_links(self, path: Path, warnings: list[str]) -> None:
        rates = Memo[str, int](lambda text: amount("bandwidth", text, RATE, "1Mbps", "100Tbps"))
        delays = Memo[str, int](lambda text: amount("delay", text, TIME, "0", "1s"))
        with CsvFile(path, _LINK_COLUMNS, 6, warnings) as file:
            ids, ports = self.ids(file, "nodeId"), file.wholes("portId", 0, MAX_PORTS - 1)
            for a, a_port, b, b_port, rate, delay in file:
                link = Link(
                    ids[a], ports[a_port], ids[b], ports[b_port], float(rates[rate]), delays[delay]
                )
                if link.a == link.b:
                    raise ValueError(f"the link joins node {link.a} to itself")
                if len(self.links) == MAX_LINKS:
                    raise ValueError(f"a case may have at most {MAX_LINKS:,} links")
                for node, port in (link[:2], link[2:4]):
                    self.check_port(node, port)
                    if port in self.cables[node]:
                        raise ValueError(
                            f"port {port} of node {node} already has a link; "
                            "one row serves both directions"
                        )
                    self.cables[node][port] = len(self.links)
                self.links.append(link)


def read_faults(path: Path, network: Network, warnings: list[str]) -> Iterator[Fault]:
    with CsvFile(path, _FAULT_COLUMNS, 2, warnings) as file:
        for _, written_kind, _, _, lowered, _, _ in file:
            if (kind := file.whole("the type", written_kind, 0, 5)) in _PACKET_FAULTS:
                file.warn(f"type {kind} ({_PACKET_FAULTS[kind]}) is not modelled, and is left out")
                continue
            if len(parts := lowered.split()) != 3:
                raise ValueError(f"type {kind} needs 'node port Mbps', not {lowered!r:.60}")
            node = network.ids(file, "the node")[parts[0]]
            link = network.link_at(node, file.whole("the port", parts[1], 0, MAX_PORTS - 1))
            rate = 1e6 * file.whole("Mbps", parts[2], 1, 10**8)
            yield Fault(0, link, "rate", rate, (int(node == network.links[link].b),))


def warn_of_packet_rules(path: Path, warnings: list[str]) -> None:
    with CsvFile(path, _RULE_COLUMNS, 2, warnings) as file:
        for _, enabled, *_ in file:
            if enabled.strip().lower() not in ("0", "false"):
                file.warn("dropping or delaying chosen packets is not modelled, and is left out")
