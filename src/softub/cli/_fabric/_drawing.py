"""A picture of a fabric, for a terminal 100 columns wide."""

from collections.abc import Sequence

from softub.cli._fabric._cabling import DOWN, Cabling, spans, wrapped
from softub.cli._fabric._drawing_grid import draw_grid
from softub.cli._fabric._drawing_tiers import draw_tiers


def draw(nodes: Sequence[tuple[str, str]], links: Sequence[tuple[str, str, bool]]) -> str:
    """Nodes are a name and a kind. Links are two names and whether it is up, one for each cable."""
    cabling = Cabling(nodes, links)
    lines = draw_tiers(cabling) or draw_grid(cabling) or _draw_branches(cabling)
    if down := _list_down(cabling):
        lines += ["", *down]
    return "\n".join(line.rstrip() for line in lines)


def _draw_branches(cabling: Cabling) -> list[str]:
    """Any graph: each node with its neighbours. A host on one switch appears only beside it."""
    switches = set(cabling.switches)
    shown = [
        node
        for node, near in cabling.near.items()
        if near and (node in switches or len(near) > 1 or not switches >= near.keys())
    ]
    width = max(map(len, shown), default=0)
    lines = []
    for node in shown:
        branches = cabling.branches(node, cabling.near[node])
        for n, (stroke, names) in enumerate(branches):
            last = n == len(branches) - 1
            if n:
                lead = " " * (width + 2) + ("└" if last else "├")
            else:
                lead = f"{node} ".ljust(width + 2, "─") + ("─" if last else "┬")
            indent = " " * (width + 2) + ("    " if last else "│   ")
            lines += wrapped(f"{lead}{stroke}─ ", names, indent)
    if alone := [node for node, near in cabling.near.items() if not near]:
        lines += wrapped("not cabled: ", spans(alone), "  ")
    return lines


def _list_down(cabling: Cabling) -> list[str]:
    lines = []
    listed = set()
    for node, near in cabling.near.items():
        alike: dict[str, list[str]] = {}
        for name, (cables, down) in near.items():
            if down and name not in listed:
                share = f" ({down} of {cables} cables)" if down < cables else ""
                alike.setdefault(share, []).append(name)
        listed.add(node)
        for share, names in sorted(alike.items()):
            lines += wrapped(f"{DOWN} down: {node} to ", spans(names) + share, "    ")
    return lines
