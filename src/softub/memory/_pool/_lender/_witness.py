"""A lender's view of the directory, which never goes back.

The lender remembers the state that it last saw. If the directory has lost any of that, the lender
rebuilds it before it acts. So a replica that is not listed has been deleted, moved or dropped.
"""

import logging
import threading
import time
from contextlib import suppress
from itertools import islice

from softub._coord import StoreSilent, in_background
from softub.memory._pool._directory import _history
from softub.memory._pool._directory._default_store import restore_folder
from softub.memory._pool._directory._directory import Directory
from softub.memory._pool._directory._history import Claim
from softub.memory._pool._directory._snapshot import Snapshot
from softub.memory._pool._lender._rebuild import Rebuild
from softub.memory._pool._lender._replicas import ReplicaTable
from softub.memory._pool._peers._beacon import Beacon
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import RegionRecord, State

# The seconds between two ticks, and the gap that shows this process to have been stopped.
_TICK, _MAX_GAP = 0.5, 2.5
# A lender stamps once it has its share of this many marks. Stamps are kept rare, since a process
# that is stopped while it changes an SQLite file holds up all the others.
_MAX_MARKS, _MIN_SHARE = 1024, 16
# The seconds between counts of them, and for which a stamp waits for a silent store.
_COUNT_INTERVAL, _MAX_SILENCE = 1.0, 0.05
# The most notes that a stamp removes.
_BATCH = 4096

_log = logging.getLogger("softub.pool")


class Witness:
    """Call it with the lock of the replicas held, so that no state is older than a replica."""

    def __init__(
        self, site: Site, directory: Directory, me: str, replicas: ReplicaTable, joined: State
    ) -> None:
        """joined: the state in which the lender `me` was entered."""
        self._site, self._directory = site, directory
        self._me, self._replicas = me, replicas
        self._known = joined
        # The last one whose marks were counted.
        self._counted: State | None = None
        # None is used twice, since a commit that raised may have been applied.
        self._number = 1
        self._read_at = self._ticked_at = self._counted_at = time.monotonic()
        # Since its last read it has not been stopped, nor been cut off for the grace.
        self._in_touch = True
        self._closed = threading.Event()
        self._beacon = Beacon(site)
        self._show()
        in_background(self._tick)

    @property
    def has_left(self) -> bool:
        """It has been drained, which no later state undoes."""
        return self._me not in self._known.lenders

    def read(self) -> Snapshot:
        """The state now, with all that this lender has known."""
        state = self._directory.snapshot()
        now = time.monotonic()
        if now - self._ticked_at > _MAX_GAP or now - self._read_at > self._site.timeout + _MAX_GAP:
            self._in_touch = False
        while not self.has_left and self._needs_report(state):
            self.report()
            state = self._directory.snapshot()
        if not self.has_left:
            self._known = state
        self._read_at, self._in_touch = time.monotonic(), True
        return state

    def claim(self, region: str) -> None:
        """Call this before taking memory for a region that `read` has just listed."""
        if _history.mark_of(self._known, self._me, region):
            self._show(region)
        else:
            self._stamp()  # softub 0.1 has placed it, or this lender has stamped since

    def stamp_if_due(self) -> None:
        """Swap this lender's marks for a stamp, so that they do not pile up."""
        now, known = time.monotonic(), self._known
        if self.has_left or known is self._counted or now - self._counted_at < _COUNT_INTERVAL:
            return
        self._counted, self._counted_at = known, now
        share = max(_MIN_SHARE, _MAX_MARKS // len(known.lenders))
        if len(_history.spent_notes(known, self._me)) >= share:
            with suppress(StoreSilent):
                self._stamp(_MAX_SILENCE)

    def report(self) -> None:
        """Restore whatever the directory lacks, and say so there."""

        def edit(state: State) -> Rebuild:
            held = self._replicas.by_id
            return Rebuild(self._known, self._me, held, self._in_touch, state).run(self._number)

        restore_folder(self._site.store)
        found_loss = False
        while True:
            self._number += 1
            step = self._directory.change(edit)
            found_loss |= step.found_loss
            for region, name in step.displaced.items():
                _log.warning("the name %r was taken, so the region %s is renamed", name, region)
            if step.is_complete:
                break
        self._known = step.state
        self._show()
        if found_loss:
            _log.warning("the pool's directory had lost entries, which this lender has restored")

    def close(self) -> None:
        self._closed.set()
        self._beacon.close()

    def _needs_report(self, state: Snapshot) -> bool:
        if self._me in state.identity.awaited and self._me in state.lenders:
            return True
        if state.follows(self._known):
            return False
        # softub 0.1 deletes regions and leaves no mark.
        unknown = (r for key, r in state.regions.items() if key not in self._known.regions)
        has_ended = any(each.ready and self._is_lender_of(each) for each in unknown)
        return has_ended or _history.is_behind(state, self._known)

    def _is_lender_of(self, region: RegionRecord) -> bool:
        return any(each.lender == self._me for s in region.stripes for each in s.copies)

    def _stamp(self, max_silence: float | None = None) -> None:
        """A store that has the proposal has followed from the state that `read` then saw."""
        self._number += 1
        number, spent = self._number, _history.spent_notes(self._known, self._me)

        def propose(state: State) -> None:
            if stamp := _history.stamp_of(state, self._me):
                _history.set_stamp(state, self._me, stamp._replace(proposed=number))

        def confirm(state: State) -> None:
            stamp = _history.stamp_of(state, self._me)
            if not (stamp and stamp.proposed == number > stamp.number):
                raise Later("the pool's directory is being rebuilt")
            _history.set_stamp(state, self._me, stamp._replace(number=number))
            for key in islice(spent, _BATCH):
                state.put_note(key, None)

        self._directory.change(propose, max_silence)
        self.read()
        self._directory.change(confirm, max_silence)
        self.read()
        self._show()

    def _tick(self) -> None:
        """A long read does not show a pause, since the store may be what is silent."""
        while not self._closed.wait(_TICK):
            if (now := time.monotonic()) - self._ticked_at > _MAX_GAP:
                self._in_touch = False
            self._ticked_at = now

    def _show(self, region: str | None = None) -> None:
        self._beacon.show(Claim(self._me, _history.number_of(self._known, self._me), region))
