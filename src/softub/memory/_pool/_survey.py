"""The state of a family of named regions, and the room that there is for it."""

import threading
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from softub._core import HOST
from softub.memory._pool._health import HealthCheck
from softub.memory._pool._state import PAGE, RegionRecord, State, pages


class Condition(NamedTuple):
    """Of one region. Each count is that of its worst stripe."""

    id: str
    ready: bool
    # The copies whose lenders are not lost, and those of them whose lenders are not silent.
    copies: int
    answering: int
    # What a silent lender of it sets when it has answered, died or been given up.
    silence: threading.Event | None


@dataclass(frozen=True)
class Room:
    """In bytes. The lenders are those that answer, and would take a new region."""

    free: dict[str, int]
    # What the family takes of each lender.
    taken: Counter[str]
    # What the family's lost copies will take when they are made again.
    missing: int
    # What the tenant may still take, and what the family counts for, if there is a quota.
    quota: tuple[int, int] | None

    def fits(self, nbytes: int, copies: int, *, instead: bool = False) -> bool:
        """Whether there is room for `nbytes` beside the family, or `instead` of it."""
        if self.quota and copies * nbytes > self.quota[0] + instead * self.quota[1]:
            return False
        offers = (free + instead * self.taken[key] for key, free in self.free.items())
        needed = copies * nbytes + (0 if instead else self.missing)
        return sum(min(offer, needed // copies) for offer in offers) >= needed


def footprint(nbytes: int) -> int:
    """The bytes that one copy of a region in host memory takes."""
    return pages(nbytes) * PAGE


def conditions(health: HealthCheck, state: State, prefix: str) -> dict[str, Condition]:
    """Of the regions whose names start with `prefix`, by name."""
    silent = health.silent.copy()
    found = {}
    for region in _family(state, prefix):
        live = [{each.lender for each in state.live_copies(stripe)} for stripe in region.stripes]
        silences = (silent[key].over for lenders in live for key in lenders if key in silent)
        found[region.label] = Condition(
            region.id,
            region.ready,
            min(map(len, live)),
            min(len(lenders.difference(silent)) for lenders in live),
            next(silences, None),
        )
    return found


def room(health: HealthCheck, state: State, prefix: str, tenant: str) -> Room:
    used, family = state.used(), _family(state, prefix)
    free = {
        key: max(0, each.pages - used[key]) * PAGE
        for key, each in state.lenders.items()
        if each.kind == HOST
        and not (each.lost or each.draining or key in health.silent)
        and health.site.distance(health.rpc.me, each.peer) is not None
    }
    taken: Counter[str] = Counter()
    missing = 0
    for region, stripe in ((each, stripe) for each in family for stripe in each.stripes):
        for replica in (live := state.live_copies(stripe)):
            taken[replica.lender] += stripe.footprint * PAGE
        if live:
            missing += (region.copies - len(live)) * stripe.footprint * PAGE
    if (quota := state.quotas.get(tenant)) is None:
        return Room(free, taken, missing, None)
    charged = sum(footprint(each.size) * each.copies for each in family if each.tenant == tenant)
    return Room(free, taken, missing, (quota - state.charged()[tenant], charged))


def drop_second_copy(health: HealthCheck, region: str) -> None:
    """Free it for good, unless some bytes have no copy that answers. Nobody may be writing."""
    silent = health.silent.copy()

    def edit(state: State) -> set[str]:
        if (record := state.regions.get(region)) is None or record.copies == 1:
            return set()
        stripes = []
        for stripe in record.stripes:
            answering = [each for each in state.live_copies(stripe) if each.lender not in silent]
            if not answering:
                return set()
            stripes.append(replace(stripe, copies=(answering[0],), move=None))
        state.regions[region] = replace(record, copies=1, stripes=tuple(stripes))
        return state.live_lenders(record)

    changed = health.directory.change(edit)
    lenders = health.directory.read().lenders
    for key in changed & lenders.keys():
        health.notify(lenders[key], "tidy")


def _family(state: State, prefix: str) -> list[RegionRecord]:
    return [each for each in state.regions.values() if (each.name or "").startswith(prefix)]
