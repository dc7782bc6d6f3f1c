"""Transfers that run in the background, each known by a number until its outcome is collected."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from softub._base import LimitReached
from softub._coord import in_background
from softub.transfer._errors import BadArgument, GivenUp

MAX_BATCHES = 65_536
# For each peer, so that a silent one holds up no transfer to another.
_WORKERS = 4


class Batches:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._outcomes: dict[int, Future[None]] = {}
        self._waiting: dict[str, deque[tuple[Callable[[], object], Future[None]]]] = {}
        self._workers: dict[str, int] = {}

    def submit(self, peer: str, work: Callable[[], object]) -> int:
        """`work` must have a deadline of its own."""
        with self._lock:
            if len(self._outcomes) >= MAX_BATCHES:
                raise LimitReached(
                    f"{MAX_BATCHES:,} batches are uncollected; call get_batch_transfer_status or "
                    "transfer_check_status on each"
                )
            if (workers := self._workers.get(peer, 0)) < _WORKERS:
                in_background(self._work, peer)
                self._workers[peer] = workers + 1
            number = next(self._numbers)
            self._outcomes[number] = Future()
            self._waiting.setdefault(peer, deque()).append((work, self._outcomes[number]))
        return number

    def is_running(self, number: int) -> bool:
        outcome = self._outcomes.get(number)
        return outcome is not None and not outcome.done()

    def collect(self, number: int) -> None:
        """Wait for it, forget it, and raise what it raised."""
        if (outcome := self._outcomes.get(number)) is None:
            raise BadArgument(f"there is no batch {number}; each can be collected once")
        error = outcome.exception()
        self._outcomes.pop(number, None)
        if error is not None:
            raise error

    def _work(self, peer: str) -> None:
        while True:
            with self._lock:
                if not self._waiting[peer]:
                    self._workers[peer] -= 1
                    if self._workers[peer] == 0:
                        del self._workers[peer], self._waiting[peer]
                    return
                work, outcome = self._waiting[peer].popleft()
            try:
                work()
            except GivenUp as error:
                # Each of those that wait their turn would otherwise take a grace of its own.
                with self._lock:
                    while self._waiting[peer]:
                        self._waiting[peer].popleft()[1].set_exception(GivenUp(*error.args))
                outcome.set_exception(error)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
