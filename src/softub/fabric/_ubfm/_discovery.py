"""Finding the fabric in-band: breadth-first from the UBFM's node, by topology queries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from softub._base import LimitReached
from softub._management import QUERY, Command, Malformed, Scan, Status, tlvs
from softub.fabric._ubfm._exchange import Job, Message

MAX_NODES = 256


def too_many_nodes(count: str) -> LimitReached:
    return LimitReached(
        f"the fabric has {count} nodes, and its manager discovers at most {MAX_NODES}; "
        "use a smaller topology, or simulate this one with `softub sim run`"
    )


class SourceRoute(NamedTuple):
    """How to reach a node with no help from route tables."""

    guid: int
    path: tuple[int, ...] = ()
    back: tuple[int, ...] = ()

    def scan(self, command: Command, opcode: int, x: int = 0, body: bytes = b"") -> Scan:
        return Scan(command, opcode, x, self.guid, body, self.path, self.back)


@dataclass
class NodeInfo:
    """A node as it described itself. The UBFM keeps this in step with what it writes there."""

    route: SourceRoute
    is_switch: bool
    ports: dict[int, tlvs.Port]
    part: int
    ubfm: int
    checksums: list[int]
    entities: int


# A GUID and a port at each end, the lesser end first.
Cable = tuple[int, int, int, int]


@dataclass
class Survey:
    # By GUID, nearest first.
    nodes: dict[int, NodeInfo] = field(default_factory=dict)
    # The working links.
    cables: list[Cable] = field(default_factory=list)
    # The nodes that a working link leads to, but that gave no usable answer.
    silent: set[int] = field(default_factory=set)


def discover() -> Job[Survey]:
    survey = Survey()
    level = [SourceRoute(guid=0)]
    while level:
        if len(survey.nodes) + len(level) > MAX_NODES:
            raise too_many_nodes(f"more than {MAX_NODES}")
        found = yield from _query(level)
        survey.nodes |= {node.route.guid: node for node in found}
        survey.silent |= {route.guid for route in level}
        level = _beyond(found, survey.nodes)
    survey.silent -= {0, *survey.nodes}
    survey.cables = _cables(survey.nodes)
    return survey


def _query(routes: Sequence[SourceRoute]) -> Job[list[NodeInfo]]:
    responses = yield [route.scan(Command.TOPOLOGY, QUERY) for route in routes]
    found = {}
    more = []
    for route, response in zip(routes, responses, strict=True):
        if isinstance(response, Scan) and (first := _slice_in(response)):
            route = route._replace(guid=response.guid)
            part, ubfm, checksums, entities = first.summary
            ports = {port.number: port for port in first.ports}
            is_switch = first.class_code & 0xFF == tlvs.SWITCH_CLASS
            found[route.guid] = NodeInfo(
                route, is_switch, ports, part, ubfm, list(checksums), entities
            )
            more += [route.scan(Command.TOPOLOGY, QUERY, n) for n in range(1, first.total)]
    responses = yield more
    for request, response in zip(more, responses, strict=True):
        if not (piece := _slice_in(response)):
            found.pop(request.guid, None)
        elif request.guid in found:
            found[request.guid].ports |= {port.number: port for port in piece.ports}
    return list(found.values())


def _slice_in(response: Message | None) -> tlvs.Slice | None:
    if response is None or response.status != Status.SUCCESS:
        return None
    try:
        return tlvs.decode(response.body)
    except Malformed:
        return None


def _beyond(level: Iterable[NodeInfo], known: dict[int, NodeInfo]) -> list[SourceRoute]:
    routes: dict[int, SourceRoute] = {}
    for node in level:
        for port in node.ports.values():
            guid = port.neighbour
            if port.up and not port.boundary and guid not in known and guid not in routes:
                back = port.neighbour_port, *node.route.back
                routes[guid] = SourceRoute(guid, (*node.route.path, port.number), back)
    return list(routes.values())


def _cables(nodes: dict[int, NodeInfo]) -> list[Cable]:
    """A link counts when both ends say that it is up. If one is late, it will report."""
    ends = {
        (guid, port.number, port.neighbour, port.neighbour_port)
        for guid, node in nodes.items()
        for port in node.ports.values()
        if port.up
    }
    return sorted(end for end in ends if end[:2] < end[2:] and (*end[2:], *end[:2]) in ends)
