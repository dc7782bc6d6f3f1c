"""Writing one node's ways as a table: a default, prefixes and exact routes."""

import functools
from collections.abc import Sequence, Set

from softub._base import headers
from softub._topology._routes._destinations import members
from softub._topology._tables import ENTITY_BITS, Table, Ways, cna_of

MAX_PREFIXES = 128
_NUMBER_BITS = headers.CNA_BITS - ENTITY_BITS

# Each is a set of destinations, and the ways that it adds for them.
Offers = Sequence[tuple[int, Ways]]


def tabulate(offers: Offers, upward: Set[int], steps: dict[int, tuple[int, ...]]) -> Table:
    """A prefix covers only nodes with the same ways, and a default only leads `upward`.

    So a packet for an address that nobody has cannot circle: the root has no default.
    """
    groups = _group(offers)
    default = None
    if groups:
        widest = max(groups, key=lambda ways: groups[ways].bit_count())
        if groups[widest].bit_count() > 1 and upward >= set(widest.shortest):
            default = widest
            del groups[widest]

    blocks = [(*block, ways) for ways, group in groups.items() for block in _blocks(group)]
    blocks.sort(reverse=True)
    prefixes = {}
    for bits, first, ways in blocks[:MAX_PREFIXES]:
        prefixes[cna_of(first), _NUMBER_BITS - bits] = ways
        groups[ways] ^= (1 << (1 << bits)) - 1 << first
    exact = {_cna_of(number): ways for ways, group in groups.items() for number in members(group)}
    return Table(prefixes, exact, default, steps)


# Large fabrics have millions of entries, which share these.
_cna_of = functools.cache(cna_of)


@functools.lru_cache(1 << 16)
def _ways_of(marks: tuple[int, ...]) -> Ways:
    ports: tuple[list[int], ...] = ([], [], [])
    for mark in sorted(marks):
        ports[mark % 3].append(mark // 3)
    return Ways(*map(tuple, ports))


def _group(offers: Offers) -> dict[Ways, int]:
    """The destinations that have each combination of ways."""
    merged: dict[int, tuple[int, ...]] = {}
    for destinations, ways in offers:
        marks = tuple(3 * port + kind for kind, ports in enumerate(ways) for port in ports)
        merged[destinations] = merged.get(destinations, ()) + marks

    groups: dict[Ways, int] = {}
    pending = [(-1, tuple[int, ...](), list(merged.items()))]
    while pending:
        group, marks, splitters = pending.pop()
        while splitters:
            destinations, added = splitters.pop()
            if inside := group & destinations:
                if inside == group:
                    marks += added
                else:
                    pending.append((inside, marks + added, [s for s in splitters if s[0] & inside]))
                    group ^= inside
        if marks:
            groups[_ways_of(marks)] = group
    return groups


def _blocks(group: int) -> list[tuple[int, int]]:
    """The largest aligned runs of two or more numbers: the log of each length, and its first."""
    blocks = []
    for first in members(group & group >> 1 & ~(group << 1)):
        rest = group >> first
        end = first + (rest ^ rest + 1).bit_length() - 1
        while first < end:
            bits = min(first & -first, end - first).bit_length() - 1
            if bits:
                blocks.append((bits, first))
            first += 1 << bits
    return blocks
