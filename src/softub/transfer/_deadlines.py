"""How long a call waits for a silent peer. A pause of this process does not count."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from softub._base import Closed, Timeout
from softub._coord import in_background
from softub.transfer._errors import GivenUp

_T = TypeVar("_T")
_log = logging.getLogger("softub.transfer")

# The seconds that the first try of a handshake gets, and the most that a later one does.
FIRST_TRY = 1.0
_LONGEST_TRY = 16.0
_RETRY_INTERVAL = 0.1
_WARN_AFTER = 5.0
_TICK = 0.25
_MAX_PAUSES = 1024
_MAX_WARNINGS = 1024


class Timer:
    """Notices this process's pauses, as ticks that come late. Closing it ends every wait."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._ticked = time.monotonic()
        # The start and the end of each.
        self._pauses: deque[tuple[float, float]] = deque(maxlen=_MAX_PAUSES)
        # When each wait that has not been logged began, and what it is for.
        self._unlogged: set[tuple[float, str]] = set()
        # The peer and the time of each of the latest.
        self._warnings: deque[tuple[str, float]] = deque(maxlen=_MAX_WARNINGS)
        in_background(self._run)

    def since(self, start: float) -> float:
        """The seconds that this process has run since that `time.monotonic()`."""
        with self._lock:
            now = time.monotonic()
            if now - self._ticked > 2 * _TICK:
                self._pauses.append((self._ticked + _TICK, now))
            self._ticked = now
            passed = now - start
            for began, ended in reversed(self._pauses):
                if ended <= start:
                    break
                passed -= ended - max(began, start)
        return passed

    def claim_warning(self, peer: str, since: float) -> bool:
        """False if another call has logged a wait for that peer since then."""
        with self._lock:
            if any(name == peer and when > since for name, when in self._warnings):
                return False
            self._warnings.append((peer, time.monotonic()))
            return True

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Around a wait that cannot stop to log that it is long."""
        self._unlogged.add(wait := (time.monotonic(), what))
        try:
            yield
        finally:
            self._unlogged.discard(wait)

    def _run(self) -> None:
        while not self.closed.wait(_TICK):
            self.since(math.inf)
            for began, what in self._unlogged.copy():
                if self.since(began) >= _WARN_AFTER:
                    self._unlogged.discard((began, what))
                    _log.warning("softub: still waiting for %s", what)


class Deadline:
    """One call's. It is the grace, which starts again with each sign of progress.

    `setting` names a fixed one instead, which nothing extends.
    """

    __slots__ = ("_peer", "_seconds", "_since", "_timer", "_warned", "setting", "started", "why")

    def __init__(self, timer: Timer, peer: str, seconds: float, setting: str = "") -> None:
        self._timer = timer
        self._peer = peer
        self._seconds = seconds
        self.setting = setting
        self._warned = False
        # What the call last met, for the log.
        self.why = "it does not answer, or the link is too slow"
        self.started = self._since = time.monotonic()

    def renew(self, ago: float = 0.0) -> None:
        if not self.setting:
            self._since = max(self._since, time.monotonic() - ago)

    def left(self) -> float:
        return self._seconds - self._timer.since(self._since)

    def check(self) -> None:
        """Raise unless the call may go on waiting."""
        if self._timer.closed.is_set():
            raise Closed("the engine is closed")
        if (left := self.left()) <= 0:
            raise self.expired()
        if self._seconds - left >= _WARN_AFTER and not self._warned:
            self._warned = True
            if self._timer.claim_warning(self._peer, self._since):
                _log.warning(
                    "softub: still waiting for %r, for up to %.0f s more: %s",
                    self._peer,
                    left,
                    self.why,
                )

    def tries(self) -> Iterator[float]:
        """Yield the seconds for each try of a handshake, and raise when there is no time left.

        They grow, since a peer whose interpreter is busy may need long for every answer.
        """
        timeout = FIRST_TRY
        while True:
            self.check()
            began = time.monotonic()
            yield min(timeout, self.left())
            if time.monotonic() - began >= timeout:
                timeout = min(2 * timeout, _LONGEST_TRY)
            else:
                self._timer.closed.wait(_RETRY_INTERVAL)

    def wait_for(self, work: Callable[..., _T], *arguments: object) -> _T:
        """Call something that may block for seconds, and leave it running if the wait must end."""
        outcome: Future[_T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work(*arguments))
            except Exception as error:
                outcome.set_exception(error)

        thread = in_background(run)
        while True:
            thread.join(_RETRY_INTERVAL)
            if outcome.done():
                return outcome.result()
            self.check()

    def expired(self) -> Timeout:
        if self.setting:
            return Timeout(
                f"it did not finish within {self.setting}: {self.why}; check the peer "
                "and the network"
            )
        return GivenUp(
            f"there has been no answer for {self._seconds:g} s (SOFTUB_TIMEOUT): {self.why}; "
            "check that the peer is not stopped, and the network"
        )
