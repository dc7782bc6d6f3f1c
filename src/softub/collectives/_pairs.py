"""Send and receive. Native code matches and moves them, and this has their timeouts and errors."""

import threading
from collections.abc import Callable

from softub._base import TICK, Closed, Error, LimitReached, Stopwatch
from softub._core import Data, Device, PairRequest, RankPairs
from softub.collectives._calls import Mismatch, describe, explained, flatten, name_of
from softub.collectives._inbox import Inbox, lost, ring_size

# Of sends, and again of receives.
MAX_PENDING = 65_536
# Failed sends to one rank. It keeps their offers until it receives with their tags.
MAX_ABANDONED = 4096

# As native/bindings/collectives/matcher.hpp numbers them.
_PENDING, _DONE, _MISMATCH, _LOST, _MISSED, _CANCELLED, _REFUSED = range(7)
_WORDS = MAX_PENDING
# A request that has found its other end times out only if it stalls for at least this long.
_LEAST_STALL = 1.0
# How long the background thread waits for more requests before it ends.
_IDLE_TIMEOUT = 1.0


def make_inbox(device: Device, rank: int, size: int) -> Inbox:
    return Inbox(device, rank, size, ring_size(size) // 2, 8 * _WORDS)


class Request:
    """A send or a receive. Once it is done, nothing touches its memory."""

    __slots__ = ("_cause", "_error", "_like", "_native", "_on_filled", "_pairs", "_settled", "peer")

    def __init__(
        self,
        pairs: "Pairs",
        sends: bool,
        data: Data,
        peer: int | None,
        tag: int,
        on_filled: Callable[[], None] | None = None,
    ) -> None:
        """`on_filled` is called when a receive has filled the memory, before it is done."""
        memory, dtype = flatten(data, not sends)
        # None for a receive from any rank, until it has succeeded.
        self.peer = peer
        self._pairs = pairs
        self._like = memory.size, dtype
        self._native = PairRequest(sends, memory, name_of(dtype), peer, tag)
        self._on_filled = on_filled
        # Why it was cancelled or refused.
        self._cause: Error | None = None
        self._error: Exception | None = None
        self._settled = False

    @property
    def call(self) -> str:
        other = "any rank" if self.peer is None else f"rank {self.peer}"
        return f"{'send to' if self._native.sends else 'recv from'} {other}"

    @property
    def done(self) -> bool:
        if not self._settled and self._native.outcome:
            self._pairs._settle(self)
        return self._settled

    @property
    def error(self) -> Exception | None:
        return self._error if self.done else None

    @error.setter
    def error(self, error: Exception | None) -> None:
        self._error = error


class Pairs:
    """Any number of threads may start requests, and wait for them."""

    def __init__(self, inbox: Inbox, group: str) -> None:
        self._inbox = inbox
        self._group = group
        self._native = RankPairs(*inbox.native(), _WORDS)
        self._failure: Error | None = None
        # Reentrant, since a signal's handler may close the group.
        self._lock = threading.RLock()
        # Native code refers to these. Those that nobody asks about are looked at now and then.
        self._unsettled: set[Request] = set()
        self._sweep_at = 64
        self._thread: threading.Thread | None = None

    def start(self, request: Request) -> None:
        if len(self._unsettled) >= self._sweep_at:
            self._sweep()
        self._unsettled.add(request)
        try:
            self._native.start(request._native, MAX_PENDING, MAX_ABANDONED)
        except Error as error:
            self.close(error)
            self._settle(request)
        if request._native.outcome == _REFUSED:
            self._settle(request)

    def run_in_background(self) -> None:
        """Have the requests advance while nobody waits for them."""
        with self._lock:
            if self._thread is None and self._failure is None:
                # A daemon, or a receive that nobody answers would hold up the process's exit.
                thread = threading.Thread(target=self._serve, name="softub-pairs", daemon=True)
                thread.start()
                self._thread = thread

    def wait(self, request: Request, timeout: float | None, *, give_up: bool = True) -> None:
        """Return when it is done. At the timeout, either fail it or leave it to go on."""
        native, tick = request._native, TICK if timeout is None else min(timeout, TICK)
        stopwatch, steps = Stopwatch(), 0
        try:
            while not request._settled and not self._native.wait(native, tick):
                if give_up and steps != native.steps:
                    stopwatch, steps = Stopwatch(), native.steps
                if timeout is None or stopwatch.read() <= max(timeout, _LEAST_STALL * bool(steps)):
                    continue
                if not give_up:
                    return
                self._cancel(request, self._inbox.late(request.peer, timeout))
        except Error as error:
            self.close(error)
        except BaseException as error:
            self._cancel(request, Closed(f"it was stopped by {error!r}"))
            raise
        finally:
            if self._thread is None and self._failure is None and self._native.is_busy():
                self.run_in_background()
        self._settle(request)

    def close(self, cause: Error) -> None:
        """Fail every request, now and later."""
        self._failure = self._failure or cause
        # A forked child shares the words with its parent.
        if self._inbox.device._native.inherited:
            return
        self._native.close()
        self._inbox.close()
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            # It cannot end while a call that a signal has interrupted holds the lock.
            thread.join(_IDLE_TIMEOUT)
        self._sweep()

    def _cancel(self, request: Request, cause: Error) -> None:
        request._cause = cause
        self._native.cancel(request._native)

    def _settle(self, request: Request) -> None:
        """For one that native code has finished with, or never took."""
        native = request._native
        with self._lock:
            if request._settled:
                return
            if native.outcome != _DONE:
                request._error = explained(request.call, self._group, self._cause_of(request))
            else:
                try:
                    if request._on_filled:
                        request._on_filled()
                    request.peer = native.peer
                except Exception as error:
                    request._error = error
            request._on_filled, request._settled = None, True
            native.release()
            self._unsettled.discard(request)

    def _cause_of(self, request: Request) -> Error:
        native, rank = request._native, self._inbox.rank
        outcome, peer = native.outcome, native.peer
        if outcome == _MISMATCH:
            size, dtype = native.other
            ends = (
                (rank, describe(*request._like)),
                (peer, describe(size, dtype.decode("utf-8", "replace"))),
            )
            (sender, sent), (receiver, wanted) = ends if native.sends else ends[::-1]
            return Mismatch(
                f"rank {sender} sent {sent} with tag {native.tag}, but rank {receiver} received "
                f"into {wanted}; the message is dropped, so send it again"
            )
        if outcome == _LOST:
            peer = peer if peer >= 0 else int(rank == 0)
            return lost(peer, self._native.fault(peer, self._inbox.imports[peer]))
        if outcome == _MISSED:
            return Error("its message was lost when an earlier receive timed out")
        if outcome != _REFUSED:
            return request._cause or self._failure or Closed("the group is closed")
        if not native.sends:
            return LimitReached(f"{MAX_PENDING:,} receives are pending; wait for some")
        if self._native.abandoned(peer) < MAX_ABANDONED:
            return LimitReached(f"{MAX_PENDING:,} sends have yet to be received; wait for some")
        return LimitReached(
            f"{MAX_ABANDONED:,} sends to it have timed out, and it has yet to pass them over; "
            "have it receive with their tags"
        )

    def _sweep(self) -> None:
        waiting = sum(not request.done for request in self._unsettled.copy())
        self._sweep_at = 2 * waiting + 64

    def _serve(self) -> None:
        while True:
            try:
                self._native.serve(_IDLE_TIMEOUT)
            except Error as error:
                self.close(error)
            self._sweep()
            with self._lock:
                if not self._native.is_busy():
                    self._thread = None
                    return
