"""One rank's part in a schedule, and the grid and network that a group's hosts form."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from softub._schedules import Algorithm, Collective, Network, Step, Transfer, schedule

Pattern: TypeAlias = Collective | Literal["reduce", "gather", "scatter"]

# About 15 us and 2 GB/s. They are not measured, since every rank must choose the same algorithm.
_BETWEEN_HOSTS = Network(latency=2**-16, bandwidth=2**31)
_ONE_HOST = _BETWEEN_HOSTS._replace(clique=8)


class Move(NamedTuple):
    """A rank's part in one step. It reduces in the order of `incoming`, which fixes rounding."""

    outgoing: list[tuple[range, list[int]]]
    incoming: list[Transfer]
    # The chunks whose reduction this step completes.
    completes: frozenset[int] = frozenset()


def shape_of(hosts: Sequence[str]) -> tuple[int, ...]:
    """Hosts by ranks on each, if every host has the same run of ranks, and otherwise one line."""
    runs = [len(list(run)) for _, run in itertools.groupby(hosts)]
    is_grid = len(set(runs)) == 1 and len(runs) == len(set(hosts))
    return (len(runs), runs[0]) if is_grid and min(len(runs), runs[0]) > 1 else (len(hosts),)


def network_of(hosts: Sequence[str]) -> Network:
    return _ONE_HOST if len(set(hosts)) == 1 else _BETWEEN_HOSTS


@functools.lru_cache(maxsize=1024)
def moves(
    pattern: Pattern, algorithm: Algorithm, shape: tuple[int, ...], rank: int, root: int
) -> list[Move]:
    others = [r for r in range(math.prod(shape)) if r != root]
    gather = [Transfer(r, root, range(r, r + 1), False) for r in others]
    steps: list[Step]
    match pattern:
        case "gather":
            steps = [gather]
        case "scatter":
            steps = [[Transfer(root, r, range(r, r + 1), False) for r in others]]
        case "reduce":
            steps = [*schedule("reduce-scatter", algorithm, shape), gather]
        case _:
            steps = schedule(pattern, algorithm, shape, root=root)

    mine = []
    for step in steps:
        readers: dict[range, list[int]] = {}
        for transfer in step:
            if transfer.source == rank:
                readers.setdefault(transfer.chunks, []).append(transfer.destination)
        incoming = [transfer for transfer in step if transfer.destination == rank]
        if readers or incoming:
            mine.append(Move(list(readers.items()), incoming))
    if reducing := [n for n, move in enumerate(mine) if any(t.reduce for t in move.incoming)]:
        last = mine[reducing[-1]]
        chunks = frozenset(chunk for transfer in last.incoming for chunk in transfer.chunks)
        mine[reducing[-1]] = last._replace(completes=chunks)
    return mine
