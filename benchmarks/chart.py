"""Draw the first table of a Markdown report as a chart.

python -m benchmarks.chart < docs/reference/speed.md > docs/reference/speed.svg
"""

import itertools
import math
import sys
from collections.abc import Iterator
from html import escape

_LEFT, _RIGHT, _TOP, _STEP = 500, 880, 52, 17
_TICKS = (0.1, 0.3, 1, 3, 10, 30, 100)
_COLOURS = {"met": "#0969da", "missed": "#cf222e", "": "#6e7781"}
_LEGEND = "Dot: median. Line: spread. Bar: target. Blue: met. Red: missed. Grey: no target."


def _rows(markdown: str) -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("| Work"), markdown.splitlines())
    headings, _, *table = (
        [cell.strip(" *") for cell in line.split("|")[1:-1]]
        for line in itertools.takewhile(bool, lines)
    )
    rows = (dict(zip(headings, cells, strict=True)) for cells in table)
    return [row for row in rows if row["Ratio"]]


def _x(ratio: str | float) -> int:
    share = math.log(float(str(ratio).rstrip("x")) / _TICKS[0], _TICKS[-1] / _TICKS[0])
    return round(_LEFT + (_RIGHT - _LEFT) * min(max(share, 0), 1))


def _marks(row: dict[str, str], y: int) -> Iterator[str]:
    label = escape(f"{row['Work']} / {row['Peer'].split(' (')[0]}")
    colour = _COLOURS[row["Result"].lower()]
    least, most = map(_x, row["Spread"].split(".."))
    yield f'<text x="{_LEFT - 12}" y="{y + 4}" text-anchor="end">{label}</text>'
    yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#eaeef2"/>'
    if row["Target"] != "none":
        yield f'<path d="M{_x(row["Target"])} {y - 6}v12" stroke="#1f2328" stroke-width="2"/>'
    yield f'<path d="M{least} {y}H{most}" stroke="{colour}" stroke-width="2"/>'
    yield f'<circle cx="{_x(row["Ratio"])}" cy="{y}" r="4" fill="{colour}"/>'


def draw(markdown: str) -> str:
    rows = _rows(markdown)
    bottom = _TOP + _STEP * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_RIGHT + 30} {bottom + 28}" '
        'font-family="sans-serif" font-size="11" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_x(3)}" y="16" text-anchor="middle">How many times faster softub is</text>',
        f'<text x="{_RIGHT}" y="{bottom + 16}" text-anchor="end">{_LEGEND}</text>',
    ]
    for tick in _TICKS:
        colour = "#6e7781" if tick == 1 else "#d0d7de"
        parts.append(f'<text x="{_x(tick)}" y="36" text-anchor="middle">{tick:g}x</text>')
        parts.append(f'<path d="M{_x(tick)} 42V{bottom - 6}" stroke="{colour}"/>')
    for number, row in enumerate(rows):
        parts += _marks(row, _TOP + _STEP * number)
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    sys.stdout.write(draw(sys.stdin.read()))
