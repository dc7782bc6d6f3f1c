"""Which checkpoints a series has, in memory and on disk, and which of them stay."""

import hashlib
import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from softub._base import LimitReached
from softub.memory import footprint
from softub.torch._checkpoint._disk import Disk
from softub.torch._checkpoint._memory import Listing, Memory, PoolSave
from softub.torch._checkpoint._records import (
    MAX_HELD,
    Checkpoint,
    CheckpointLost,
    CheckpointNotFound,
    Key,
    Placement,
    Summary,
)
from softub.torch._checkpoint._slots import HEADER

# The seconds between looks at the pool while a lender is silent, since its data may move.
_POLL_INTERVAL = 5.0

_log = logging.getLogger("softub.pool")


@dataclass
class _Loads:
    """What this process's loads of a series mean for its next save. Keys are given as text."""

    # Those that were newer than one that it loaded.
    passed: set[str] = field(default_factory=set)
    # One that was held, if it was the last to be loaded.
    resumed: str = ""


_loads: defaultdict[tuple[str, str, str], _Loads] = defaultdict(_Loads)
# The save that each thread of this process last began. torch does not tell a writer that a rank was
# lost, so a save counts as abandoned once its thread has ended or begun another.
_begun: dict[threading.Thread, Key] = {}
_beginning = threading.Lock()


@dataclass
class Save:
    """One that is committed, or may be."""

    key: Key
    in_pool: PoolSave
    summary: Summary | None
    checkpoint: Checkpoint

    @property
    def is_available(self) -> bool:
        return bool(self.checkpoint.in_pool or self.checkpoint.path)


@dataclass
class Begun:
    key: Key
    placement: Placement
    held: list[str]
    # What the ledger said that loads had passed over.
    passed: list[str]


class Catalogue:
    def __init__(self, name: str, memory: Memory, disk: Disk | None, keep: int) -> None:
        self.name, self.memory, self.disk, self.keep = name, memory, disk, keep
        self._loads = _loads[memory.pool._site.store, memory.pool.name, name]

    def reach(self, wanted: str | None) -> tuple[Save | None, list[Save]]:
        """The newest with that id or key, or of all, once it can be loaded; and all the saves."""
        warned = False
        while True:
            saves = self._saves(self.memory.overview(), self._on_disk())
            if wanted is None and not (saves and saves[-1].in_pool.is_recent):
                self._check_reported(saves)
            named = [each for each in saves if wanted in (None, each.checkpoint.id, str(each.key))]
            # One whose head is out of reach may have any id.
            if not (named := named or [each for each in saves if not each.summary]):
                return None, saves
            save = named[-1]
            if save.checkpoint.path or save.in_pool.answers:
                return save, saves
            silence = save.in_pool.silence
            if not silence or (save.summary and not save.is_available):
                id = save.checkpoint.id
                raise _lost(
                    f"checkpoint {id!r} of {self.name!r} cannot be reached: a lender that held "
                    "part of it is lost (see `softub pool list`). Bring that back, or give the "
                    f"checkpoint up with delete({id!r})",
                    saves,
                )
            if not warned:
                warned = True
                _log.warning(
                    "checkpoint %r of %r is on a silent lender, which is waited for up to %g s "
                    "(SOFTUB_TIMEOUT); see `softub pool list`",
                    *(save.checkpoint.id, self.name, self.memory.pool.device.timeout),
                )
            silence.wait(_POLL_INTERVAL)

    def find(self, wanted: str | None) -> tuple[Save, list[Save]]:
        save, saves = self.reach(wanted)
        if save:
            return save, saves
        ids = _ids(saves)
        raise CheckpointNotFound(
            f"load from {self.name!r}: there is no whole checkpoint"
            f"{'' if wanted is None else f' {wanted!r}'} in the pool {self.memory.pool.name!r}"
            f"{f' or in {self.disk.folder}' if self.disk else ''}; "
            + (f"there are {ids}" if ids else "test list() before loading")
        )

    def note_load(self, loaded: Save, saves: Sequence[Save], is_coordinator: bool) -> None:
        """Keep the later ones from being pruned, by this process or by one that follows it."""
        key, later = str(loaded.key), {str(each.key) for each in saves if each.key > loaded.key}
        self._loads.passed = (self._loads.passed | later) - {key}
        self._loads.resumed = key if loaded.checkpoint.held else ""
        if is_coordinator:
            self.memory.ledger.pass_over(later, [key])

    def begin(self, sizes: Sequence[int]) -> Begun:
        """Clear away what dead trainers left, and open a save of these bytes of tensors by rank."""
        me = threading.current_thread()
        with _beginning:
            for thread in [each for each in _begun if each is me or not each.is_alive()]:
                del _begun[thread]
            listing, on_disk = self.memory.scan(), self._on_disk()
            self._clear_unfinished(listing, on_disk)
            saves = self._saves(listing, on_disk)
            held = self._to_hold(listing, saves)
            nbytes = _footprint(sizes, saves)
            copies, layout = self._lay_out(sizes, nbytes, saves, len(held))
            spare = listing.spare if listing.spare and listing.spare.layout == layout else None
            self.memory.free(listing, but=spare)
            if not spare and self.memory.copies is None:
                self._make_room(nbytes, saves)
            newest = max((key.number for key in (*listing.saves, *on_disk)), default=0)
            key = Key.fresh(self.name, newest + 1)
            placement = self.memory.begin(key, copies, layout, spare)
            if self.disk:
                self.disk.begin(key)
            _begun[me] = key
        return Begun(key, placement, held, listing.passed)

    def commit(self, begun: Begun, summary: Summary, parts: Collection[str]) -> None:
        self.memory.seal(begun.key, summary, parts, on_disk=bool(self.disk))
        # Before the ledger, which would otherwise outlast a power cut that the save does not.
        if self.disk:
            self.disk.commit(begun.key, summary)
        self.memory.commit(begun.key, begun.placement, summary)

    def abandon(self, key: Key) -> None:
        if self.memory.abandon(key, self.memory.scan().saves.get(key, PoolSave())) and self.disk:
            self.disk.remove(key)

    def prune(self, begun: Begun) -> None:
        """Keep the last `keep` whole ones, and later or held ones, in memory and on disk each."""
        if begun.passed:
            self.memory.ledger.pass_over((), begun.passed)
        listing, on_disk = self.memory.scan(probe=False), self._on_disk()
        in_pool = listing.saves
        saves = self._saves(listing, on_disk)
        held = {*begun.held, *_held(saves), *self._loads.passed} & _recoverable(saves)
        for key in self._outdated(in_pool, (key for key in in_pool if in_pool[key].copies), held):
            self.memory.remove(key, in_pool[key], recycle=True)
        self.memory.take_census(listing)
        if self.disk:
            for key in self._outdated(on_disk, filter(on_disk.get, on_disk), held):
                self.disk.remove(key)

    def delete(self, wanted: str | None) -> None:
        listing, on_disk = self.memory.scan(), self._on_disk()
        keys = {*listing.saves, *on_disk}
        if wanted is not None:
            saves = self._saves(listing, on_disk)
            if not (keys := {s.key for s in saves if wanted in (s.checkpoint.id, str(s.key))}):
                raise CheckpointNotFound(f"delete: {self.name!r} has no checkpoint {wanted!r}")
        # The oldest first, so that a crash does not leave an older one to pass for the newest.
        for key in sorted(keys):
            self.memory.remove(key, listing.saves.get(key, PoolSave()))
            if self.disk:
                self.disk.remove(key)
        if wanted is None:
            self.memory.free(self.memory.scan(probe=False))
            self.memory.ledger.pass_over((), listing.passed)
        self.memory.slots.close_deleted()

    def _on_disk(self) -> dict[Key, Summary | None]:
        return self.disk.scan() if self.disk else {}

    def _saves(self, listing: Listing, on_disk: dict[Key, Summary | None]) -> list[Save]:
        """Oldest first."""
        saves = []
        for key in sorted({*listing.saves, *on_disk}):
            found, stored = listing.saves.get(key, PoolSave(unfinished=True)), on_disk.get(key)
            if summary := stored or found.summary:
                path = self.disk.path(key) if self.disk and stored else None
                listed = Checkpoint(
                    summary.id, summary.nbytes, summary.time, found.copies > 0, path, found.copies
                )
                saves.append(Save(key, found, summary, listed))
            elif not found.unfinished:
                saves.append(Save(key, found, None, Checkpoint(str(key), 0, 0.0, False, None)))
        held = _held(saves)
        for save in saves:
            save.checkpoint = replace(save.checkpoint, held=str(save.key) in held)
        return saves

    def _check_reported(self, saves: list[Save]) -> None:
        if lenders := self.memory.survey.unreported():
            raise _lost(
                f"the newest checkpoint of {self.name!r} is not known: the pool's directory has "
                f"lost entries, and the lender {lenders[0]!r} died before it said what it held. "
                "Force its drain to give that up",
                saves,
            )
        # A folder has every committed save.
        if not self.disk and self.memory.survey.is_blank():
            raise _lost(
                f"the newest checkpoint of {self.name!r} is not known: the pool's directory lists "
                "no lender, so it is new, or it was emptied and its lenders are silent. Start or "
                "resume them, and check SOFTUB_POOL_STORE",
                saves,
            )

    def _clear_unfinished(self, listing: Listing, on_disk: dict[Key, Summary | None]) -> None:
        gone = {
            key
            for key, found in listing.saves.items()
            if found.unfinished and key not in _begun.values() and self.memory.abandon(key, found)
        }
        for key, summary in on_disk.items():
            # One that the pool has committed may be about to get its summary.
            unfinished = not summary and (key in gone or key not in listing.saves)
            # Its head is there if it has been begun since the listing.
            if self.disk and unfinished and not self.memory.has(key):
                self.disk.remove(key)

    def _to_hold(self, listing: Listing, saves: list[Save]) -> list[str]:
        held = _held(saves) - {self._loads.resumed} | self._loads.passed
        # A job that has been saving goes on from its own saves, whatever others have loaded.
        if not self.memory.has_committed:
            held.update(listing.passed)
            held.update(str(each.key) for each in saves[-1:] if not each.is_available)
        held &= _recoverable(saves)
        if len(held) > MAX_HELD:
            raise LimitReached(
                f"save to {self.name!r}: it would hold more than {MAX_HELD:,} checkpoints that are "
                "newer than one that was loaded; delete some, or save under another name"
            )
        return sorted(held)

    def _lay_out(
        self, sizes: Sequence[int], nbytes: int, saves: list[Save], held: int
    ) -> tuple[int, str]:
        """How many copies the next save gets, and its layout."""
        room = self.memory.survey.room()
        if (copies := self.memory.copies) is None:
            count = 1 + max(self.keep + held, sum(each.checkpoint.in_pool for each in saves))
            copies = 2 if room.fits(count * nbytes, 2, instead=True) else 1
        alike = repr((copies, sorted(room.free), [*sizes]))
        return copies, hashlib.sha256(alike.encode()).hexdigest()[:16]

    def _make_room(self, nbytes: int, saves: list[Save]) -> None:
        """Second copies that nobody asked for give way to a new save, the oldest first."""
        for found in (each.in_pool for each in saves):
            room = self.memory.survey.room()
            if room.fits(nbytes, 1) or not room.fits(nbytes, 1, instead=True):
                return
            for region in filter(None, (found.head, *found.parts.values())):
                self.memory.survey.drop_second_copy(region.id)

    def _outdated(self, keys: Iterable[Key], whole: Iterable[Key], held: set[str]) -> list[Key]:
        kept = sorted(whole)[-self.keep :]
        if len(kept) < self.keep:
            return []
        return [key for key in keys if key < kept[0] and str(key) not in held]


def _lost(message: str, saves: list[Save]) -> CheckpointLost:
    back = f", or go back with reader(id) to one of {ids}" if (ids := _ids(saves)) else ""
    error = CheckpointLost(message + back)
    error.available = [each.checkpoint for each in saves if each.is_available]
    return error


def _footprint(sizes: Sequence[int], saves: list[Save]) -> int:
    """About what one copy of a save takes, or of the largest in the pool if that is more."""
    # Only earlier saves tell how large the values are that are not tensors.
    largest = max((each.checkpoint.nbytes for each in saves if each.checkpoint.in_pool), default=0)
    first = sizes[0] + max(0, largest - sum(sizes))
    head_and_index = 2 * footprint(1)
    return head_and_index + sum(footprint(HEADER + size) for size in (first, *sizes[1:]))


def _held(saves: list[Save]) -> set[str]:
    """Each save hands these on to the next."""
    return next(({*each.summary.held} for each in reversed(saves) if each.summary), set())


def _recoverable(saves: list[Save]) -> set[str]:
    """A lost lender may come back, but a deleted region does not."""
    return {
        str(each.key)
        for each in saves
        if each.is_available or (each.in_pool.complete if each.summary else each.in_pool.head)
    }


def _ids(saves: list[Save]) -> str:
    return ", ".join(repr(each.checkpoint.id) for each in saves if each.is_available)
