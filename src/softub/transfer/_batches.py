"""Transfers that run in the background, each known by its future, or by a number."""

import itertools
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import TypeAlias

from softub._base import LimitReached
from softub._coord import Unreachable, in_background
from softub._core import AddressRanges, Plan
from softub.transfer._errors import BadArgument, GivenUp

MAX_BATCHES = 65_536
# For each peer, so that a silent one holds up no transfer to another.
_WORKERS = 4

# A peer, and how many of these may run at once.
_Lane: TypeAlias = tuple[str, int]


class Batches:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._outcomes: dict[int, Future[None]] = {}
        # The requests of those that have not ended.
        self._requests: dict[Future[None], Plan] = {}
        self._waiting: dict[_Lane, deque[tuple[Callable[[], object], Future[None]]]] = {}
        self._workers: dict[_Lane, int] = {}

    def start(
        self, peer: str, requests: Plan, work: Callable[[], object], *, in_order: bool = False
    ) -> Future[None]:
        """`work` must have a deadline of its own. Those `in_order` wait only for each other."""
        lane = peer, 1 if in_order else _WORKERS
        with self._lock:
            if len(self._waiting.get(lane, ())) >= MAX_BATCHES:
                raise LimitReached(f"{MAX_BATCHES:,} transfers to that peer wait their turn")
            if (workers := self._workers.get(lane, 0)) < lane[1]:
                in_background(self._work, lane)
                self._workers[lane] = workers + 1
            outcome: Future[None] = Future()
            self._requests[outcome] = requests
            outcome.add_done_callback(self._requests.pop)
            self._waiting.setdefault(lane, deque()).append((work, outcome))
        return outcome

    def submit(self, peer: str, requests: Plan, work: Callable[[], object]) -> int:
        """As `start`, and keep the outcome until it is collected."""
        with self._lock:
            if len(self._outcomes) >= MAX_BATCHES:
                raise LimitReached(
                    f"{MAX_BATCHES:,} batches are uncollected; call get_batch_transfer_status or "
                    "transfer_check_status on each"
                )
            number = next(self._numbers)
            self._outcomes[number] = self.start(peer, requests, work)
        return number

    def has_any_for(self, peer: str) -> bool:
        return (peer, _WORKERS) in self._workers

    def wait_until_unused(self, buffers: Iterable[tuple[int, int]]) -> None:
        """Wait for the batches that use any of these addresses and lengths, which are disjoint."""
        ordered = sorted(buffers)
        for outcome, requests in self._requests.copy().items():
            for address, length in requests.strays(AddressRanges([]), remote=False):
                before = bisect_left(ordered, (address + length,))
                if before and sum(ordered[before - 1]) > address:
                    with suppress(CancelledError):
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

    def _work(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                if not self._waiting[lane]:
                    self._workers[lane] -= 1
                    if self._workers[lane] == 0:
                        del self._workers[lane], self._waiting[lane]
                    return
                work, outcome = self._waiting[lane].popleft()
            if not outcome.set_running_or_notify_cancel():
                continue
            try:
                work()
            except (GivenUp, Unreachable) as error:
                # Each of those that wait their turn would otherwise wait as long again.
                with self._lock:
                    behind, self._waiting[lane] = self._waiting[lane], deque()
                for _, other in behind:
                    if other.set_running_or_notify_cancel():
                        other.set_exception(type(error)(*error.args))
                outcome.set_exception(error)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
