"""A rank's part in a schedule, as the operations on bytes that native code runs.

Only a rank itself touches its caller's memory, and the order of its operations is fixed here, so
the bits of a sum do not depend on what arrives first.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from softub.collectives._plan import Move

# As native/bindings/collectives/program.hpp numbers them.
_SEND, _RECEIVE, _RECEIVE_REDUCE, _COPY, _REDUCE, _DIVIDE = range(6)
OUT, DATA, _SCRATCH = range(3)

_LINE = 64


class Region(NamedTuple):
    area: int
    offset: int
    length: int


# A kind, a peer, a region, and the area and offset of a source.
Operation: TypeAlias = tuple[int, int, int, int, int, int, int]
Steps: TypeAlias = list[list[Operation]]
# The steps, how often they are repeated, and how much further into the buffers each repeat lies.
Loop: TypeAlias = tuple[int, int, Steps]


def piece_size(ranks: int) -> int:
    """The most bytes of one rank's chunk that pass through a schedule at a time."""
    whole = min(max(ranks * (256 << 10), 4 << 20), 16 << 20)
    return whole // ranks // _LINE * _LINE


def in_slices(nbytes: int, most: int, steps_for: Callable[[int, int], Steps]) -> list[Loop]:
    """`steps_for` takes the offset and length of a slice."""
    whole, rest = divmod(nbytes, most)
    loops = [(whole, most, steps_for(0, most))] if whole else []
    return [*loops, (1, 0, steps_for(whole * most, rest))] if rest else loops


def chunks(area: int, offset: int, length: int, ranks: int) -> list[Region]:
    """One for each rank. They end on cache lines, and so on elements."""
    each = -(-length // (_LINE * ranks)) * _LINE
    ends = [min(rank * each, length) for rank in range(ranks + 1)]
    return [Region(area, offset + start, end - start) for start, end in itertools.pairwise(ends)]


def follow(
    moves: Sequence[Move],
    sources: Sequence[Region | None],
    targets: Sequence[Region | None],
    *,
    divides: bool = False,
) -> Steps:
    """Take each chunk through a schedule, and leave it in its target if it has one.

    A chunk is read from its source until it first changes. It then lives in its target, or in
    scratch memory if it has none, so a source that is not also the target never changes.
    """
    places = list(sources)
    steps: Steps = []
    scratch = 0
    for outgoing, incoming, completes in moves:
        step = [
            _on(_SEND, place, reader)
            for sent, readers in outgoing
            for reader in readers
            for index in sent
            if (place := places[index])
        ]
        for peer, _, taken, reduces in incoming:
            for index in taken:
                source, place = sources[index], places[index]
                if place is source:
                    place = targets[index]
                    if place is None and source is not None:
                        place = Region(_SCRATCH, scratch, source.length)
                        scratch += source.length + -source.length % _LINE
                    if reduces and place and source:
                        step.append(_from(_COPY, place, source))
                    places[index] = place
                assert place is not None
                step.append(_on(_RECEIVE_REDUCE if reduces else _RECEIVE, place, peer))
        if divides:
            step += [_on(_DIVIDE, place) for index in completes if (place := places[index])]
        steps.append(step)

    unchanged = [
        _from(_COPY, target, source)
        for source, place, target in zip(sources, places, targets, strict=True)
        if source and target and place is source and target != source
    ]
    return [steps[0] + unchanged, *steps[1:]] if steps else [unchanged]


def gather_and_reduce(
    moves: Sequence[Move], rank: int, ranks: int, nbytes: int, divides: bool
) -> Steps:
    """An all-reduce in half the steps: with the `moves` of an all-gather, each rank gets all."""
    stride = nbytes + -nbytes % _LINE
    terms = [Region(_SCRATCH, other * stride, nbytes) for other in range(ranks)]
    sources = [Region(DATA, 0, nbytes) if other == rank else None for other in range(ranks)]
    out = Region(OUT, 0, nbytes)
    last = [_from(_COPY, out, terms[0]), *(_from(_REDUCE, out, term) for term in terms[1:])]
    return [*follow(moves, sources, terms), last + [_on(_DIVIDE, out)] * divides]


def from_root(rank: int, ranks: int, root: int, nbytes: int) -> Steps:
    """A broadcast in one step."""
    if rank != root:
        return [[_on(_RECEIVE, Region(OUT, 0, nbytes), root)]]
    return [[_on(_SEND, Region(DATA, 0, nbytes), peer) for peer in range(ranks) if peer != root]]


def all_to_all(rank: int, taken: Sequence[int], given: Sequence[int]) -> Steps:
    """From the bytes that this rank expects of each, and has for each."""
    outs, parts = _in_a_row(OUT, taken), _in_a_row(DATA, given)
    ahead = [*range(rank + 1, len(outs)), *range(rank)]
    step = [_on(_SEND, parts[peer], peer) for peer in ahead]
    # If the two differ, the ranks do not agree, and nothing runs.
    if taken[rank] == given[rank]:
        step.append(_from(_COPY, outs[rank], parts[rank]))
    return [step + [_on(_RECEIVE, outs[peer], peer) for peer in reversed(ahead)]]


def _in_a_row(area: int, lengths: Sequence[int]) -> list[Region]:
    starts = itertools.accumulate(lengths, initial=0)
    return [Region(area, start, length) for start, length in zip(starts, lengths, strict=False)]


def _on(kind: int, place: Region, peer: int = 0) -> Operation:
    return kind, peer, *place, 0, 0


def _from(kind: int, place: Region, source: Region) -> Operation:
    return kind, 0, *place, source.area, source.offset
