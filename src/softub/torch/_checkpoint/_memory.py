"""A series of checkpoints as regions of the pool.

A save makes the region KEY, its head, and fills SLOT.RANK with each rank's data and SLOT.index with
the metadata. It commits with one compare-and-swap in the head, and then in the ledger. Either is
proof: the head outlasts the directory, and the ledger outlasts the head's lenders.
"""

import functools
import json
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from softub._base import Error, PeerLost
from softub.memory import Condition, LeaseExpired, Pool, Region, RegionNotFound, Site
from softub.torch._checkpoint._ledger import Entries, Ledger
from softub.torch._checkpoint._records import VERSION, Key, Placement, Summary, check_version
from softub.torch._checkpoint._slots import Slots, repeat_if_in_doubt

INDEX = "index"

# The version, the state and the length of the summary.
_HEAD = struct.Struct("<QQQ")
_HEAD_SIZE = 64 << 10
_STATE_AT, _LENGTH_AT = 8, 16
# By version. In the second, the placement comes first.
_SUMMARY_AT = {1: _HEAD.size, 2: 256}
_OPEN, _COMMITTED, _ABANDONED = range(3)


@dataclass
class PoolSave:
    """What the pool has of one save."""

    head: Condition | None = None
    # By what follows the slot in their names.
    parts: dict[str, Condition] = field(default_factory=dict)
    placement: Placement | None = None
    summary: Summary | None = None
    # Known not to be committed. With no summary either, its head is out of reach.
    unfinished: bool = False
    # Its removal has begun.
    ended: bool = False
    # It began after the directory was last rebuilt.
    is_recent: bool = False
    # Its copies according to the census, in place of `parts`.
    counted: int | None = None

    @property
    def complete(self) -> bool:
        """Whether it is committed, and all its data is listed, even if on lost lenders."""
        return self.summary is not None and len(self.parts) == self.summary.parts

    @property
    def copies(self) -> int:
        if self.counted is not None:
            return self.counted
        return min(each.copies for each in self.parts.values()) if self.complete else 0

    @property
    def answers(self) -> bool:
        return self.copies > 0 and all(each.answering for each in self.parts.values())

    @property
    def silence(self) -> threading.Event | None:
        """Of a lender that it takes to load it, or to tell whether it is committed."""
        needed = self.parts.values() if self.summary else filter(None, [self.head])
        return next((each.silence for each in needed if each.silence), None)


@dataclass
class Listing:
    saves: dict[Key, PoolSave]
    # The regions that no save has, by slot and part.
    unowned: dict[str, dict[str, Condition]]
    spare: Placement | None
    passed: list[str]
    # The pool's, if a census can be taken from this.
    epoch: str | None


class _Noted(NamedTuple):
    entries: Entries
    summaries: dict[Key, Summary | None]
    # The directory's.
    identity: str
    epoch: str | None
    is_rebuilding: bool


class Memory:
    def __init__(self, pool: Pool, series: str, copies: int | None) -> None:
        self.pool = pool
        self.series = series
        self.copies = copies
        self.ledger = Ledger(pool, series)
        self.survey = pool._survey(f"{series}@")
        self.slots = Slots(pool, copies)
        self.has_committed = False

    def scan(self, *, probe: bool = True) -> Listing:
        """probe: first find out which lenders have died or fallen silent."""
        if probe:
            self.survey.probe()
        while True:
            noted = self._noted()
            listing = self._listing(noted, self.survey.conditions(), noted.epoch)
            # A save that was committed or pruned meanwhile would seem to be lost.
            if (after := self._noted()).is_rebuilding:
                self.survey.await_rebuild()
            elif after._replace(epoch=noted.epoch) == noted:
                return listing

    def overview(self) -> Listing:
        """A `scan` that may lack the saves' parts. Every rank of a job can afford one at once."""
        self.survey.probe()
        noted = self._noted()
        epoch, summaries = noted.epoch, noted.summaries
        counted = self.ledger.census(epoch) if epoch else None
        if counted is not None or (epoch and not summaries and self.survey.is_empty()):
            heads = self.survey.conditions(str(key) for key in summaries if not summaries[key])
            listing = self._listing(noted, heads, None)
            for key, found in listing.saves.items():
                found.counted = (counted or {}).get(str(key))
            known = all(s.unfinished or s.counted is not None for s in listing.saves.values())
            if known and noted == self._noted() and not noted.is_rebuilding:
                return listing
        self.take_census(listing := self.scan(probe=False))
        return listing

    def take_census(self, listing: Listing) -> None:
        """Spare later overviews the scan, unless its outcome may change within the epoch."""
        saves = listing.saves.items()
        degraded = any(part.degraded for _, found in saves for part in found.parts.values())
        if listing.epoch and saves and not degraded:
            copies = {str(key): found.copies for key, found in saves if found.summary}
            self.ledger.note_census(listing.epoch, copies)

    def newest(self) -> tuple[Key, Placement] | None:
        """The save that was last begun."""
        entries, _, identity, *_ = self._noted()
        saves = entries.saves
        # A directory that has been rebuilt may have forgotten the last.
        if identity not in entries.begun_in.values():
            saves = {str(key): each.placement for key, each in self.scan().saves.items()}
        key = max(self._keys(saves), default=None)
        return (key, placement) if key and (placement := saves[str(key)]) else None

    def has(self, key: Key) -> bool:
        return self._once_rebuilt(lambda: self.pool._state().named(str(key)) is not None)

    def begin(self, key: Key, copies: int, layout: str, spare: Placement | None) -> Placement:
        placement = self.ledger.begin(key, Placement(str(key), copies, layout), spare)
        try:
            with self.slots.alloc(_HEAD_SIZE, str(key), copies) as head:
                # The version lands last, so a head that has one has its placement too.
                text, version = json.dumps(placement).encode(), struct.pack("<Q", VERSION)
                head.write_many([(_HEAD.size, text), (0, version)])
        except Exception:
            with suppress(Error):
                self.abandon(key, self.scan().saves.get(key, PoolSave()))
            raise
        return placement

    def seal(self, key: Key, summary: Summary, parts: Collection[str], on_disk: bool) -> None:
        """Commit it in its head, once it is seen to have these parts and no others."""
        found = self.scan().saves.get(key, PoolSave())
        if found.ended or not (found.head and found.parts.keys() >= {*parts}):
            raise _ended(key)
        self._delete(each for part, each in found.parts.items() if part not in parts)
        if not (on_disk or all(found.parts[part].copies for part in parts)):
            raise PeerLost(f"save of {key}: a lender of part of it is lost; save again")
        text = summary.encode()
        with suppress(RegionNotFound, LeaseExpired), self.pool.open(str(key)) as head:
            length = struct.pack("<Q", len(text))
            head.write_many([(_SUMMARY_AT[VERSION], text), (_LENGTH_AT, length)])
            if _decide(head, _COMMITTED) != _ABANDONED:
                return
        raise _ended(key)

    def commit(self, key: Key, placement: Placement, summary: Summary) -> None:
        if not self._once_rebuilt(lambda: self.ledger.commit(key, placement, summary)):
            raise _ended(key)
        self.has_committed = True

    def abandon(self, key: Key, found: PoolSave) -> bool:
        """Remove it, unless it has been committed. Return whether it is gone."""
        if not found.ended and found.head and found.head.ready and found.head.answering:
            with suppress(RegionNotFound, LeaseExpired), self.pool.open(str(key)) as head:
                if _decide(head, _ABANDONED) == _COMMITTED:
                    return False
        if is_ended := self.ledger.end(key, found.placement, even_if_committed=False):
            self._finish_removal(key, found.parts.values())
        return is_ended

    def remove(self, key: Key, found: PoolSave, *, recycle: bool = False) -> None:
        """recycle: keep its regions for the next save, if they will do."""
        if recycle and found.placement and found.copies:
            is_spare = self.ledger.retire(key, found.placement)
            self._finish_removal(key, () if is_spare else found.parts.values())
        else:
            self.ledger.end(key, found.placement, even_if_committed=True)
            self._finish_removal(key, found.parts.values())

    def free(self, listing: Listing, but: Placement | None = None) -> None:
        """Delete the regions that no save has, except for the spare if it is `but`."""
        unowned = dict(listing.unowned)
        # A save whose head is out of reach may have any of them.
        if not all(each.summary or each.unfinished for each in listing.saves.values()):
            unowned = {}
        if listing.spare:
            unowned.pop(listing.spare.slot, None)
        if not but and (spare := self.ledger.take_spare()):
            unowned[spare.slot] = listing.unowned.get(spare.slot, {})
        for parts in unowned.values():
            self._delete(parts.values())

    def free_spare(self) -> None:
        # Of all the ranks that do this at once, only one lists the regions.
        if spare := self.ledger.take_spare():
            self._delete(self.scan(probe=False).unowned.get(spare.slot, {}).values())

    def __reduce__(self) -> tuple[Any, ...]:
        # async_save may hand its writer to a process of its own.
        site = json.dumps(asdict(self.pool._site))
        return _reopen, (site, self.pool._tenant, self.series, self.copies)

    def _noted(self) -> _Noted:
        state = self.pool._state()
        epoch, entries = self.survey.epoch(state), self.ledger.entries(state)
        summaries = {key: self.ledger.summary(state, key) for key in self._keys(entries.saves)}
        return _Noted(
            entries, summaries, state.identity.id, epoch, self.survey.is_rebuilding(state)
        )

    def _listing(self, noted: _Noted, regions: dict[str, Condition], epoch: str | None) -> Listing:
        entries, summaries, identity, *_ = noted
        heads: dict[Key, Condition] = {}
        slots: dict[str, dict[str, Condition]] = defaultdict(dict)
        for name, condition in regions.items():
            stem, _, part = name.partition("@")[2].partition(".")
            if key := Key.parse(self.series, f"{self.series}@{stem}"):
                if part:
                    slots[str(key)][part] = condition
                else:
                    heads[key] = condition
        saves = {}
        for key in sorted({*heads, *summaries}):
            placement = entries.saves.get(str(key))
            found = saves[key] = PoolSave(heads.get(key), {}, placement, summaries.get(key))
            found.is_recent = entries.begun_in.get(str(key)) == identity
            if str(key) in entries.ended:
                found.unfinished = found.ended = True
            elif not (found.summary or self._read_head(key, found)):
                in_doubt = found.head.ready if found.head else str(key) in entries.doubted
                found.unfinished = found.is_recent or not in_doubt
                if not found.unfinished:
                    self.ledger.doubt(key)
        # The ledger of a restored directory may give a slot to a save that has since lost it.
        for found in reversed(saves.values()):
            if found.placement:
                found.parts = slots.pop(found.placement.slot, {})
        for key, found in saves.items():
            if not (found.placement or (entries.spare and entries.spare.slot == str(key))):
                found.parts = slots.pop(str(key), {})
        spare = entries.spare if entries.spare and entries.spare.slot in slots else None
        is_noted = saves.keys() == summaries.keys()
        return Listing(saves, dict(slots), spare, entries.passed, epoch if is_noted else None)

    def _once_rebuilt(self, attempt: Callable[[], bool]) -> bool:
        """`attempt` fails if the directory lacks a region, which it may only have forgotten."""
        if attempt():
            return True
        self.survey.await_rebuild()
        return attempt()

    def _keys(self, texts: Collection[str]) -> list[Key]:
        return [key for text in texts if (key := Key.parse(self.series, text))]

    def _finish_removal(self, key: Key, parts: Iterable[Condition]) -> None:
        # The head goes first, so that even without the ledger what a crash leaves is no save.
        with suppress(RegionNotFound):
            self.pool.delete(str(key))
        self._delete(parts)
        self.ledger.forget(key)

    def _delete(self, regions: Iterable[Condition]) -> None:
        self.survey.delete([region.id for region in regions])

    def _read_head(self, key: Key, found: PoolSave) -> bool:
        """Return whether it could be read. If it shows a commit, the ledger is told."""
        if not (found.head and found.head.ready and found.head.answering):
            return False
        try:
            with self.pool.open(str(key), "r") as head:
                version, state, _ = _HEAD.unpack(head.read(_HEAD.size))
                # Read again, since the rest is sure to be complete only after those are seen.
                data = head.read(head.size)
        except (RegionNotFound, LeaseExpired):
            # Another process is removing it.
            found.unfinished = True
            return True
        except PeerLost:
            return False
        # Zero if its creator died at once.
        check_version(key, version or VERSION)
        if version > 1:
            text = data[_HEAD.size : _SUMMARY_AT[version]].rstrip(b"\0")
            found.placement = Placement(*json.loads(text))
        if state == _COMMITTED:
            length = _HEAD.unpack_from(data)[2]
            summary = Summary.decode(key, data[_SUMMARY_AT[version] :][:length])
            if self.ledger.commit(key, found.placement, summary):
                found.summary = summary
        found.unfinished = found.summary is None
        return True


def _decide(head: Region, state: int) -> int:
    """Give it that state if it is open, and return the one that it had."""
    return repeat_if_in_doubt(lambda: head.compare_swap(_STATE_AT, _OPEN, state))


def _ended(key: Key) -> Error:
    return Error(
        f"save of {key}: a later save of this series has ended it, or its regions were deleted; "
        "wait for each save before the next, and give each job a name of its own"
    )


@functools.cache
def _reopen(described: str, tenant: str, series: str, copies: int | None) -> Memory:
    site = Site(**json.loads(described))
    pool = Pool(site.open_device(), site.pool, store=site.store, tenant=tenant)
    return Memory(pool, series, copies)
