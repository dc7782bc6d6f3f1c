"""The nodes that one process runs: their agents, cables and counters. It has no clock."""

from collections.abc import Iterable
from typing import Any

from softub._base import LimitReached
from softub._core import _native
from softub._management import is_report, packets
from softub._topology import Link, Topology
from softub.fabric._node._agent import Agent
from softub.fabric._node._blocks import Directory
from softub.fabric._node._config_space import ConfigSpace
from softub.fabric._node._entities import MAX_ENTITIES


class Part:
    """Runs the nodes of the part `name`, or all of them. Nodes go by their index in the topology.

    Call `handle` when the network has events, at `deadline`, and after any other method.
    """

    def __init__(
        self,
        network: _native.Network,
        topology: Topology,
        *,
        timeout: int,
        name: str | None = None,
    ) -> None:
        self._network = network
        self._topology = topology
        local = [n for n, node in enumerate(topology.nodes) if name in (None, node.part)]
        directory = Directory(network, part=local[0])
        self.agents: dict[int, Agent] = {}
        for index in local:
            space = ConfigSpace(network, topology, index, directory)
            is_switch = topology.nodes[index].kind == "switch"
            self.agents[index] = Agent(space, is_switch=is_switch, timeout=timeout)
        # The agents that may have a report to send.
        self._active: set[int] = set()
        self._cut: set[Link] = set()
        self._removed: set[int] = set()
        # The ports that are yet to come up or go down, and which.
        self._awaited = {end: True for link in topology.links for end in self._local_ends(link)}
        self.garbled = 0

    @property
    def deadline(self) -> int | None:
        deadlines = (self.agents[node].deadline for node in self._active)
        return min((time for time in deadlines if time is not None), default=None)

    def handle(self, events: Iterable[tuple[Any, ...]], now: int) -> list[tuple[int, bytes]]:
        """Act on the network's events. Return the packets for a UBFM, each with its node."""
        for_the_ubfm = []
        for event in events:
            match event:
                case ("management", node, _, packet):
                    if not self._deliver(node, packet):
                        for_the_ubfm.append((node, packet))
                case ("link", node, port, up) if node in self.agents:
                    self._activate(node).link_changed(port, up)
                case ("detached", node, entity):
                    self.release(node, entity)
        for node in sorted(self._active):
            for report in self.agents[node].reports(now):
                self._network.send(node, packets.encode(report))
            if self.agents[node].deadline is None:
                self._active.remove(node)
        return for_the_ubfm

    def reserve(self, node: int) -> int:
        """Set an Entity aside for the UBFM to register. Release it if no device gets it."""
        entity = self.agents[node].space.entities.reserve()
        if entity is None:
            raise LimitReached(
                f"open on {self._topology.nodes[node].name}: all of its {MAX_ENTITIES} Entities "
                "are in use; close a device there, or use another node"
            )
        return entity

    def release(self, node: int, entity: int) -> None:
        self._activate(node).release(entity)

    def set_link(self, a: int, b: int, up: bool) -> None:
        """Pull or restore every cable between two nodes."""
        for link in self._topology.links:
            if {link.a, link.b} == {a, b}:
                before = self._is_plugged(link)
                (self._cut.discard if up else self._cut.add)(link)
                self._replug(link, before)

    def set_present(self, node: int, present: bool) -> None:
        """Take a node out, or put it back. A cable that `set_link` pulled stays out."""
        links = [link for link in self._topology.links if node in (link.a, link.b)]
        before = [self._is_plugged(link) for link in links]
        (self._removed.discard if present else self._removed.add)(node)
        for link, was_plugged in zip(links, before, strict=True):
            for end, port in self._replug(link, was_plugged):
                if end != node:
                    self._activate(end).presence_changed(port)

    def unsettled_ports(self) -> list[tuple[int, int]]:
        """The nodes and ports whose links have not yet followed their cables."""
        port = self._network.port
        self._awaited = {end: up for end, up in self._awaited.items() if port(*end)["up"] != up}
        return list(self._awaited)

    def counters(self, node: int) -> dict[str, Any]:
        """The node's own counters, the totals of its ports, and "ports" with each one's."""
        ports = self._network.counters(node)
        totals: dict[str, Any] = {}
        for name in ports[0] if ports else ():
            values = [port[name] for port in ports]
            totals[name] = max(values) if name.startswith("peak_") else sum(values)
        names = {}
        for link in self._topology.links:
            if link.a == node:
                names[link.a_port] = self._topology.nodes[link.b].name
            if link.b == node:
                names[link.b_port] = self._topology.nodes[link.a].name
        each = [
            {"to": names.get(n), "credits": self._network.port(node, n)["credits"], **port}
            | self._network.key_counters(node, n)
            for n, port in enumerate(ports)
        ]
        return totals | self._network.node_counters(node) | {"ports": each}

    def _deliver(self, node: int, packet: bytes) -> bool:
        """Give it to the node's agent, unless it is for a UBFM."""
        try:
            message = packets.decode(packet)
        except packets.Malformed:
            self.garbled += 1
            return True
        if message.is_response != is_report(message):
            return False
        if response := self._activate(node).receive(message):
            self._network.send(node, packets.encode(response))
        return True

    def _activate(self, node: int) -> Agent:
        self._active.add(node)
        return self.agents[node]

    def _is_plugged(self, link: Link) -> bool:
        return link not in self._cut and not {link.a, link.b} & self._removed

    def _local_ends(self, link: Link) -> list[tuple[int, int]]:
        ends = (link.a, link.a_port), (link.b, link.b_port)
        return [end for end in ends if end[0] in self.agents]

    def _replug(self, link: Link, was_plugged: bool) -> list[tuple[int, int]]:
        """Return the local ends, if the cable has changed."""
        plugged = self._is_plugged(link)
        ends = self._local_ends(link) if plugged != was_plugged else []
        if ends:
            self._network.plug(*ends[0], plugged)
        self._awaited |= dict.fromkeys(ends, plugged)
        return ends
