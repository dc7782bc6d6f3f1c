"""Reserving memory for a new region."""

from dataclasses import replace

from softub._base import LimitReached
from softub.memory._pool import _placement
from softub.memory._pool._errors import PoolExhausted, QuotaExceeded, RegionExists
from softub.memory._pool._site import Site
from softub.memory._pool._state import MAX_REGIONS, PAGE, Peer, RegionRecord, State, pages


def reserve(
    site: Site, wanted: RegionRecord, avoid: dict[str, str], silent: set[str], state: State
) -> RegionRecord:
    """Every check and the reservation are one transaction, so nothing is promised twice."""
    action = f"alloc of {wanted.size:,} bytes in the pool {site.pool!r}"
    if wanted.name and state.named(wanted.name):
        raise RegionExists(
            f"{action}: a region is named {wanted.name!r} already; open it, delete it, or pass "
            "exist_ok=True"
        )
    if len(state.regions) >= MAX_REGIONS:
        raise LimitReached(f"{action}: it has {MAX_REGIONS:,} regions; use fewer, larger ones")
    needed = pages(wanted.size) * PAGE * wanted.copies
    held, quota = state.charged()[wanted.tenant], state.quotas.get(wanted.tenant)
    if quota is not None and held + needed > quota:
        raise QuotaExceeded(
            f"{action}: the tenant {wanted.tenant!r} holds {held:,} bytes, and {needed:,} more "
            f"would pass its quota of {quota:,}; close a region, or see `softub pool quota`"
        )
    offers = _placement.candidates(state, wanted.creator, site.distance, avoid, silent=silent)
    if (stripes := _placement.lay_out(wanted.size, wanted.copies, offers)) is None:
        free = sum(free for _, free in offers) * PAGE
        room = f"the lenders in reach that have room ({len(offers)}) have {free:,} bytes free"
        twice = ", and each byte needs two of them" if wanted.copies == 2 else ""
        failed = f", and one has failed ({next(iter(avoid.values()))})" if avoid else ""
        raise PoolExhausted(
            f"{action}: {room if state.lenders else 'it has no lenders'}{twice}{failed}; "
            f"{_loopback_advice(site, wanted.creator, state)}"
            "lend more with `softub pool lend SIZE` or pool.lend(size)"
        )
    state.regions[wanted.id] = replace(wanted, stripes=stripes)
    return state.regions[wanted.id]


def _loopback_advice(site: Site, me: Peer, state: State) -> str:
    with_room = (state.lenders[key] for key, _ in _placement.candidates(state, me, lambda a, b: 0))
    apart = next((each for each in with_room if site.distance(me, each.peer) is None), None)
    if site.fabric or apart is None:
        return ""
    return (
        f"the lender {apart.name!r} on {apart.peer.hostname} has room, but it or this process "
        "listens on loopback: give each its host's address, with --address or SOFTUB_ADDRESS, or "
    )
