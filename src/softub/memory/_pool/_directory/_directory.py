"""The directory: a pool's state, and transactions on it."""

import logging
import random
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from softub._base import Error, Stopwatch, Timeout
from softub._coord import (
    REVISION,
    Expected,
    Metadata,
    StoreError,
    StoreLocked,
    StoreSilent,
    Values,
)
from softub._core import Key
from softub.memory._pool._directory._cache import Cache
from softub.memory._pool._directory._draft import Draft
from softub.memory._pool._directory._entries import (
    IDENTITY,
    NAMES,
    NOTES,
    TABLES,
    Entries,
    epoch_of,
)
from softub.memory._pool._directory._excerpt import Excerpt, Members, Retry
from softub.memory._pool._directory._loss_watch import LossWatch
from softub.memory._pool._directory._snapshot import Mirror, Snapshot
from softub.memory._pool._records._state import Identity, State

# Seconds: the least for which a change is tried again while others get in first, and the bounds of
# the pause between two tries.
_TIMEOUT = 30.0
_MIN_BACKOFF, _MAX_BACKOFF = 0.002, 2.0
_RETRY_INTERVAL, _WARN_AFTER = 0.05, 5.0
# More than a call to a silent store takes, even to a cluster.
_LONGEST_TRY = 30.0
# A refusal that has come this often from a changing store is believed.
_MAX_REREADS = 3

_T = TypeVar("_T")
_log = logging.getLogger("softub.pool")
# Not the module's generator, which is the program's to seed.
_random = random.SystemRandom()


class _ReadAgain(Exception):
    """An edit has raised, and the store has changed since it began to read."""


class _NeedsWhole(Exception):
    """An edit goes through all regions, so it must start again on a snapshot."""


class Directory:
    """Its calls raise StoreSilent at their `max_silence`, or else at the grace."""

    def __init__(
        self, metadata: Metadata, name: str, key: Key, pool: str, grace: float, resident: bool
    ) -> None:
        """With a key, each entry is sealed for its place in `pool`.

        grace: how long to wait for a silent server, or a stopped process that holds a file's lock.
        resident: `read` gives snapshots.
        """
        self._resident = resident
        self._grace = grace
        self._metadata = metadata
        self._name = name
        self._entries = Entries(metadata, name, key, pool)
        self._mirror = Mirror(self._entries)
        self.losses = LossWatch()
        self._lock = threading.RLock()
        self._members: Members | None = None
        self._state: Snapshot | Excerpt | None = None
        # A commit that raised may still be applied, until a new epoch invalidates it.
        self._in_doubt = False

    def read(self, max_silence: float | None = None) -> State:
        """The state now, which the caller must not change. It is one object until it changes.

        Regions and notes are read as they are looked up, so they may be of a later moment.
        """
        return self._once_answered(self._catch_up if self._resident else self._read, max_silence)

    def recent(self, max_silence: float | None = None) -> State:
        """As `read`, but it may be as old as this process's last read or change."""
        state = self._state
        # One that was lost may be back.
        if self._resident or state is None or any(each.lost for each in state.lenders.values()):
            return self.read(max_silence)
        return state

    def snapshot(self, max_silence: float | None = None) -> Snapshot:
        """The whole state at one moment. Each call after the first reads only what has changed."""
        return self._once_answered(self._catch_up, max_silence)

    def has_names(self, prefix: str) -> bool:
        """Whether a region's name starts with `prefix`. It is sure only while there is an epoch."""
        return bool(self._once_answered(lambda: self._metadata.list(NAMES + prefix)))

    def change(self, edit: Callable[[State], _T], max_silence: float | None = None) -> _T:
        """Apply `edit` atomically. It runs again if another has changed what it read.

        One that goes through all regions or notes has read everything.
        """
        waited, backoff = Stopwatch(_LONGEST_TRY), _MIN_BACKOFF
        needs_whole, is_first, rereads = False, True, _MAX_REREADS
        while True:
            began = time.monotonic()
            attempt = partial(self._try, edit, needs_whole, is_first, rereads > 0)
            try:
                result, draft, outcome = self._once_answered(attempt, max_silence, waited)
            except _NeedsWhole:
                needs_whole = True
                continue
            except _ReadAgain:
                rereads -= 1
                continue
            if isinstance(outcome, StoreSilent):
                outcome = self._find_outcome(draft, outcome, max_silence, waited)
            if outcome:
                return result
            if waited.read() > (limit := max(_TIMEOUT, max_silence or self._grace)):
                raise Timeout(
                    f"change to {self._name}: others got in first for {limit:g} s; "
                    "allocate fewer, larger regions"
                )
            # Tries collide for as long as they last.
            backoff = min(max(2 * backoff, time.monotonic() - began), _MAX_BACKOFF)
            time.sleep(_random.uniform(0, backoff))
            is_first = False

    def mark_lost(self, lender: str, max_silence: float | None = None) -> None:
        """With `max_silence`, it is left to whoever notices next if the store stays silent."""
        try:
            self.change(lambda state: state.mark_lost(lender), max_silence)
        except StoreSilent:
            if max_silence is None:
                raise

    def close(self) -> None:
        with self._lock:
            self._metadata.close()

    def _once_answered(
        self,
        attempt: Callable[[], _T],
        max_silence: float | None = None,
        waited: Stopwatch | None = None,
    ) -> _T:
        limit, has_warned = max_silence or self._grace, False
        waited = waited or Stopwatch(_LONGEST_TRY)
        while True:
            try:
                return attempt()
            except StoreSilent as error:
                if waited.read() > limit:
                    raise
                is_locked = isinstance(error, StoreLocked)
            if not has_warned and waited.read() > _WARN_AFTER:
                has_warned = True
                _log.warning(
                    "%s is %s, and is waited for up to %g s (SOFTUB_TIMEOUT); resume or %s",
                    self._name,
                    "locked" if is_locked else "silent",
                    limit,
                    "end the stopped process that uses it" if is_locked else "reconnect it",
                )
            # Other threads read meanwhile.
            time.sleep(_RETRY_INTERVAL)

    def _read(self) -> Snapshot | Excerpt:
        with self._lock:
            revision = self._metadata.get(REVISION)
            if self._state is None or revision != self._state.revision:
                self._state = self._at(revision, self.snapshot, self._once_answered)
            return self._state

    def _catch_up(self) -> Snapshot:
        with self._lock:
            state = self._mirror.catch_up()
            while not self._resident and self.losses.is_worth_waiting(state):
                time.sleep(_RETRY_INTERVAL)
                state = self._mirror.catch_up()
            return state

    def _at(
        self, revision: str | None, read_whole: Callable[[], State], ask: Retry
    ) -> Snapshot | Excerpt:
        self._entries.check_version(revision)
        if not (revision and (epoch := epoch_of(revision))):
            return self._catch_up()
        if self._members is None or self._members.epoch != epoch:
            note = self._metadata.get(key := NOTES + IDENTITY)
            identity = Identity.read(self._entries.decode(key, note) if note else None)
            lenders, quotas = (self._entries.list(TABLES[name]) for name in ("lenders", "quotas"))
            self._members = Members(epoch, lenders, quotas, identity)
        cache = self._cache_at(revision) or Cache(self._metadata)
        excerpt = Excerpt(self._entries, revision, self._members, cache, read_whole, ask)
        if not self._resident and self.losses.is_worth_waiting(excerpt):
            return self._catch_up()
        return excerpt

    def _cache_at(self, revision: str | None) -> Cache | None:
        state = self._state
        return state.cache if isinstance(state, Excerpt) and state.revision == revision else None

    def _try(
        self, edit: Callable[[State], _T], needs_whole: bool, is_first: bool, may_reread: bool
    ) -> tuple[_T, Draft, bool | StoreSilent]:
        """The last is whether it was applied, or else why that is not known."""
        with self._lock:
            if needs_whole:
                base: Snapshot | Excerpt = self._catch_up()
            else:
                base = self._at(self._metadata.get(REVISION), _start_again, lambda read: read())
            try:
                result = edit(draft := Draft(base))
            except Error as error:
                # Its entries were read one by one, so it may have refused a state that never was.
                is_torn = isinstance(base, Excerpt) and not isinstance(error, StoreError)
                if is_torn and may_reread and self._metadata.get(REVISION) != base.revision:
                    raise _ReadAgain from None
                raise
            draft.finish()
            if not (draft.is_changed() or self._in_doubt):
                return result, draft, True
            transaction = draft.transaction(
                self._entries, may_fold=is_first, ends_epoch=self._in_doubt
            )
            was_in_doubt, self._in_doubt = self._in_doubt, True
            try:
                applied = self._commit(base, *transaction)
            except StoreLocked:
                self._in_doubt = was_in_doubt
                raise
            except StoreSilent as error:
                return result, draft, error
            self._in_doubt = was_in_doubt and not applied
            return result, draft, applied

    def _commit(self, base: Snapshot | Excerpt, expected: Expected, changes: Values) -> bool:
        """If nobody else is changing the store, all that has been read of it stays known."""
        cache, self._state = self._cache_at(base.revision), None
        alone = {**expected, REVISION: base.revision}
        if cache and alone != expected and self._metadata.transact(alone, changes):
            cache = cache.after(changes)
        elif self._metadata.transact(expected, changes):
            cache = Cache(self._metadata, changes)
        else:
            return False
        revision = changes[REVISION] or ""
        if isinstance(base, Excerpt) and epoch_of(revision) == base.members.epoch:
            self._state = Excerpt(
                self._entries, revision, base.members, cache, self.snapshot, self._once_answered
            )
        return True

    def _find_outcome(
        self, draft: Draft, silence: StoreSilent, max_silence: float | None, waited: Stopwatch
    ) -> bool:
        """Whether a commit that got no answer was applied. If not, it never will be."""
        if (left := (max_silence or self._grace) - waited.read()) <= 0:
            raise silence
        if not draft.is_changed():
            return False  # it was only to end the epoch, which the next try does too
        if (outcome := self.change(draft.outcome_in, left)) is None:
            raise StoreError(
                f"{self._name} did not answer a change, and others have since changed the same "
                "entries, so it may have been applied; see `softub pool list`"
            )
        return outcome


def _start_again() -> NoReturn:
    raise _NeedsWhole
