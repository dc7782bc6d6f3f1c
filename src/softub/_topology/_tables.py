"""Route tables, and the wiring that they are computed from."""

from collections.abc import Sequence
from typing import NamedTuple

from softub._base import headers

# A node owns a block of CNAs: the first is its own, and Entity n has the nth after it.
ENTITY_BITS = headers.ENTITY_BITS


def cna_of(number: int) -> int:
    """The primary CNA of the node with this number. Numbers start at 1, since CNA 0 is none."""
    return number << ENTITY_BITS


class Wiring(NamedTuple):
    """Nodes and working links, as discovery finds them. Nodes go by their index here."""

    numbers: Sequence[int]
    is_switch: Sequence[bool]
    # Each is a node and its port, then the other node and its port.
    links: Sequence[tuple[int, int, int, int]]


class Ways(NamedTuple):
    """Egress ports. `backup` serves when none of those that a packet may take is up."""

    shortest: tuple[int, ...]
    other: tuple[int, ...] = ()
    backup: tuple[int, ...] = ()


class Table(NamedTuple):
    """One node's routes. The longest prefix wins, then an exact route, then the default."""

    # By a CNA and how many of its 24 bits count.
    prefixes: dict[tuple[int, int], Ways]
    # By a node's primary CNA.
    exact: dict[int, Ways]
    default: Ways | None
    # By ingress port: the egress ports toward which a packet steps up one virtual lane.
    steps: dict[int, tuple[int, ...]]

    def lookup(self, cna: int) -> Ways | None:
        for length in sorted({length for _, length in self.prefixes}, reverse=True):
            if ways := self.prefixes.get((cna >> 24 - length << 24 - length, length)):
                return ways
        return self.exact.get(cna >> ENTITY_BITS << ENTITY_BITS, self.default)


def validate(wiring: Wiring) -> None:
    """Raise ValueError unless the numbers are distinct CNAs and each port has one link at most."""
    numbers, limit = wiring.numbers, 1 << 24 - ENTITY_BITS
    if len({n for n in numbers if 0 < n < limit}) != len(numbers):
        raise ValueError(f"node numbers must be distinct, and from 1 to {limit - 1}")
    if len(wiring.is_switch) != len(numbers):
        raise ValueError("is_switch must have one entry for each number")
    ends: set[tuple[int, int]] = set()
    for link in wiring.links:
        for node, port in (link[:2], link[2:]):
            if not 0 <= node < len(numbers):
                raise ValueError(f"link {link} names node {node}, and there are {len(numbers)}")
            if (node, port) in ends:
                raise ValueError(f"port {port} of node {node} has two links; list each link once")
            ends.add((node, port))


class Routes(NamedTuple):
    """Each node's number, from which its CNA follows, and its table."""

    numbers: Sequence[int]
    tables: Sequence[Table]
