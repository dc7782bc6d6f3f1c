"""Which lenders store which bytes. Nothing here does I/O."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import TypeAlias

from softub._core import HOST
from softub.memory._pool._records._state import (
    PAGE,
    SHARD_PREFIX,
    Peer,
    RegionRecord,
    Replica,
    State,
    Stripe,
    new_id,
    pages,
)

Distance: TypeAlias = Callable[[Peer, Peer], int | None]

# A stripe is what moves at once, so short ones make short pauses. Each costs a descriptor, so a
# large region has longer ones instead of more.
_STRIPE_PAGES = 32
_MAX_STRIPES = 128
# Of `failure_domains`.
_LEVELS = 4
# The emptier of two that are chosen at random keeps lenders nearly even.
_CHOICES = 2


def failure_domains(peer: Peer) -> tuple[str, ...]:
    """What it fails with, widest first: its machine, its container, its node, and itself."""
    machine = peer.host.rsplit("-", 2)[0]
    return machine, peer.host, f"{peer.host}/{peer.node}", peer.id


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


def sample(
    state: State, near: Peer, distance: Distance, copies: int, avoid: Collection[str]
) -> list[list[str]]:
    """For each copy in host memory, a few of the nearest lenders. Copies share no machine.

    There are fewer lists than copies if the pool has too few machines.
    """
    hops = {
        key: far
        for key, each in state.lenders.items()
        if not (each.lost or each.draining or each.kind != HOST or key in avoid)
        if (far := distance(near, each.peer)) is not None
    }
    chosen: list[list[str]] = []
    while hops and len(chosen) < copies:
        least = min(hops.values())
        nearest = [key for key, far in hops.items() if far == least]
        chosen.append(keys := random.SystemRandom().sample(nearest, min(_CHOICES, len(nearest))))
        machines = {key: failure_domains(state.lenders[key].peer)[0] for key in hops}
        taken = {machines[key] for key in keys}
        hops = {key: far for key, far in hops.items() if machines[key] not in taken}
    return chosen


def spread(
    state: State,
    offers: Sequence[tuple[str, int]],
    length: int,
    copies: int,
    silent: Collection[str] = (),
) -> list[tuple[str, int]]:
    """The part of each offer to `lay_out`, so that the fewest pages have both copies together.

    A failure domain gives more than one copy's `length` only once the others have no room left.
    """
    if copies == 1:
        return list(offers)
    domains = {key: failure_domains(state.lenders[key].peer) for key, _ in offers}
    answering = [offer for offer in offers if offer[0] not in silent]
    # By level and domain, in the order of their first use.
    held: Counter[tuple[int, str]] = Counter()
    taken: Counter[str] = Counter()
    missing = copies * length
    for among, level in product((answering, offers), range(_LEVELS)):
        for key, free in among:
            room = min(free - taken[key], length - held[level, domains[key][level]], missing)
            if room > 0:
                held.update(dict.fromkeys(enumerate(domains[key]), room))
                taken[key] += room
                missing -= room
    # Lenders of one domain lie side by side, so they have a page twice only if they must.
    order = {domain: place for place, domain in enumerate(held)}
    return sorted(taken.items(), key=lambda each: [order[d] for d in enumerate(domains[each[0]])])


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
    region: RegionRecord | None = None,
) -> str | None:
    """The lender for a new copy: apart from one that stays, and else near the old one."""
    taken = {replica.lender for replica in stripe.copies}
    offers = candidates(state, stripe.kind, source, distance, taken, used, silent)
    stripes = [stripe, *(_other_shards(state, region) if region else ())]
    others = (state.lenders[p.lender] for each in stripes for p in state.live_copies(each))
    staying = {name for each in others if not each.draining for name in failure_domains(each.peer)}

    def rank(key: str) -> tuple[bool, int]:
        shared = sum(name in staying for name in failure_domains(state.lenders[key].peer))
        return key in silent, shared

    return min((key for key, free in offers if free >= stripe.footprint), key=rank, default=None)


def _other_shards(state: State, region: RegionRecord) -> list[Stripe]:
    """A store keeps its objects' second copies in those."""
    if not region.label.startswith(SHARD_PREFIX):
        return []
    family = region.label.rpartition("@")[0] + "@"
    return [s for each, _, s in state.stripes() if each.label.startswith(family) and each != region]


def is_exposed(state: State, stripe: Stripe, lender: str) -> bool:
    """Whether it has no copy on another lender that is staying."""
    others = (each.lender for each in state.live_copies(stripe) if each.lender != lender)
    return all(state.lenders[key].draining for key in others)


def plan_moves(
    state: State,
    lender: str,
    stripes: Iterable[tuple[RegionRecord, int, Stripe]],
    distance: Distance,
) -> Iterator[tuple[RegionRecord, int, Stripe, bool]]:
    """A lender's stripes in the order to move them, and whether each has room in its turn.

    Those that would be lost with it come first, and then the longest, while there is most room.
    """
    order = sorted(stripes, key=lambda s: (not is_exposed(state, s[2], lender), -s[2].nbytes))
    used = Counter(state.used()) if order else Counter[str]()
    for region, index, stripe in order:
        source = state.lenders[lender].peer
        if target := destination(state, stripe, source, distance, used, region=region):
            used[target] += stripe.footprint
        yield region, index, stripe, target is not None


def stranded(state: State, lender: str, distance: Distance) -> list[int]:
    """The sizes of a draining lender's stripes that the others have no room for."""
    own = (
        (region, index, stripe)
        for region, index, stripe in state.stripes()
        if stripe.move is None and any(replica.lender == lender for replica in stripe.copies)
    )
    return [s.nbytes for _, _, s, fits in plan_moves(state, lender, own, distance) if not fits]
