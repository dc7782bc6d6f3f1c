"""A lender's view of the directory, which never goes back.

The lender remembers the state that it last saw. If the directory has lost any of that, the lender
rebuilds it before it acts. So a replica that is not listed has been deleted, moved or dropped.
"""

import logging
import time
from itertools import islice

from softub.memory._pool import _history
from softub.memory._pool._beacon import Beacon
from softub.memory._pool._default_store import restore_folder
from softub.memory._pool._directory import Directory
from softub.memory._pool._errors import Later
from softub.memory._pool._history import Claim
from softub.memory._pool._rebuild import Rebuild
from softub.memory._pool._replicas import ReplicaTable
from softub.memory._pool._site import Site
from softub.memory._pool._snapshot import Snapshot
from softub.memory._pool._state import State

# The seconds between two reads of the directory that show this process to have been stopped.
_MAX_GAP = 2.5
# The seconds between a lender's stamps, and how many all of a pool's lenders make in a second.
_STAMP_INTERVAL, _STAMP_RATE = 1.0, 8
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
        # The last one that had no marks of this lender's.
        self._unmarked: State | None = None
        # None is used twice, since a commit that raised may have been applied.
        self._number = 1
        self._read_at = self._tried_at = self._stamped_at = time.monotonic()
        self._in_touch = True
        self._beacon = Beacon(site)
        self._show()

    def read(self) -> Snapshot:
        """The state now, with all that this lender has known."""
        try:
            self._note_gap()
            state = self._directory.snapshot()
            self._note_gap()
            while self._me in self._known.lenders and self._needs_report(state):
                self.report()
                state = self._directory.snapshot()
            if self._me in self._known.lenders:
                self._known = state
            self._read_at, self._in_touch = time.monotonic(), True
            return state
        finally:
            self._tried_at = time.monotonic()

    def claim(self, region: str) -> None:
        """Call this before taking memory for a region that `read` has just listed."""
        if _history.mark_of(self._known, self._me, region):
            self._show(region)
        else:
            self._stamp()  # softub 0.1 has placed it, or this lender has stamped since

    def stamp_if_due(self) -> None:
        """Swap this lender's marks for a stamp, so that they do not pile up."""
        interval = max(_STAMP_INTERVAL, len(self._known.lenders) / _STAMP_RATE)
        if self._known is not self._unmarked and time.monotonic() - self._stamped_at > interval:
            self._stamped_at = time.monotonic()
            if self._me in self._known.lenders and self._marks():
                self._stamp()
            else:
                self._unmarked = self._known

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
        self._beacon.close()

    def _needs_report(self, state: Snapshot) -> bool:
        if self._me in state.identity.awaited and self._me in state.lenders:
            return True
        return not state.follows(self._known) and _history.is_behind(state, self._known)

    def _marks(self) -> list[str]:
        return [key for key in self._known.notes if key.startswith(f"marks/{self._me}/")]

    def _stamp(self) -> None:
        """A store that has the proposal has followed from the state that `read` then saw."""
        self._number += 1
        number, known = self._number, self._known
        versions = _history.notes_under(known, "versions/")
        spent = [*self._marks(), *(f"versions/{k}" for k in versions if k not in known.regions)]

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

        self._directory.change(propose)
        self.read()
        self._directory.change(confirm)
        self.read()
        self._show()

    def _note_gap(self) -> None:
        now = time.monotonic()
        if now - self._tried_at > _MAX_GAP or now - self._read_at > self._site.timeout + _MAX_GAP:
            self._in_touch = False

    def _show(self, region: str | None = None) -> None:
        self._beacon.show(Claim(self._me, _history.number_of(self._known, self._me), region))
