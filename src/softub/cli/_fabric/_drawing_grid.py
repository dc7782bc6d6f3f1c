"""A mesh or a torus, as planes of rows and columns."""

import math

from softub._topology import Grid, Mesh, Torus
from softub.cli._fabric._cabling import DOWN, WIDTH, Bundle, Cabling, stem_and_number

_GAP = "    "


def draw_grid(cabling: Cabling) -> list[str] | None:
    """None if the fabric is not of this kind, or would be too wide."""
    if (shape := _recognise(cabling)) is None:
        return None
    rows, columns = [1, *shape.size][-2:]
    wraps = isinstance(shape, Torus)
    size = "x".join(map(str, shape.size))
    title = f"torus:{size}, where each line of hosts is a ring"
    if not wraps:
        title = f"mesh:{size}, where all the hosts in a line are cabled to one another"

    stems, numbers = zip(*map(stem_and_number, cabling.hosts), strict=True)
    choices = [cabling.hosts] + ([[str(n) for n in numbers]] if len(set(stems)) == 1 else [])
    for labels in choices:
        planes = [
            _plane(cabling, labels, first, rows, columns, wraps)
            for first in range(0, len(labels), rows * columns)
        ]
        if abreast := (WIDTH + len(_GAP)) // (len(planes[0][0]) + len(_GAP)):
            break
    else:
        return None

    lines = [title]
    if planes[1:]:
        lines.append("Lines also run through the same place in the planes below.")
        abreast = min(abreast, shape.size[-3])
    for first in range(0, len(planes), abreast):
        lines += ["", *map(_GAP.join, zip(*planes[first : first + abreast], strict=True))]
    return lines


def _recognise(cabling: Cabling) -> Grid | None:
    hosts, near = cabling.hosts, cabling.near
    if cabling.switches or len(hosts) < 2:
        return None
    # A line from the first host ends where the next in its stride is not a neighbour.
    size: list[int] = []
    while (stride := math.prod(size)) < len(hosts):
        line, side = hosts[::stride], 2
        while side < len(line) and line[side] in near[line[side - 1]]:
            side += 1
        size.insert(0, side)
    if stride != len(hosts):
        return None
    pairs = sum(map(len, near.values())) // 2
    for kind in (Mesh, Torus):
        shape = kind.model_construct(size=size)
        found = all(hosts[b] in near[hosts[a]] for a, b in shape.cables())
        if found and sum(1 for _ in shape.cables()) == pairs:
            return shape
    return None


def _plane(
    cabling: Cabling, labels: list[str], first: int, rows: int, columns: int, wraps: bool
) -> list[str]:
    """Lines of equal length. A cross on a cable that is drawn, and ! on a host, mark one down."""
    hosts, width = cabling.hosts, max(map(len, labels)) + 1

    def stroke(a: int, b: int, healthy: str) -> str:
        return DOWN if cabling.near[hosts[a]].get(hosts[b], Bundle()).down else healthy

    def label(host: int) -> str:
        degraded = any(bundle.down for bundle in cabling.near[hosts[host]].values())
        return (labels[host] + "!" * degraded).ljust(
            width, "─" if wraps or (host + 1) % columns else " "
        )

    def between(upper: int, lower: int, healthy: str) -> str:
        marks = (stroke(upper + n, lower + n, healthy).ljust(width + 1) for n in range(columns))
        return " " * wraps + "".join(marks)

    starts = range(first, first + rows * columns, columns)
    lines = []
    for start in starts:
        if start != first:
            lines.append(between(start - columns, start, "│"))
        last = start + columns - 1
        row = "".join(label(host) + stroke(host, host + 1, "─") for host in range(start, last))
        end = stroke(last, start, "┄") if wraps else " "
        lines.append(end * wraps + row + label(last) + end)
    if wraps and rows > 2:
        around = between(starts[-1], first, "┆")
        lines = [around, *lines, around]
    return lines
