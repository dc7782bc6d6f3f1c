"""One order for the writes to a region's two copies, and reads that show only what both have.

A write has its range to itself while it goes to both copies at once. A read goes to one copy, and
returns once no write that it may have seen is unfinished.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from softub._base import Timeout
from softub._core import Plan, opcodes
from softub.memory._pool._borrower import _batch
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._records._state import Replica

T = TypeVar("T")


class Order(ABC):
    """Offsets are the region's. Except for `run`, the caller keeps the stripes from moving."""

    def __init__(self, client: RegionClient) -> None:
        self.client = client
        # How many writes through this handle have ended.
        self.writes = 0

    def run(self, plan: Plan, indexes: Sequence[int], start: int, end: int) -> None:
        """Run the pieces for these stripes, in ascending order, of a plan that spans this range."""
        client = self.client
        first, last = client.stripes[indexes[0]], client.stripes[indexes[-1]]
        start, end = max(start, first.offset), min(end, last.offset + last.nbytes)
        client.enter(indexes)
        try:
            client.check_answering(indexes)
            if plan.opcode != opcodes.READ:
                self.write(indexes, start, end, lambda: _batch.write(client, plan, indexes))
                return
            while not self.confirm(indexes, start, end, _batch.read(client, plan, indexes)):
                client.check()
        finally:
            client.leave(indexes)

    @abstractmethod
    def write(
        self,
        indexes: Sequence[int],
        start: int,
        end: int,
        work: Callable[[], T],
        *,
        atomic: bool = False,
    ) -> T:
        """Do `work`, which changes every copy, in its turn. If it raises, they are made alike."""

    @abstractmethod
    def confirm(
        self, indexes: Sequence[int], start: int, end: int, sources: Mapping[int, Replica]
    ) -> bool:
        """Whether what was just read from `sources` will stay. If not, it must be read again."""


class LocalOrder(Order):
    """That of a region with no name, which has one handle and ends with its process."""

    def __init__(self, client: RegionClient) -> None:
        super().__init__(client)
        self._lock = threading.Lock()
        self._released = threading.Condition(self._lock)
        self._held: dict[object, tuple[int, int]] = {}
        # By stripe, a range that holds every write that has raised and not been settled.
        self._torn: dict[int, tuple[int, int]] = {}

    def write(
        self,
        indexes: Sequence[int],
        start: int,
        end: int,
        work: Callable[[], T],
        *,
        atomic: bool = False,
    ) -> T:
        key, finished = object(), False
        try:
            for index, torn in self._acquire(key, indexes, start, end).items():
                _batch.resync(self.client, index, *torn)
            result = work()
            finished = True
            return result
        finally:
            with self._lock:
                self.writes += 1
                if (held := self._held.pop(key, None)) and not finished:
                    self._tear(indexes, *held)
                self._released.notify_all()

    def confirm(
        self, indexes: Sequence[int], start: int, end: int, sources: Mapping[int, Replica]
    ) -> bool:
        with self._lock:
            torn = (each for index, each in self._torn.items() if index in indexes)
            if not any(a < end and start < b for a, b in (*self._held.values(), *torn)):
                return True
        self.write(indexes, start, end, lambda: None)
        stripes = self.client.stripes
        return all(next(iter(stripes[i].copies)) == source for i, source in sources.items())

    def settle(self, index: int) -> None:
        """Make a stripe's copies alike, before one of them moves."""
        if torn := self._torn.get(index):
            self.write([index], *torn, lambda: None)

    def _acquire(
        self, key: object, indexes: Sequence[int], start: int, end: int
    ) -> dict[int, tuple[int, int]]:
        """Hold the range, and the torn ones that overlap it, which it returns."""
        with self._lock:
            while self._held or self._torn:
                torn = {i: r for i, r in self._torn.items() if r[0] < end and start < r[1]}
                torn = {index: torn[index] for index in torn.keys() & indexes}
                low = min([start, *(a for a, _ in torn.values())])
                high = max([end, *(b for _, b in torn.values())])
                if not any(a < high and low < b for a, b in self._held.values()):
                    self._held[key] = low, high
                    return {index: self._torn.pop(index) for index in torn}
                if not self._released.wait(
                    min(self.client.patience.seconds, threading.TIMEOUT_MAX)
                ):
                    label = self.client.record.label
                    raise Timeout(f"region {label!r}: another thread's write has not finished")
            self._held[key] = start, end
            return {}

    def _tear(self, indexes: Sequence[int], start: int, end: int) -> None:
        for index in indexes:
            stripe = self.client.stripes[index]
            low, high = self._torn.get(index, (start, end))
            low, high = min(low, start), max(high, end)
            self._torn[index] = max(low, stripe.offset), min(high, stripe.offset + stripe.nbytes)
