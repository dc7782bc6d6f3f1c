"""What presets are assembled from."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from softub._topology._model import EidPlan, Link, Node, Topology
from softub._topology._settings import Settings
from softub._topology._tables import ENTITY_BITS, Routes, Table, cna_of


class Layout(NamedTuple):
    """A topology, with the node of each rank and the grid that the ranks form."""

    topology: Topology
    # None has them computed.
    routes: Routes | None
    ranks: Sequence[int]
    shape: tuple[int, ...]


class Cable(NamedTuple):
    rate: float
    delay: int


def prefix(number: int, bits: int) -> tuple[int, int]:
    """The key of a route to the nodes whose numbers differ from this one only in the low `bits`."""
    return cna_of(number >> bits << bits), 24 - ENTITY_BITS - bits


class Assembly:
    """Nodes with their numbers and tables, and cables that take each node's ports in order."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.tables: list[Table] = []
        self._nodes: list[tuple[str, Literal["host", "switch"]]] = []
        self._ports: list[int] = []
        self._links: list[Link] = []

    def add(self, name: str, kind: Literal["host", "switch"], number: int) -> int:
        self.numbers.append(number)
        self.tables.append(Table({}, {}, None, {}))
        self._nodes.append((name, kind))
        self._ports.append(0)
        return len(self._nodes) - 1

    def join(self, a: int, b: int, cable: Cable) -> tuple[int, int]:
        """Returns the port at each end."""
        a_port, b_port = self._ports[a], self._ports[b]
        self._links.append(Link(a, a_port, b, b_port, *cable))
        self._ports[a] += 1
        self._ports[b] += 1
        return a_port, b_port

    def finish(
        self, name: str, settings: Settings, notes: tuple[str, ...]
    ) -> tuple[Topology, Routes]:
        topology = Topology(
            name=name,
            nodes=tuple(Node(*n, ports) for n, ports in zip(self._nodes, self._ports, strict=True)),
            links=tuple(self._links),
            settings=settings,
            eids=EidPlan(node_bits=max(self.numbers).bit_length()),
            notes=notes,
        )
        return topology, Routes(self.numbers, self.tables)
