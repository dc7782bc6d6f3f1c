"""Reserving memory for a new region."""

from dataclasses import replace

from softub._base import LimitReached
from softub._core import HOST
from softub.memory._pool._peers import _placement
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._devices import GPU, kind_of
from softub.memory._pool._records._errors import PoolExhausted, QuotaExceeded, RegionExists
from softub.memory._pool._records._state import (
    MAX_REGIONS,
    PAGE,
    Peer,
    RegionRecord,
    State,
    Stripe,
    pages,
)

# With more, reading every lender's total would be most of the cost of an allocation.
_MANY_LENDERS = 32


def reserve(
    site: Site,
    wanted: RegionRecord,
    device: str,
    avoid: dict[str, str],
    silent: set[str],
    state: State,
) -> RegionRecord:
    """Every check and the reservation are one transaction, so nothing is promised twice.

    device: a kind of memory, or one GPU of the creator's host.
    """
    kind = kind_of(device)
    of_device = {HOST: "", GPU: " of GPU memory"}.get(device, f" of this host's {device}")
    action = f"alloc of {wanted.size:,} bytes{of_device} in the pool {site.pool!r}"
    if wanted.name and state.named(wanted.name):
        raise RegionExists(
            f"{action}: a region is named {wanted.name!r} already; open it, delete it, or pass "
            "exist_ok=True"
        )
    length = pages(wanted.size, kind)
    needed = length * PAGE * wanted.copies
    quota = state.quotas.get(wanted.tenant)
    if quota is not None and (held := state.charged(wanted.tenant)[wanted.tenant]) + needed > quota:
        raise QuotaExceeded(
            f"{action}: the tenant {wanted.tenant!r} holds {held:,} bytes, and {needed:,} more "
            f"would pass its quota of {quota:,}; close a region, or see `softub pool quota`"
        )
    if wanted.stripes:
        return _as_laid_out(wanted, action, state)
    unfit = {
        key
        for key, each in state.lenders.items()
        if device != each.kind and (device, wanted.creator.host) != (each.device, each.peer.host)
    }
    if kind == HOST and (stripes := _from_a_sample(site, wanted, {*unfit, *avoid, *silent}, state)):
        state.regions[wanted.id] = replace(wanted, stripes=stripes)
        return state.regions[wanted.id]
    if state.total("count").total() >= MAX_REGIONS:
        raise LimitReached(f"{action}: it has {MAX_REGIONS:,} regions; use fewer, larger ones")
    whole = 0 if kind == HOST else length
    offers = _placement.candidates(
        state, kind, wanted.creator, site.distance, unfit.union(avoid), silent=silent, whole=whole
    )
    shares = _placement.spread(state, offers, length, wanted.copies, silent)
    stripes = _placement.lay_out(wanted.size, wanted.copies, shares, kind)
    if stripes is None:
        free = sum(free for _, free in offers) * PAGE
        room = f"the lenders in reach that have room ({len(offers)}) have {free:,} bytes free"
        if unfit == state.lenders.keys():
            room = f"it has no lenders{(of_device or ' of host memory') if unfit else ''}"
        twice = ", and each byte needs two of them" if wanted.copies == 2 else ""
        failed = f", and one has failed ({next(iter(avoid.values()))})" if avoid else ""
        how = "SIZE` or pool.lend(size)" if kind == HOST else "SIZE --device cuda:N`"
        advice = _loopback_advice(site, kind, wanted.creator, state) if device == kind else ""
        raise PoolExhausted(
            f"{action}: {room}{twice}{failed}; {advice}lend more with `softub pool lend {how}"
        )
    state.regions[wanted.id] = replace(wanted, stripes=stripes)
    return state.regions[wanted.id]


def _as_laid_out(wanted: RegionRecord, action: str, state: State) -> RegionRecord:
    """For a region whose creator has chosen its one lender."""
    (key,) = wanted.lenders
    lender = state.lenders.get(key)
    if (
        not lender
        or lender.draining
        or state.total("used", key)[key] + pages(wanted.size) > lender.pages
    ):
        raise PoolExhausted(f"{action}: its lender has left, or has no room now")
    state.regions[wanted.id] = wanted
    return wanted


def _from_a_sample(
    site: Site, wanted: RegionRecord, avoid: set[str], state: State
) -> tuple[Stripe, ...] | None:
    """In a pool of many lenders, a layout on a few, so that only their totals are read.

    None unless it is as near, and has its copies as far apart, as one chosen from all would be.
    """
    if len(state.lenders) <= _MANY_LENDERS:
        return None
    chosen = _placement.sample(state, wanted.creator, site.distance, wanted.copies, avoid)
    length, shares = pages(wanted.size), []
    for keys in chosen:
        free = {key: state.lenders[key].pages - state.total("used", key)[key] for key in keys}
        best = max(keys, key=free.__getitem__)
        # Beyond its share of the regions, the limit may be near.
        is_crowded = state.total("count", best)[best] >= MAX_REGIONS // len(state.lenders)
        if free[best] < length or is_crowded:
            return None
        shares.append((best, length))
    return _placement.lay_out(wanted.size, wanted.copies, shares)


def _loopback_advice(site: Site, kind: str, me: Peer, state: State) -> str:
    offers = _placement.candidates(state, kind, me, lambda a, b: 0)
    with_room = (state.lenders[key] for key, _ in offers)
    apart = next((each for each in with_room if site.distance(me, each.peer) is None), None)
    if site.fabric or apart is None:
        return ""
    return (
        f"the lender {apart.name!r} on {apart.peer.hostname} has room, but it or this process "
        "listens on loopback: give each its host's address, with --address or SOFTUB_ADDRESS, or "
    )
