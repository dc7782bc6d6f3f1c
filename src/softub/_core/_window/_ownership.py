"""A window whose ranges have one writer or many readers, across all nodes."""

import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import ClassVar, Literal, Protocol

from softub._base import Closed, LockLost, Resource, public
from softub._core._waiting import Wait
from softub._core._window import _rights
from softub._core._window._claim import Claim, ThreadClaim
from softub._core._window._claim_queue import ClaimQueue, Range
from softub._core._window._opening import Kind
from softub._core._window._table import Memory
from softub._core._window._window import Window

Right = Literal["read", "write"]

_MAX_RANGES = 32


class Mappable(Memory, Protocol):
    @property
    def _map(self) -> Callable[..., Window]: ...


@public("softub.memory")
class Ownership(Claim):
    """A Claim to ranges of a SharedWindow. Get one from its `own` or `own_all`."""

    def __init__(
        self, window: Window, queue: ClaimQueue, ranges: Sequence[Range], timeout: Wait
    ) -> None:
        super().__init__(queue, ranges, timeout)
        self._window = window
        # Where ranges overlap, the later right counts.
        self._rights = [
            _rights.OwnedRange(start, end, "write" if write else "read")
            for start, end, write in sorted(ranges, key=lambda each: each.write)
        ]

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
        window = self._window
        # Only a release makes sure that nobody else holds the range by then.
        self._finalizer = weakref.finalize(self, window._forfeit, self._rights)
        window._provisional |= {c: weakref.ref(self) for c in self._rights if c.right == "write"}
        try:
            for each in self._rights:
                # Even if another thread here owns it, since that thread's lease may have expired.
                window.invalidate(each.start, each.end - each.start)
                window._take(each)
        except BaseException:
            self._forfeit()
            raise

    def _give_up(self, *, publish: bool) -> None:
        window = self._window
        try:
            for each in reversed(self._rights) if publish else ():
                if each.right == "write" and window._cache and each not in window._provisional:
                    raise Closed(
                        "the window was closed under this hold, which dropped its unflushed "
                        "stores; release first, or close the SharedWindow itself"
                    )
                window._give_up(each)
        finally:
            self._forfeit()

    def _is_obstructed(self) -> bool:
        window = self._window
        for lost, reference in window._provisional.copy().items():
            if not any(lost.start < each.end and each.start < lost.end for each in self._rights):
                continue
            if (holder := reference()) is None or holder._ended:
                window._forfeit([lost])  # Ctrl-C interrupted its release
            elif window._cache:
                # The two have one cache, in which their stores could not be told apart.
                return True
        return False

    def _forfeit(self) -> None:
        self._window._forfeit(self._rights)
        self._finalizer.detach()


@public("softub.memory")
class SharedWindow(Resource):
    """Memory that nodes take turns in. Get one from `RemoteSegment.share`.

    The last `RESERVED` bytes, which start as zeros, hold the queue of claims. `lease` is as for a
    Lock, and the other options are those of `map`.
    """

    RESERVED: ClassVar[int] = 16384

    def __init__(
        self,
        memory: Mappable,
        *,
        lease: float | None = None,
        max_resident: int | None = None,
        kind: Kind | None = None,
        strict: bool = False,
    ) -> None:
        size = (memory.size - self.RESERVED) // 8 * 8
        if size <= 0:
            raise ValueError(
                f"cannot share {memory.size:,} bytes, since the last {self.RESERVED:,} hold the "
                "queue of claims; allocate SharedWindow.RESERVED more than the data needs"
            )
        self._queue = ClaimQueue("SharedWindow", memory, size, self.RESERVED, lease, span=size)
        # A coherent cache could not undo the stores of a claim that is lost.
        self._map = partial(
            memory._map, 0, size, "shared", max_resident=max_resident, kind=kind, strict=strict
        )
        self._window = self._map()
        self._mapping = threading.Lock()
        self._thread_claim = ThreadClaim()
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
        timeout: Wait = ...,
    ) -> Ownership:
        """Queue for a range. `with` waits until no other claim conflicts, and shows its bytes.

        Loads in the block see what earlier writers stored, and its end publishes its own stores.
        """
        return self.own_all([(right, offset, nbytes)], timeout=timeout)

    def own_all(
        self,
        ranges: Iterable[tuple[Right, int, int | None]],
        *,
        timeout: Wait = ...,
    ) -> Ownership:
        """As `own`, for several `(right, offset, nbytes)` at once and in any order."""
        if self._closed:
            raise Closed("the shared window is closed")
        wanted = [self._range(*each) for each in islice(ranges, _MAX_RANGES + 1)]
        if not 1 <= len(wanted) <= _MAX_RANGES:
            got = "more" if wanted else "none"
            raise ValueError(f"a claim has from 1 to {_MAX_RANGES} ranges, got {got}")
        with self._mapping:
            if self._window._was_barred():
                with suppress(LockLost):
                    self._window.close()
                self._window = self._map()
        claim = Ownership(self._window, self._queue, wanted, timeout)
        self._claims.add(claim)
        self._thread_claim.begin(claim, "ask for all the ranges together with own_all()")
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
