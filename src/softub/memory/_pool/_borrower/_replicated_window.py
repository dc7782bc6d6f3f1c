"""A window on two copies, whose flushes take their turn among the region's writes."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from softub._base import AccessDenied, Error, PathUnavailable, PeerLost
from softub._core import Extent, RemoteSegment
from softub.memory._pool._borrower import _batch
from softub.memory._pool._borrower._mapping import Mappings, RegionWindow
from softub.memory._pool._borrower._ordering import Order
from softub.memory._pool._borrower._shared_order import SharedOrder
from softub.memory._pool._records._state import PAGE, Replica


class ReplicatedWindow(RegionWindow):
    """An eviction happens in a page fault, which cannot wait for a turn.

    So the next flush makes the copies alike where it may have raced with another write, and if the
    process dies first, the lenders do.
    """

    def __init__(
        self,
        order: Order,
        mappings: Mappings,
        parts: Sequence[tuple[int, int, int]],
        offset: int,
        options: Mapping[str, Any],
    ) -> None:
        # A second copy may be missing now, but a coherent window could not take it up later.
        if options["kind"] == "shared" or (
            options["coherence"] == "always"
            and not options["strict"]
            and options["kind"] in (None, "paged")
        ):
            raise PathUnavailable(
                f"map of region {order.client.record.label!r}: a window on two copies is a cache, "
                "and cannot be coherent or shared; allocate with copies=1, use share(), or pass "
                "coherent=False and no kind, and call flush() and invalidate()"
            )
        self._order = order
        self._lock = threading.RLock()
        # By stripe, the copies that the window was given.
        self._given: dict[int, dict[Replica, RemoteSegment]] = {}
        # The thread that keeps every stripe from moving, while it opens or closes the window.
        self._user: int | None = threading.get_ident()
        # The region's pages in which it may have evicted stores since they were flushed.
        self._evicted: set[int] = set()
        self._bytes_evicted = 0
        # What `order.writes` is unless others have written through this handle.
        self._writes = order.writes
        self._evicts = options["max_resident"] is not None and "w" in order.client.access
        super().__init__(mappings, parts, offset, {**options, "coherence": "never"})
        try:
            self._confirm(0, self.size)
            self._announce_evictions(list(self._parts))
        except BaseException:
            self._finalizer()
            raise
        self._user = None

    def prefetch(self, offset: int = 0, nbytes: int | None = None, *, write: bool = False) -> None:
        offset, nbytes = self._range("prefetch", offset, nbytes)
        self._check_open()
        self._confirm(offset, nbytes)
        super().prefetch(offset, nbytes, write=write)

    def _close(self) -> None:
        self._user = threading.get_ident()
        with ExitStack() as stack:
            stack.callback(super()._close)
            if not (self._ending.is_reported or self._imposed):
                self._forfeit(self._provisional)
                self._write_back(0, self.size)
                self._drop_lost(list(self._parts))
            is_settled = not self._has_failed()
        if is_settled and self._evicts and isinstance(self._order, SharedOrder):
            self._order.end_evictions(self)

    def _refresh(self, offset: int, nbytes: int) -> None:
        self._confirm(offset, nbytes)
        super()._refresh(offset, nbytes)

    def _confirm(self, offset: int, nbytes: int) -> None:
        """Wait for the writes under way in a range, and leave any copy that has been dropped."""
        start, indexes = self._offset + offset, self._indexes(offset, nbytes)
        with self._failing_with_the_region(), self._using(indexes):
            while not (
                self._has_failed() or self._order.confirm(indexes, start, start + nbytes, {})
            ):
                pass
            self._follow_drops(indexes)

    def _write_back(self, offset: int, nbytes: int) -> None:
        if not (self._cache and self._writable) or self._has_failed():
            return
        self._await_moves(offset, nbytes)
        first, length = self._cache.unflushed(offset, nbytes)
        if self._evicts:
            self._flush_counts()
        start = self._offset + offset
        pages = range(start // PAGE, -(-(start + nbytes) // PAGE))
        with self._lock:
            evicted = sorted(page for page in self._evicted if page in pages)
        if evicted:
            first, length = offset, nbytes
        if length:
            indexes = self._indexes(first, length)
            with self._failing_with_the_region(), self._using(indexes):
                flush = partial(self._flush, first, length, evicted)
                self._in_turn(indexes, first, length, flush)

    def _flush(self, offset: int, nbytes: int, evicted: list[int]) -> None:
        super()._write_back(offset, nbytes)
        self._raise_if_failed()
        order, start = self._order, self._offset + offset
        is_contested = order.writes != self._writes or (
            isinstance(order, SharedOrder) and order.has_other_writers()
        )
        for page in evicted:
            whole = max(page * PAGE, self._offset), min((page + 1) * PAGE, self._offset + self.size)
            part = max(whole[0], start), min(whole[1], start + nbytes)
            if part == whole:
                with self._lock:
                    self._evicted.discard(page)
            if is_contested:
                for index in self._indexes(part[0] - self._offset, part[1] - part[0]):
                    _batch.resync(self._client, index, *part)

    def _in_turn(
        self, indexes: list[int], offset: int, nbytes: int, flush: Callable[[], None]
    ) -> None:
        def work() -> None:
            self._follow_drops(indexes)
            flush()
            # Until the directory knows, others might read a copy that has missed these stores.
            self._drop_lost(indexes)

        start = self._offset + offset
        self._order.write(indexes, start, start + nbytes, work)
        with self._lock:
            self._writes += 1

    @contextmanager
    def _moving(self, index: int) -> Iterator[Callable[[Extent], None]]:
        stripes, switches = [list(self._parts)[index]], []
        with ExitStack() as stack:
            moving = super()._moving(index)

            def begin() -> None:
                switches.append(stack.enter_context(moving))

            def switch(extent: Extent) -> None:
                self._announce_evictions(stripes)
                with self._lock:
                    switches[0](extent)

            if self._writable:
                self._client.drop_lost_lenders(stripes[0])
                self._in_turn(stripes, self._starts[index], self._extents[index].nbytes, begin)
            else:
                begin()
            yield switch

    @contextmanager
    def _synchronising(self, offset: int, nbytes: int) -> Iterator[None]:
        with super()._synchronising(offset, nbytes):
            yield
        if indexes := self._with_losses(list(self._parts)):
            with self._using(indexes):
                self._drop_lost(indexes)

    @contextmanager
    def _failing_with_the_region(self) -> Iterator[None]:
        """Leave it to `_synchronising` to report that the window or its bytes are lost."""
        try:
            yield
        except Error as error:
            if isinstance(error, PeerLost) and not self._has_failed():
                self._imposed = error
            if not self._has_failed():
                raise

    def _touches(self, sample_shared: bool = False) -> list[int]:
        if not (self._evicts and self._cache):
            return super()._touches()
        with self._lock:
            before = self._cache.counters()["bytes_evicted"]
            touches = super()._touches()
            if self._cache.counters()["bytes_evicted"] != self._bytes_evicted:
                self._evicted.update(p for p, n in enumerate(touches, self._offset // PAGE) if n)
            self._bytes_evicted = before
            return touches

    def _announce_evictions(self, indexes: list[int]) -> None:
        if self._evicts and isinstance(self._order, SharedOrder):
            self._order.announce_evictions(self, indexes)

    def _indexes(self, offset: int, nbytes: int) -> list[int]:
        """The stripes that a range of the window crosses."""
        bounds = zip(self._parts, self._starts, self._starts[1:], strict=False)
        return [index for index, start, end in bounds if start < offset + nbytes and offset < end]

    def _using(self, indexes: list[int]) -> AbstractContextManager[None]:
        return nullcontext() if self._user == threading.get_ident() else self._client.using(indexes)

    def _extent(self, index: int) -> Extent:
        self._given[index] = self._client.stripes[index].copies
        return Extent(tuple(self._given[index].values()), *self._parts[index])

    def _leave_dropped(self) -> None:
        stripes = self._client.stripes
        for index in self._parts:
            if self._given[index] is not stripes[index].copies:
                with self._using([index]):
                    self._follow_drops([index])

    def _follow_drops(self, indexes: list[int]) -> None:
        for index in indexes:
            if self._given[index] is self._client.stripes[index].copies or self._has_failed():
                continue
            with self._lock:
                # The copy that is left must not be one that has missed this window's stores.
                self._drop_lost([index])
                place, extent = self._place(index), self._extent(index)
                assert self._cache
                self._cache.end_move(place, extent.checked(self._device))
                self._extents[place] = extent

    def _with_losses(self, indexes: list[int]) -> list[int]:
        """The stripes with a copy that the window has dropped, and the region has not."""
        with self._lock:
            lost = set(self._lost())
        stripes = self._client.stripes
        return [i for i in indexes if lost.intersection(stripes[i].copies.values())] if lost else []

    def _drop_lost(self, indexes: list[int]) -> None:
        while losses := self._with_losses(indexes):
            with self._lock:
                lost, given = self._lost(), self._given[losses[0]]
            failed: dict[Replica, Error] = {}
            for replica in (replica for replica, copy in given.items() if copy in lost):
                failed[replica] = PeerLost("a window got no answer from it")
                # A lender that answers and refuses has ended the lease.
                if not self._client.directory.read().is_lost(replica.lender):
                    try:
                        given[replica].read(1)
                    except (AccessDenied, PeerLost) as error:
                        failed[replica] = error
            self._client.fail_over(losses[0], failed, given.keys() - failed.keys())
            indexes = losses[1:]
