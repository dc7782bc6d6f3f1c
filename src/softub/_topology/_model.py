"""What a fabric is made of. Times are integer picoseconds, and rates are bits per second."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from softub._topology._settings import Settings

MAX_NODES = 65_535
MAX_PORTS = 1024
MAX_LINKS = 1 << 20
MAX_ENDPOINTS = 4096
# No vendor has registered for softub, so its GUIDs begin with "SOFT" in ASCII.
_VENDOR_AND_DEVICE = 0x534F_4654
_GUID_VERSION = 1
_GUID_TYPES = {"host": 1, "switch": 3}


class Node(NamedTuple):
    name: str
    kind: Literal["host", "switch"]
    ports: int
    # The machine that runs it, in a fabric across several.
    part: str = ""


class Link(NamedTuple):
    """A cable between two ports. `a` and `b` index the topology's nodes."""

    a: int
    a_port: int
    b: int
    b_port: int
    rate: float = 400e9
    delay: int = 20_000
    error_rate: float = 0.0


class EidPlan(NamedTuple):
    """The bit fields of an EID, from the top: the prefix, the node, the Entity."""

    prefix: int = 0xFD55_4200 << 96
    node_bits: int = 14
    entity_bits: int = 6


class EndpointRule(NamedTuple):
    """What the fabric's operator has decided for the endpoint of one name."""

    partition: str = "default"
    # The names of the endpoints that may reach it, with * and ? as wildcards. None admits all.
    allow: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Topology:
    name: str
    nodes: tuple[Node, ...]
    links: tuple[Link, ...]
    settings: Settings = field(default_factory=Settings)
    eids: EidPlan = field(default_factory=EidPlan)
    endpoints: dict[str, EndpointRule] = field(default_factory=dict)
    # The HOST:PORT of each part's trunks.
    parts: dict[str, str] = field(default_factory=dict)
    # What a reader of results should know, such as which figures are assumed.
    notes: tuple[str, ...] = ()


def guid_of(topology: Topology, index: int) -> int:
    kind = _GUID_TYPES[topology.nodes[index].kind]
    return _VENDOR_AND_DEVICE << 96 | _GUID_VERSION << 92 | kind << 88 | index + 1


def neighbours_of(nodes: Sequence[Node], links: Sequence[Link]) -> list[set[int]]:
    neighbours: list[set[int]] = [set() for _ in nodes]
    for link in links:
        neighbours[link.a].add(link.b)
        neighbours[link.b].add(link.a)
    return neighbours
