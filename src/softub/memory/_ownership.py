"""A window whose ranges have one writer or many readers, across all nodes."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, Literal, Protocol

from softub._errors import Closed
from softub._resource import Resource
from softub._waiting import DEFAULT_WAIT
from softub.memory._claim import Claim, Latest
from softub.memory._queue import Queue, Range
from softub.memory._table import Memory
from softub.memory._window import Window

Right = Literal["read", "write"]

_MAX_RANGES = 32


class Mappable(Memory, Protocol):
    @property
    def map(self) -> Callable[..., Window]: ...


class Ownership(Claim):
    """A Claim to ranges of a SharedWindow. Get one from its `own` or `own_all`."""

    def __init__(
        self, window: Window, queue: Queue, ranges: Sequence[Range], timeout: float | None
    ) -> None:
        super().__init__(queue, ranges, timeout)
        self._window = window
        self._rights = ExitStack()

    @property
    def buffers(self) -> list[memoryview]:
        """The bytes of each range, read-only where it was owned for reading."""
        self._check_open()
        self._check_granted()
        whole = self._window.buffer
        return [(whole if r.write else whole.toreadonly())[r.start : r.end] for r in self._ranges]

    @property
    def buffer(self) -> memoryview:
        """Those of the first range."""
        return self.buffers[0]

    @property
    def abandoned(self) -> list[tuple[int, int]]:
        """The offset and size of each range that overlaps these, and whose writer died."""
        self._check_granted()
        return sorted({(dead.start, dead.end - dead.start) for dead in self._dead})

    def _gain(self) -> None:
        with ExitStack() as rights:
            # Where ranges overlap, the later right counts.
            for start, end, write in sorted(self._ranges, key=lambda each: each.write):
                # Even if another thread here has a right to it, which a stop may have outdated.
                self._window.invalidate(start, end - start)
                right: Right = "write" if write else "read"
                rights.enter_context(self._window.own(right, start, end - start))
            self._rights = rights.pop_all()

    def _give_up(self, *, publish: bool) -> None:
        with self._rights:
            for start, end, write in self._ranges:
                if write and not publish:
                    self._window._discard(start, end - start)


class SharedWindow(Resource):
    """Memory that nodes take turns in. Get one from `RemoteSegment.share`.

    The last `RESERVED` bytes, which start as zeros, hold the queue of claims. `lease` is as for a
    Lock, and the other options are those of `map`.
    """

    RESERVED: ClassVar[int] = 16384

    def __init__(self, memory: Mappable, *, lease: float | None = None, **options: Any) -> None:
        size = (memory.size - self.RESERVED) // 8 * 8
        if size <= 0:
            raise ValueError(
                f"cannot share {memory.size:,} bytes, since the last {self.RESERVED:,} hold the "
                "queue of claims; allocate SharedWindow.RESERVED more than the data needs"
            )
        self._queue = Queue("SharedWindow", memory, size, self.RESERVED, lease, span=size)
        self._window = memory.map(0, size, **options)
        self._latest = Latest()
        self._claims: weakref.WeakSet[Ownership] = weakref.WeakSet()
        self._closed = False

    @property
    def size(self) -> int:
        """The bytes that can be owned."""
        return self._queue.span

    @property
    def lease(self) -> float:
        return self._queue.table.lease

    @property
    def window(self) -> Window:
        return self._window

    def own(
        self,
        right: Right,
        offset: int = 0,
        nbytes: int | None = None,
        *,
        timeout: float | None = DEFAULT_WAIT,
    ) -> Ownership:
        """Queue for a range. `with` waits until no other claim conflicts, and shows its bytes.

        Loads in the block see what earlier writers stored, and its end publishes its own stores.
        """
        return self.own_all([(right, offset, nbytes)], timeout=timeout)

    def own_all(
        self,
        ranges: Iterable[tuple[Right, int, int | None]],
        *,
        timeout: float | None = DEFAULT_WAIT,
    ) -> Ownership:
        """As `own`, for several `(right, offset, nbytes)` at once and in any order."""
        if self._closed:
            raise Closed("the shared window is closed")
        wanted = [self._range(*each) for each in ranges]
        if not 1 <= len(wanted) <= _MAX_RANGES:
            raise ValueError(f"a claim has from 1 to {_MAX_RANGES} ranges, got {len(wanted)}")
        claim = Ownership(self._window, self._queue, wanted, timeout)
        self._claims.add(claim)
        self._latest.begin(claim, "ask for all the ranges together with own_all()")
        return claim

    def close(self) -> None:
        """Release its claims, and close its window."""
        self._closed = True
        with ExitStack() as stack:
            stack.callback(self._window.close)
            for claim in list(self._claims):
                stack.callback(claim.release)

    def _range(self, right: Right, offset: int, nbytes: int | None) -> Range:
        if right not in ("read", "write"):
            raise ValueError(
                f"right must be read or write, got {right!r}; a node has none outside its claims"
            )
        if right == "write":
            self._window._check_writable("own for writing")
        offset = operator.index(offset)
        nbytes = self.size - offset if nbytes is None else operator.index(nbytes)
        if not 0 <= offset < offset + nbytes <= self.size:
            raise ValueError(
                f"cannot own {nbytes:,} bytes at offset {offset:,}: a range has 1 or more of the "
                f"{self.size:,} that are shared"
            )
        return Range(offset, offset + nbytes, right == "write")

    def __repr__(self) -> str:
        return f"<SharedWindow of {self.size:,} bytes, {self._window.kind}>"
