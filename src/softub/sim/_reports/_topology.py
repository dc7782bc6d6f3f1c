"""A picture of a fabric and its load, laid out in percent of the width and height."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from softub._base import count, percent
from softub._topology import Link, Node
from softub.sim._loads import FULL, tiers_of

# The most marks in a ring, in the row of hosts and in a row of switches, and the most rows.
_RING, _HOST_ROW, _SWITCH_ROW, _ROWS = 64, 32, 16, 5
_BANDS = 4
# The characters that fit across the picture, on a small laptop and on a phone.
_WIDE, _NARROW = 96, 42


@dataclass
class Mark:
    """A node, or several that follow each other in the topology."""

    x: float
    y: float
    members: Sequence[int]
    name: str
    host: bool
    label: str = ""
    # Whether there is room for the label on a phone.
    narrow: bool = False
    # The load of the busiest link between two of the members, and its band.
    inside: float = 0.0
    band: int = 0


class Line(NamedTuple):
    """The links between two marks."""

    band: int
    path: str
    title: str
    up: bool


class Picture(NamedTuple):
    ring: bool
    height: int
    marks: list[Mark]
    # The busiest come last, to be drawn on top.
    lines: list[Line]
    # What the bands from 1 up stand for. Band 0 is idle.
    bands: list[str]
    # Whether the top band is near a link's capacity.
    hot: bool
    # What the rows hold, from the hosts up.
    rows: list[str]


def picture(
    nodes: Sequence[Node], links: Sequence[Link], loads: Sequence[float], down: Container[int] = ()
) -> Picture:
    """`loads` has, for each link, the share of its capacity in use in the busier direction.

    `down` has the indexes of links that are down.
    """
    tiers: dict[int, list[int]] = {}
    for node, tier in enumerate(tiers_of(nodes, links)):
        tiers.setdefault(min(tier, _ROWS - 1), []).append(node)
    ring = len(tiers) == 1
    rows = {
        tier: _grouped(nodes, members, _RING if ring else _SWITCH_ROW if tier else _HOST_ROW)
        for tier, members in sorted(tiers.items())
    }
    # Links within the row of hosts hang below it.
    host_mark = {node: n for n, mark in enumerate(rows.get(0, ())) for node in mark.members}
    arcs = any(
        link.a in host_mark and link.b in host_mark and host_mark[link.a] != host_mark[link.b]
        for link in links
    )
    for level, row in enumerate(rows.values()):
        _label(row, nodes, ring)
        if ring:
            _place_in_ring(row)
        else:
            bottom = 72 if arcs else 90
            _place_in_row(row, bottom - (bottom - 9) * level / (len(rows) - 1))

    marks = [mark for row in rows.values() for mark in row]
    peak = max(loads, default=0.0)
    lines = _connect(marks, links, loads, down, peak, ring)
    bands = [f"up to {_fine(peak * band / _BANDS)}" for band in range(1, _BANDS + 1) if peak]
    height = (120 if len(marks) <= 2 else 440) if ring else 130 * len(tiers) + 60 * arcs
    contents = [_contents(tier, row) for tier, row in rows.items()]
    return Picture(ring, height, marks, lines, bands, peak >= FULL, contents)


def _contents(tier: int, row: list[Mark]) -> str:
    held, each = sum(len(mark.members) for mark in row), len(row[0].members)
    what = f"{count(held, 'switch', 'switches')} in tier {tier}" if tier else count(held, "host")
    return f"{what} ({each:,} to a mark)" if each > 1 else what


def _fine(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _grouped(nodes: Sequence[Node], members: list[int], max_marks: int) -> list[Mark]:
    # Racks and pods mostly hold a power of two, so such groups keep to their edges.
    each = 1 << (math.ceil(len(members) / max_marks) - 1).bit_length()
    marks = []
    for start in range(0, len(members), each):
        group = members[start : start + each]
        first = nodes[group[0]]
        name = f"{first.name} … {nodes[group[-1]].name}" if group[1:] else first.name
        marks.append(Mark(0, 0, group, name, first.kind == "host"))
    return marks


def _label(marks: list[Mark], nodes: Sequence[Node], ring: bool) -> None:
    """Names as many marks as there is room for, each by its first node."""
    names = [nodes[mark.members[0]].name for mark in marks]
    names = [name if len(name) <= 14 else f"{name[:5]}…{name[-8:]}" for name in names]
    each = max(map(len, names)) + 2
    wide = math.ceil(len(marks) / (16 if ring else _WIDE // each))
    narrow = wide * math.ceil(len(marks) / wide / (8 if ring else _NARROW // each))
    for n in range(0, len(marks), wide):
        marks[n].label, marks[n].narrow = names[n], n % narrow == 0


def _place_in_row(marks: list[Mark], y: float) -> None:
    for n, mark in enumerate(marks):
        mark.x, mark.y = round(4 + 92 * (n + 0.5) / len(marks), 2), round(y, 2)


def _place_in_ring(marks: list[Mark]) -> None:
    for n, mark in enumerate(marks):
        angle = 2 * math.pi * n / len(marks)
        mark.x, mark.y = round(50 - 42 * math.cos(angle), 2), round(50 - 42 * math.sin(angle), 2)


def _connect(
    marks: list[Mark],
    links: Sequence[Link],
    loads: Sequence[float],
    down: Container[int],
    peak: float,
    ring: bool,
) -> list[Line]:
    mark_of = {node: n for n, mark in enumerate(marks) for node in mark.members}
    bundles: dict[tuple[int, int], list[float]] = {}
    working = set()
    for index, (link, load) in enumerate(zip(links, loads, strict=True)):
        a, b = mark_of[link.a], mark_of[link.b]
        ends = (a, b) if a < b else (b, a)
        bundles.setdefault(ends, []).append(load)
        if index not in down:
            working.add(ends)

    lines = []
    for (a, b), bundle in sorted(bundles.items(), key=lambda item: max(item[1])):
        one, other, load = marks[a], marks[b], max(bundle)
        band = math.ceil(_BANDS * (load / peak)) if peak else 0
        if a == b:
            one.inside, one.band = load, band
            continue
        amount = percent(load)
        if bundle[1:]:
            amount = f"{len(bundle):,} links, {amount} at most"
        up = (a, b) in working
        title = f"{one.name} and {other.name}: {amount if up else 'down'}"
        lines.append(Line(band, _path(one, other, ring, b - a), title, up))
    return lines


def _path(one: Mark, other: Mark, ring: bool, apart: int) -> str:
    if ring:
        # A chord between near neighbours would hide under the marks, so it bends inwards.
        pull = min(0.4, math.dist((one.x, one.y), (other.x, other.y)) / 80)
        x = (one.x + other.x) / 2 * (1 - pull) + 50 * pull
        y = (one.y + other.y) / 2 * (1 - pull) + 50 * pull
    elif one.y == other.y:
        bend = 6 + 0.42 * abs(one.x - other.x) if one.host else -min(14, 3 + 2 * apart)
        x, y = (one.x + other.x) / 2, one.y + bend
    else:
        return f"M{one.x} {one.y}L{other.x} {other.y}"
    return f"M{one.x} {one.y}Q{x:.1f} {y:.1f} {other.x} {other.y}"
