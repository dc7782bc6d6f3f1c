"""Transfers that run in the background, each known by a number until its outcome is collected."""

import itertools
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from softub._base import LimitReached
from softub._coord import Unreachable, in_background
from softub._core import AddressRanges, Plan
from softub.transfer._errors import BadArgument, GivenUp

MAX_BATCHES = 65_536
# For each peer, so that a silent one holds up no transfer to another.
_WORKERS = 4


class Batches:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._outcomes: dict[int, Future[None]] = {}
        # The requests of those that have not ended.
        self._requests: dict[Future[None], Plan] = {}
        self._waiting: dict[str, deque[tuple[Callable[[], object], Future[None]]]] = {}
        self._workers: dict[str, int] = {}

    def submit(self, peer: str, requests: Plan, work: Callable[[], object]) -> int:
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
            outcome = self._outcomes[number] = Future()
            self._requests[outcome] = requests
            outcome.add_done_callback(self._requests.pop)
            self._waiting.setdefault(peer, deque()).append((work, outcome))
        return number

    def has_any_for(self, peer: str) -> bool:
        return peer in self._workers

    def wait_until_unused(self, buffers: Iterable[tuple[int, int]]) -> None:
        """Wait for the batches that use any of these addresses and lengths, which are disjoint."""
        ordered = sorted(buffers)
        for outcome, requests in self._requests.copy().items():
            for address, length in requests.strays(AddressRanges([]), remote=False):
                before = bisect_left(ordered, (address + length,))
                if before and sum(ordered[before - 1]) > address:
                    outcome.exception()
                    break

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
            except (GivenUp, Unreachable) as error:
                # Each of those that wait their turn would otherwise wait as long again.
                with self._lock:
                    while self._waiting[peer]:
                        self._waiting[peer].popleft()[1].set_exception(type(error)(*error.args))
                outcome.set_exception(error)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
