"""Which lenders store which bytes. Nothing here does I/O."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import TypeAlias

from softub._core import HOST
from softub.memory._pool._state import PAGE, Peer, Replica, State, Stripe, new_id, pages

Distance: TypeAlias = Callable[[Peer, Peer], int | None]

# A stripe is what moves at once, so short ones make short pauses. Each costs a descriptor, so a
# large region has longer ones instead of more.
_STRIPE_PAGES = 32
_MAX_STRIPES = 128


def candidates(
    state: State,
    kind: str,
    near: Peer,
    distance: Distance,
    avoid: Collection[str] = (),
    used: Counter[str] | None = None,
    silent: Collection[str] = (),
    whole: int = 0,
) -> list[tuple[str, int]]:
    """The lenders that have room, and their free pages: nearest, then emptiest, and silent last.

    Those with `whole` pages free come before nearer ones.
    """
    used = state.used() if used is None else used
    ranked = []
    for key, lender in state.lenders.items():
        free = lender.pages - used[key]
        if free <= 0 or lender.lost or lender.draining or lender.kind != kind or key in avoid:
            continue
        if (hops := distance(near, lender.peer)) is not None:
            ranked.append((key in silent, free < whole, hops, -free, lender.name, key))
    return [(key, -free) for *_, free, _, key in sorted(ranked)]


def lay_out(
    size: int, copies: int, offers: Sequence[tuple[str, int]], kind: str = HOST
) -> tuple[Stripe, ...] | None:
    """Take from each offer in turn. None means that no layout at all would fit."""
    length = pages(size, kind)
    # The copies lie end to end on a line, which lenders cover in turn. None covers more than one
    # copy's length, so none has the same page twice.
    ends: list[tuple[int, str]] = []
    covered = 0
    for lender, free in offers:
        if covered < copies * length:
            covered = min(covered + min(free, length), copies * length)
            ends.append((covered, lender))
    if covered < copies * length:
        return None

    # A view lies within one stripe, so GPU memory is cut only where its lender changes.
    step = max(_STRIPE_PAGES, -(-length // _MAX_STRIPES)) if kind == HOST else length
    cuts = {*range(0, length, step), length} | {end % length for end, _ in ends}
    stripes = []
    for start, stop in pairwise(sorted(cuts)):
        places = (copy * length + start for copy in range(copies))
        lenders = (next(lender for end, lender in ends if place < end) for place in places)
        replicas = tuple(Replica(new_id(), lender) for lender in lenders)
        stripes.append(Stripe(start * PAGE, min(stop * PAGE, size) - start * PAGE, replicas))
    return tuple(stripes)


def destination(
    state: State,
    stripe: Stripe,
    source: Peer,
    distance: Distance,
    used: Counter[str] | None = None,
    silent: Collection[str] = (),
) -> str | None:
    """The lender for a new copy: near the old one, so borrowers' distances change little."""
    taken = {replica.lender for replica in stripe.copies}
    offers = candidates(state, stripe.kind, source, distance, taken, used, silent)
    return next((lender for lender, free in offers if free >= stripe.footprint), None)


def stranded(state: State, lender: str, distance: Distance) -> list[int]:
    """The sizes of a lender's stripes that the others have no room for."""
    used, left = state.used(), []
    for _, _, stripe in sorted(state.stripes(), key=lambda each: -each[2].nbytes):
        if stripe.move is None and any(replica.lender == lender for replica in stripe.copies):
            source = state.lenders[lender].peer
            if target := destination(state, stripe, source, distance, used):
                used[target] += stripe.footprint
            else:
                left.append(stripe.nbytes)
    return left
