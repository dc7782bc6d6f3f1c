"""A picture of a fabric and its load, laid out in percent of the width and height."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from softub.fabric._topology import Link, Node
from softub.sim._bottleneck import FULL
from softub.sim._loads import tiers_of
from softub.sim._phrases import count, percent

# The most marks in a ring, in the row of hosts and in a row of switches, and the most rows.
_RING, _HOST_ROW, _SWITCH_ROW, _ROWS = 64, 32, 16, 5
_BANDS = 4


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


def picture(nodes: Sequence[Node], links: Sequence[Link], loads: Sequence[float]) -> Picture:
    """`loads` has, for each link, the share of its capacity in use in the busier direction."""
    tiers: dict[int, list[int]] = {}
    for node, tier in enumerate(tiers_of(nodes, links)):
        tiers.setdefault(min(tier, _ROWS - 1), []).append(node)
    ring = len(tiers) == 1
    arcs = any(nodes[link.a].kind == nodes[link.b].kind == "host" for link in links)

    marks: list[Mark] = []
    rows = []
    for level, (tier, members) in enumerate(sorted(tiers.items())):
        row = _grouped(nodes, members, _RING if ring else _SWITCH_ROW if tier else _HOST_ROW)
        if ring:
            _place_in_ring(row)
        else:
            bottom = 72 if arcs else 90
            _place_in_row(row, bottom - (bottom - 9) * level / (len(tiers) - 1))
        marks += row
        held = count(len(members), "switch", "switches") if tier else count(len(members), "host")
        held = f"tier {tier}, {held}" if tier else held
        each = len(row[0].members)
        rows.append(f"{held} ({each:,} to a mark)" if each > 1 else held)

    peak = max(loads, default=0.0)
    lines = _connect(marks, links, loads, peak, ring)
    bands = [f"up to {_fine(peak * band / _BANDS)}" for band in range(1, _BANDS + 1) if peak]
    height = (120 if len(marks) <= 2 else 440) if ring else 130 * len(tiers) + 60 * arcs
    return Picture(ring, height, marks, lines, bands, peak >= FULL, rows)


def _fine(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _grouped(nodes: Sequence[Node], members: list[int], most: int) -> list[Mark]:
    # Racks and pods mostly hold a power of two, so such groups keep to their edges.
    each = 1 << (math.ceil(len(members) / most) - 1).bit_length()
    marks = []
    for start in range(0, len(members), each):
        group = members[start : start + each]
        first = nodes[group[0]]
        name = f"{first.name} … {nodes[group[-1]].name}" if group[1:] else first.name
        marks.append(Mark(0, 0, group, name, first.kind == "host"))
    for n in range(0, len(marks), math.ceil(len(marks) / 8)):
        name = nodes[marks[n].members[0]].name
        marks[n].label = name if len(name) <= 14 else f"{name[:5]}…{name[-8:]}"
    labelled = [mark for mark in marks if mark.label]
    for mark in labelled[:: math.ceil(len(labelled) / 4)]:
        mark.narrow = True
    return marks


def _place_in_row(marks: list[Mark], y: float) -> None:
    for n, mark in enumerate(marks):
        mark.x, mark.y = round(4 + 92 * (n + 0.5) / len(marks), 2), round(y, 2)


def _place_in_ring(marks: list[Mark]) -> None:
    for n, mark in enumerate(marks):
        angle = 2 * math.pi * n / len(marks)
        mark.x, mark.y = round(50 - 42 * math.cos(angle), 2), round(50 - 42 * math.sin(angle), 2)


def _connect(
    marks: list[Mark], links: Sequence[Link], loads: Sequence[float], peak: float, ring: bool
) -> list[Line]:
    mark_of = {node: n for n, mark in enumerate(marks) for node in mark.members}
    bundles: dict[tuple[int, int], list[float]] = {}
    for link, load in zip(links, loads, strict=True):
        a, b = mark_of[link.a], mark_of[link.b]
        bundles.setdefault((a, b) if a < b else (b, a), []).append(load)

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
        title = f"{one.name} and {other.name}: {amount}"
        lines.append(Line(band, _path(one, other, ring, b - a), title))
    return lines


def _path(one: Mark, other: Mark, ring: bool, apart: int) -> str:
    if ring:
        # A chord between near neighbours would hide under the marks, so it bends inwards.
        x, y = ((one.x + other.x) * 0.3 + 20, (one.y + other.y) * 0.3 + 20)
    elif one.y == other.y:
        bend = 6 + 0.42 * abs(one.x - other.x) if one.host else -min(14, 3 + 2 * apart)
        x, y = (one.x + other.x) / 2, one.y + bend
    else:
        return f"M{one.x} {one.y}L{other.x} {other.y}"
    return f"M{one.x} {one.y}Q{x:.1f} {y:.1f} {other.x} {other.y}"
