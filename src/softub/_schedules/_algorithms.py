"""Who sends which chunks to whom in a collective, with no I/O and no sizes.

A buffer has one chunk for each rank. Rank r ends a reduce-scatter with chunk r, and begins an
all-gather with it. The transfers of a step run together, after all those of the step before.
"""

import math
from collections import defaultdict
from typing import Literal, NamedTuple

Collective = Literal["all-reduce", "all-gather", "reduce-scatter", "broadcast"]
Algorithm = Literal["ring", "halving-doubling", "dimensions"]


class Transfer(NamedTuple):
    """The destination adds the chunks to its own if `reduce`, and otherwise replaces them."""

    source: int
    destination: int
    chunks: range
    reduce: bool


Step = list[Transfer]


def schedule(
    collective: Collective,
    algorithm: Algorithm,
    shape: tuple[int, ...],
    *,
    root: int = 0,
    torus: bool = False,
) -> list[Step]:
    """Ranks are the points of `shape`, with the last coordinate changing fastest.

    "dimensions" exchanges directly along each line of the grid, or goes round it in a `torus`.
    """
    ranks = math.prod(shape)
    if min(shape, default=1) < 1:
        raise ValueError(f"the sides of a shape must be 1 or more, not {shape}")
    if not 0 <= root < ranks:
        raise ValueError(f"root must be from 0 to {ranks - 1}, not {root}")

    if algorithm == "halving-doubling":
        scatter = _halving(ranks)
    elif algorithm == "ring":
        scatter = _along_dimensions((ranks,), ranks, rings=True)
    else:
        scatter = _along_dimensions(shape, ranks, rings=torus)

    match collective:
        case "reduce-scatter":
            return scatter
        case "all-gather":
            return _backward(scatter)
        case "all-reduce":
            # A step that only hands results to their owners would be undone by the next.
            reducing = [step for step in scatter if step[0].reduce]
            return reducing + _backward(reducing)
        case "broadcast":
            return _from_root(scatter, root)


def max_transfers(collective: Collective, algorithm: Algorithm, shape: tuple[int, ...]) -> int:
    """A bound on the transfers in a schedule, found without making it."""
    ranks = math.prod(shape)
    if algorithm == "halving-doubling":
        rounds = ranks.bit_length() - 1
        one_way = (rounds << rounds) + 2 * (ranks - (1 << rounds))
    else:
        one_way = ranks * sum(side - 1 for side in ((ranks,) if algorithm == "ring" else shape))
    return one_way * (2 if collective in ("all-reduce", "broadcast") else 1)


def extent(chunks: range, ranks: int, size: int) -> int:
    """How much of a buffer of `size` lies in these chunks. The first chunks take the remainder."""
    each, longer = divmod(size, ranks)
    return len(chunks) * each + len(range(chunks.start, longer, chunks.step))


def _along_dimensions(shape: tuple[int, ...], chunks: int, *, rings: bool) -> list[Step]:
    """A reduce-scatter. The last dimension joins the nearest ranks, so it moves the most."""
    steps: list[Step] = []
    ranks = range(math.prod(shape))
    stride = 1
    for side in reversed(shape):
        span = stride * side
        shares = [range(first, chunks, span) for first in range(span)]
        # By distance along the line, then by rank.
        ahead = [[r - r % span + (r + n * stride) % span for r in ranks] for n in range(side)]
        if rings:
            steps += [
                [Transfer(r, ahead[1][r], shares[owners[r] % span], True) for r in ranks]
                for owners in reversed(ahead[1:])
            ]
        elif side > 1:
            pairs = (pair for owners in ahead[1:] for pair in enumerate(owners))
            steps.append([Transfer(r, owner, shares[owner % span], True) for r, owner in pairs])
        stride = span
    return steps


def _halving(ranks: int) -> list[Step]:
    """A reduce-scatter. Each rank past the last power of two has a partner stand in for it."""
    rounds = ranks.bit_length() - 1
    core = 1 << rounds
    steps = _along_dimensions((2,) * rounds, ranks, rings=False)
    if extras := range(core, ranks):
        steps.insert(0, [Transfer(r, r - core, range(ranks), True) for r in extras])
        steps.append([Transfer(r - core, r, range(r, ranks, ranks), False) for r in extras])
    return steps


def _backward(steps: list[Step]) -> list[Step]:
    return [[Transfer(b, a, chunks, False) for a, b, chunks, _ in step] for step in reversed(steps)]


def _from_root(scatter: list[Step], root: int) -> list[Step]:
    """The root's chunks follow a reduce-scatter to their owners, and are then gathered."""
    # Shares nest, so each is known by its step and its first chunk.
    held: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    held[root][1].add(0)

    def holds(rank: int, chunks: range) -> bool:
        return any(
            chunks.start % step in firsts and (chunks.step % step == 0 or len(chunks) == 1)
            for step, firsts in held[rank].items()
        )

    steps = []
    for step in scatter:
        needed = [t for t in step if t.destination != root and holds(t.source, t.chunks)]
        steps.append([t._replace(reduce=False) for t in needed])
        for _, rank, chunks, _ in steps[-1]:
            held[rank][chunks.step].add(chunks.start)
    for step in _backward(scatter):
        steps.append([t for t in step if not holds(t.destination, t.chunks)])
    return [step for step in steps if step]
