"""A claim's life: queued, held, and then released or lost."""

import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Self

from softub._base import Closed, Error, LockLost, Timeout, public
from softub._core._waiting import Wait
from softub._core._window._claim_queue import CHOOSING, DEAD, HELD, ClaimQueue, Entry, Range, Slot
from softub._core._window._table import DeadlinePassed


@public("softub.memory")
class Claim:
    """A queued request for a lock or for ranges. `with` waits until it is held, and releases it.

    It counts as dead once nothing refers to it, as when its thread ends without releasing it.
    """

    def __init__(self, queue: ClaimQueue, ranges: Sequence[Range], timeout: Wait) -> None:
        self._queue = queue
        self._ranges = ranges
        queue.table.seconds(timeout)
        self._timeout = timeout
        self._pid = os.getpid()
        self._slots: list[Slot] = []
        self._ticket = 0
        # The slots that it waits for. None until its first scan.
        self._ahead: dict[int, Entry] | None = None
        self._dead: list[Entry] = []
        self._held = False
        self._ended = False
        self._lost = False

    @property
    def fence(self) -> int:
        """Greater than that of every conflicting claim that was held before it."""
        self._check_granted()
        return self._ticket

    @property
    def previous_died(self) -> bool:
        """Whether a writer died holding some of this, which may therefore be half written."""
        self._check_granted()
        return bool(self._dead)

    def ready(self) -> bool:
        """Acquire it if no earlier claim conflicts, and return whether it is held, at once."""
        return self._advance() == 0

    def wait(self, timeout: Wait = ...) -> Self:
        """Return once it is held. After Timeout it keeps its place.

        By default it waits 30 s longer than the lease or the device's timeout, whichever is more.
        """
        table = self._queue.table
        with table.limited(timeout):
            if table.poll(self._advance, seconds := table.seconds(timeout)):
                return self
        if self._ahead and any(entry.word & DEAD for entry in self._ahead.values()):
            why = (
                "its holder has lost it but cannot be fenced yet, being stopped in mid-copy or "
                "with a shared window, or on a Home that runs softub 0.1; resume or kill the holder"
            )
        elif self._ahead:
            holders = sum(bool(entry.word & HELD) for entry in self._ahead.values())
            why = (
                f"{holders} holding and {len(self._ahead) - holders} waiting are ahead. The dead "
                f"are passed over at once, and the silent after {table.lease:g} s; wait longer"
            )
        elif self._slots:
            why = "another thread has lost its hold on that range, and has yet to release it"
        else:
            why = f"all {self._queue.capacity} places in its queue are taken; wait longer"
        raise Timeout(f"waited {seconds:g} s for {table.name}: {why}")

    def check(self) -> None:
        """Raise LockLost if it was taken away. If not, it is safe for a lease from this call."""
        self._check_granted()
        if not self._lost:
            self._check_open()
        if self._lost or not self._queue.hold(self._slots):
            raise self._loss()

    def release(self) -> None:
        """Release it, or leave the queue. It raises LockLost for a loss not yet reported."""
        self._end(finished=True)

    def close(self) -> None:
        self.release()

    def __enter__(self) -> Self:
        with self._queue.table.limited(self._timeout):
            try:
                return self.wait(self._timeout)
            except BaseException as error:
                self._abort(error)
                raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self._end(finished=True)
            return
        # A write that the Home refused has reported the loss already.
        reported = suppress(LockLost) if kind is LockLost else nullcontext()
        with reported, self._queue.table.cleaning_up(error):
            self._end(finished=False)

    def _advance(self) -> int:
        """Return how many claims are still in the way."""
        self._check_open()
        if self._held:
            return 0
        queue = self._queue
        try:
            if not self._slots and not self._join():
                return 1
            entries = queue.scan()
            self._ahead = {each.position: each for each in entries if self._is_ahead(each)}
            queue.evict_the_dead(self._ahead.values())
            if self._ahead:
                return len(self._ahead)
            if self._is_obstructed():
                return 1
            if not queue.hold(self._slots):
                # It was evicted while it waited. It held nothing, so it simply queues again.
                queue.leave(self._slots, died=True)
                return self._advance()
            self._dead = [e for e in entries if e.is_dead_writer and e.conflicts(self._ranges)]
            self._gain()
        except DeadlinePassed:
            if not self._ticket:
                queue.abandon(self._slots)
            raise
        except BaseException as error:
            with queue.table.cleaning_up(error):
                self._withdraw()
            raise
        self._held = True
        if any(each.write for each in self._ranges):
            queue.table.homes.note_writer(self)
        return 0

    def _join(self) -> bool:
        self._ahead, self._ticket = None, 0
        self._ticket = self._queue.join(self._ranges, self._slots) or 0
        if not self._ticket:
            self._queue.leave(self._slots)
        return bool(self._ticket)

    def _is_ahead(self, entry: Entry) -> bool:
        if entry.is_dead:
            return False
        if not entry.word & CHOOSING:
            return entry.ticket < self._ticket and entry.conflicts(self._ranges)
        # One that began to choose after the first scan will draw a later ticket.
        return self._ahead is None or any(e.word == entry.word for e in self._ahead.values())

    def _is_intact(self) -> bool:
        """Whether it still has its slots. Any thread may ask."""
        return self._queue.is_intact(self._slots[:])

    def _is_obstructed(self) -> bool:
        """Whether a lost claim of this process is in the way, which the queue does not show."""
        return False

    def _gain(self) -> None:
        """Called when it has become held."""

    def _give_up(self, *, publish: bool) -> None:
        """Called before a hold ends. Nothing may be written unless `publish`."""

    def _abort(self, error: BaseException) -> None:
        """End a claim that its caller will not get. Ctrl-C may come just after it is granted."""
        if isinstance(error, DeadlinePassed):
            self._queue.abandon(self._slots)
        with suppress(Error), self._queue.table.cleaning_up(error):
            self._end(finished=False)

    def _withdraw(self) -> None:
        if not self._held and self._pid == os.getpid():
            self._ended = True
            with suppress(Error):
                self._queue.leave(self._slots)

    def _end(self, *, finished: bool) -> None:
        if not self._held:
            self._withdraw()
        if self._ended or self._pid != os.getpid():
            return
        self._ended = True
        queue, known = self._queue, self._lost
        try:
            kept = False
            try:
                kept = not known and queue.hold(self._slots)
            finally:
                self._give_up(publish=kept)
            if kept and finished:
                self._clear_dead_writers()
        except BaseException as error:
            with suppress(Error), queue.table.cleaning_up(error):
                queue.leave(self._slots, died=True)
            raise
        if not (queue.leave(self._slots, died=not kept) and kept) and not known:
            raise self._loss()

    def _clear_dead_writers(self) -> None:
        """Free the slots of dead writers whose whole range this claim could have rewritten."""
        for dead in self._dead:
            if any(r.write and r.start <= dead.start and dead.end <= r.end for r in self._ranges):
                self._queue.forget(dead)

    def _loss(self) -> LockLost:
        self._lost = True
        table = self._queue.table
        return LockLost(
            f"the hold with fence {self._ticket} on {table.name} is lost: this process was stopped "
            f"or cut off for {table.lease:g} s, and another took it for dead. None of its "
            "writes has landed on the next holder's; release it, take it again, and redo the work"
        )

    def _check_open(self) -> None:
        if self._ended or self._pid != os.getpid():
            raise Closed("the claim has been released, or was inherited through fork()")

    def _check_granted(self) -> None:
        if not self._held:
            raise ValueError("the claim has not been granted; wait() for it first")

    def __repr__(self) -> str:
        state = "ended" if self._ended else "held" if self._held else "waiting"
        return f"<{type(self).__name__} on {self._queue.table.name}, {state}>"


class ThreadClaim(threading.local):
    """Each thread's claim on one queue. It may have only one, so it never holds and waits."""

    claim: Claim | None = None

    def begin(self, claim: Claim, advice: str) -> None:
        if self.claim and not self.claim._ended:
            raise ValueError(
                f"this thread already has a claim on {claim._queue.table.name}, and waiting for a "
                f"second could deadlock; {advice}"
            )
        try:
            self.claim = claim
            with claim._queue.table.limited(claim._timeout):
                claim.ready()
        except BaseException as error:
            claim._abort(error)
            raise
