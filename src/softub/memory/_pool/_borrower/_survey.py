"""The state of a family of named regions, and the room that there is for it.

A family's names start alike, up to and with their first "@".
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from softub._core import HOST
from softub.memory._pool._directory._entries import epoch_of
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._records._state import PAGE, RegionRecord, State, pages

# Few enough that their transaction can name every key that it read, so others' do not fail it.
_DELETE_BATCH = 12


class Condition(NamedTuple):
    """Of one region. Each count is that of its worst stripe."""

    id: str
    ready: bool
    # The copies whose lenders are not lost, and those of them whose lenders are not silent.
    copies: int
    answering: int
    # It is waiting for a copy to be made again.
    degraded: bool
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


def note_of(name: str) -> str:
    """The key of a note that outlasts the loss of the region of that name, but not its `delete`."""
    return f"named/{name}"


def family_note_of(name: str) -> str:
    """The key of a note that lasts until any region of that family is deleted or drops a copy."""
    return f"family/{name.partition('@')[0]}"


def drop_notes(state: State, region: RegionRecord) -> None:
    """For a region that is being deleted."""
    if region.name and "@" in region.name:
        state.notes.pop(note_of(region.name), None)
        state.notes.pop(family_note_of(region.name), None)


class Survey:
    """One family, as a borrower finds it."""

    def __init__(self, health: HealthCheck, read: Callable[[], State], prefix: str, tenant: str):
        self._health, self._read, self._prefix, self._tenant = health, read, prefix, tenant

    def probe(self) -> None:
        """Find out which lenders have died or fallen silent, once the directory is whole."""
        recent = self._health.directory.recent
        while True:
            identity = self._read().identity.id
            self._health.check_all()
            # A backup that was restored just now looks whole until a lender reads it.
            self._health.announce()
            self.await_rebuild()
            if recent().identity.id == identity:
                return

    def await_rebuild(self) -> None:
        """Return once every lender that lives has told a directory that was lost what it holds."""
        self._health.reports.wait(f"list of {self._prefix}*")

    def is_rebuilding(self, state: State) -> bool:
        return not all(each.lost for each in self._health.reports.pending(state).values())

    def unreported(self) -> list[str]:
        """The names of the lenders that may have held regions that the directory does not list."""
        return self._health.reports.names()

    def is_blank(self) -> bool:
        """No lender is known ever to have joined, as in a directory that has been emptied."""
        state = self._read()
        return not (state.identity.id or state.lenders)

    def epoch(self, state: State) -> str | None:
        """It stays the same until a lender joins, leaves or is lost. None if one is silent."""
        return None if self._health.silent else epoch_of(state.revision)

    def is_empty(self) -> bool:
        return not self._health.directory.has_names(self._prefix)

    def conditions(self, names: Iterable[str] | None = None) -> dict[str, Condition]:
        """Of the regions that have these names. Without them it reads the whole directory."""
        # First, since a lender is marked as lost before its silence ends.
        silent = self._health.silent.copy()
        state: State
        if names is None:
            regions = self._family(state := self._health.directory.snapshot())
        elif not (names := list(names)):
            return {}
        else:
            regions = list(filter(None, map((state := self._read()).named, names)))
        found = {}
        for region in regions:
            live = [{p.lender for p in state.live_copies(stripe)} for stripe in region.stripes]
            silences = (silent[key].over for lenders in live for key in lenders if key in silent)
            copies = min(map(len, live))
            answering = min(len(lenders.difference(silent)) for lenders in live)
            degraded = 0 < copies < region.copies
            found[region.label] = Condition(
                region.id, region.ready, copies, answering, degraded, next(silences, None)
            )
        return found

    def room(self) -> Room:
        health, tenant = self._health, self._tenant
        state = health.directory.snapshot()
        used, family = state.used(), self._family(state)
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
        own = (each for each in family if each.tenant == tenant)
        charged = sum(footprint(each.size) * each.copies for each in own)
        return Room(free, taken, missing, (quota - state.charged(tenant)[tenant], charged))

    def delete(self, regions: Sequence[str]) -> None:
        """Those with these ids that there are. A backup that is restored at once may keep some."""

        def edit(keys: Sequence[str], state: State) -> set[str]:
            records = [state.regions.pop(key) for key in keys if key in state.regions]
            for record in records:
                drop_notes(state, record)
            return {key for record in records for key in record.lenders}

        lenders: set[str] = set()
        for start in range(0, len(regions), _DELETE_BATCH):
            batch = regions[start : start + _DELETE_BATCH]
            lenders |= self._health.directory.change(partial(edit, batch))
        self._tell(lenders)

    def drop_second_copy(self, region: str) -> None:
        """Free it for good, unless some bytes have no copy that answers. Nobody may be writing."""
        silent = self._health.silent.copy()

        def edit(state: State) -> set[str]:
            if (record := state.regions.get(region)) is None or record.copies == 1:
                return set()
            stripes = []
            for stripe in record.stripes:
                answering = [p for p in state.live_copies(stripe) if p.lender not in silent]
                if not answering:
                    return set()
                stripes.append(replace(stripe, copies=(answering[0],), move=None))
            state.regions[region] = replace(record, copies=1, stripes=tuple(stripes))
            state.notes.pop(family_note_of(self._prefix), None)
            return state.live_lenders(record)

        self._tell(self._health.directory.change(edit))

    def _tell(self, changed: set[str]) -> None:
        """Have these lenders free what is not listed."""
        lenders = self._health.directory.recent().lenders
        for key in changed & lenders.keys():
            self._health.notify(lenders[key], "tidy")

    def _family(self, state: State) -> list[RegionRecord]:
        named = (each for each in state.regions.values() if each.name)
        return [each for each in named if each.label.startswith(self._prefix)]
