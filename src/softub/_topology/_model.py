"""What a fabric is made of. Times are integer picoseconds, and rates are bits per second."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from softub._topology._settings import Settings

MAX_NODES = 65_535
MAX_PORTS = 1024
MAX_LINKS = 1 << 20
MAX_ENDPOINTS = 4096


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
