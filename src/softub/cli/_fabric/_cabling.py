"""What the pictures of a fabric share: its cables by pair of nodes, and short lists of names."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

WIDTH = 100
DOWN = "X"


class Bundle(NamedTuple):
    """The parallel cables between two nodes."""

    cables: int = 0
    down: int = 0


class Cabling:
    def __init__(
        self, nodes: Sequence[tuple[str, str]], links: Sequence[tuple[str, str, bool]]
    ) -> None:
        self.hosts = in_order(name for name, kind in nodes if kind != "switch")
        self.switches = in_order(name for name, kind in nodes if kind == "switch")
        self.near: dict[str, dict[str, Bundle]] = {name: {} for name in self.switches + self.hosts}
        for a, b, up in links:
            if a not in self.near or b not in self.near:
                raise ValueError(f"the link between {a} and {b} ends at a node that is not listed")
            cables, down = self.near[a].get(b, Bundle())
            self.near[a][b] = self.near[b][a] = Bundle(cables + 1, down + (not up))

    def branches(self, node: str, among: Iterable[str]) -> list[tuple[str, str]]:
        """A stroke and a list of names for each kind of bundle that joins them to `node`."""
        alike: dict[Bundle, list[str]] = {}
        for name in among:
            alike.setdefault(self.near[node][name], []).append(name)
        return [
            (DOWN if down else "─", spans(names) + (f" (x{cables})" if cables > 1 else ""))
            for (cables, down), names in sorted(alike.items(), key=lambda item: item[0].down)
        ]


def stem_and_number(name: str) -> tuple[str, int]:
    """The number is -1 if the name does not end in one."""
    match = re.fullmatch(r"(.*?)(\d+)", name)
    return (match[1], int(match[2])) if match else (name, -1)


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=stem_and_number)


def spans(names: Iterable[str]) -> str:
    """Such as "host0..7 host9"."""
    runs: list[list[str]] = []
    following = None
    for name in in_order(names):
        stem, number = stem_and_number(name)
        if (stem, number) != following:
            runs.append([])
        runs[-1].append(name)
        following = (stem, number + 1) if number >= 0 else None
    return " ".join(
        f"{run[0]}..{stem_and_number(run[-1])[1]}" if run[2:] else " ".join(run) for run in runs
    )


def wrapped(lead: str, text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
