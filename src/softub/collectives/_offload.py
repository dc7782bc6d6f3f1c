"""Hands calls to native code, and deals with those that do not simply succeed."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from softub._base import TICK, Closed, Error, LimitReached, PeerLost, Stopwatch, Timeout
from softub._core import CollectiveCall, Communicator
from softub.collectives import _refused
from softub.collectives._calls import Mismatch, explained
from softub.collectives._inbox import Inbox, lost
from softub.collectives._planner import Call, Planner

MAX_STARTED = 65_536

# As native/bindings/collectives/collective.hpp numbers them.
_DONE, _MISMATCH, _TOO_LARGE, _LOST, _LATE, _ENDED = range(6)
# How the others are told that a rank ends the group.
_FOR_A_LOSS, _FOR_A_TIMEOUT = 1, 2
_ABORT_TIMEOUT = 0.5
# How long the background thread waits for more calls before it ends.
_IDLE_TIMEOUT = 1.0


class Pending:
    """A collective that has been started. Once it is done, nothing touches its memory."""

    __slots__ = ("_call", "_communicator", "_native", "_timeout", "error")

    def __init__(self, communicator: Communicator, call: Call, timeout: float | None) -> None:
        self.error: Exception | None = None
        self._communicator = communicator
        self._call = call
        self._timeout = timeout
        self._native = CollectiveCall(call[0].program, call[1], call[2], timeout)

    @property
    def done(self) -> bool:
        return self._native.done

    def wait(self, seconds: float | None = None) -> bool:
        """Return whether it is done. It goes on either way."""
        stopwatch = Stopwatch()
        while not self._native.done:
            left = TICK if seconds is None else seconds - stopwatch.read()
            if left <= 0:
                return False
            self._communicator.wait(self._native, min(left, TICK))
        return True


class Offload:
    """Calls run in the order that they were made. `on_failure` must close it."""

    def __init__(
        self, inbox: Inbox, planner: Planner, group: str, on_failure: Callable[[Error], None]
    ) -> None:
        self._inbox = inbox
        self._planner = planner
        self._group = group
        self._on_failure = on_failure
        self._native = Communicator(*inbox.native())
        self._failure: Error | None = None
        self._busy = threading.Lock()
        # Guards these two. It is reentrant, since a signal's handler may close the group.
        self._lock = threading.RLock()
        self._started: deque[Pending] = deque()
        self._thread: threading.Thread | None = None

    def run(self, call: Call, timeout: float | None) -> None:
        if not self._busy.acquire(False):
            raise RuntimeError("another thread is in a collective of this group; call them in turn")
        try:
            if self._started and self._first_unfinished():
                pending = self._enqueue(call, timeout)
                pending.wait()
                error = pending.error
            else:
                shape, out, data = call
                outcome = self._native.run(shape.program, out, data, timeout)
                error = self._conclude(call, outcome, timeout) if outcome else None
        except BaseException as cause:
            error = self._abort(call, cause)
            if not isinstance(cause, Error):
                raise
        finally:
            self._busy.release()
        if error is not None:
            try:
                raise error
            finally:
                del error  # or its traceback would keep the buffers until a collection

    def start(self, call: Call, timeout: float | None) -> Pending:
        with self._busy:
            self._first_unfinished()
            if len(self._started) >= MAX_STARTED:
                raise LimitReached(f"{call[0].text}: {MAX_STARTED:,} are pending; wait for some")
            try:
                return self._enqueue(call, timeout)
            except Error as cause:
                raise self._abort(call, cause) from None

    def close(self, cause: Error) -> None:
        """Fail every call, now and later. Once this returns, none changes anything."""
        self._failure = self._failure or cause
        self._native.close()
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            # It cannot end while a call that a signal has interrupted holds a lock.
            thread.join(_IDLE_TIMEOUT)

    def _enqueue(self, call: Call, timeout: float | None) -> Pending:
        pending = Pending(self._native, call, timeout)
        with self._lock:
            if self._thread is None:
                # A daemon, or a collective that nobody joins would hold up the process's exit.
                thread = threading.Thread(target=self._serve, name="softub-group", daemon=True)
                thread.start()
                self._thread = thread
            self._started.append(pending)
            try:
                self._native.start(pending._native)
            except Error:
                self._started.pop()
                raise
        return pending

    def _first_unfinished(self) -> Pending | None:
        """Also lets go of the finished ones."""
        with self._lock:
            started = self._started
            while started and started[0].done:
                started.popleft()
            return started[0] if started else None

    def _serve(self) -> None:
        while True:
            cause: Exception | None = None
            outcome = _DONE
            try:
                outcome = self._native.serve(_IDLE_TIMEOUT)
            except Exception as error:
                cause = error
            with self._lock:
                if (pending := self._first_unfinished()) is None:
                    self._thread = None
                    return
            if outcome == _DONE and cause is None:
                continue
            try:
                if cause is None:
                    pending.error = self._conclude(pending._call, outcome, pending._timeout)
            except Exception as error:
                cause = error
            if cause is not None:
                pending.error = self._abort(pending._call, cause)
            self._native.finish()
            del pending

    def _conclude(self, call: Call, outcome: int, timeout: float | None) -> Mismatch | None:
        """It raises what ends the group."""

        def attempt(call: Call) -> bool:
            outcome = self._native.run(call[0].program, call[1], call[2], timeout)
            if outcome not in (_DONE, _TOO_LARGE):
                raise self._cause_of(outcome, timeout)
            return outcome == _DONE

        if outcome == _MISMATCH:
            return _refused.mismatch(self._planner, attempt, call[0])
        if outcome != _TOO_LARGE:
            raise self._cause_of(outcome, timeout)
        _refused.average_widely(self._planner, attempt, call)
        return None

    def _cause_of(self, outcome: int, timeout: float | None) -> Error:
        peer = self._native.culprit
        if outcome == _LOST:
            return lost(peer, self._native.fault(self._inbox.imports[peer]))
        if outcome == _LATE:
            return self._inbox.late(peer, timeout or 0)
        if outcome == _ENDED:
            kind, why = self._native.note()
            return (Timeout if kind == _FOR_A_TIMEOUT else PeerLost)(why.decode(errors="replace"))
        return Closed("the ranks are out of step")

    def _abort(self, call: Call, cause: BaseException) -> Error:
        """The ranks are out of step for good, so let none of them wait for this one."""
        if self._failure is None:
            told = isinstance(cause, PeerLost | Timeout)
            why = str(cause) if told else f"rank {self._inbox.rank} was stopped by {cause!r}"
            kind = type(cause) if isinstance(cause, Error) else Closed
            self._failure = kind(f"{why}. The group has ended; make a new one")
            reason = _FOR_A_TIMEOUT if isinstance(cause, Timeout) else _FOR_A_LOSS
            try:
                with suppress(Error):
                    self._native.abort(reason, why.encode(errors="replace"), _ABORT_TIMEOUT)
            finally:
                with suppress(Error):
                    self._on_failure(self._failure)
        return explained(call[0].text, self._group, self._failure)
