"""Windows: remote memory at local addresses."""

import bisect
import mmap
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    Loss,
    RequestFailed,
    Resource,
    Unsupported,
    public,
)
from softub._core import _native, _opcodes
from softub._core._completion import _STATUSES, Completion, _explain
from softub._core._executor import take_error
from softub._core._remote import RemoteSegment
from softub._core._window._ending import Ending
from softub._core._window._opening import Coherence, Extent, Kind, open_native
from softub._core._window._rights import Change, OwnedRange, Right, Rights
from softub._core._window._uncached import Uncached, UncachedWindow

if TYPE_CHECKING:
    from softub._core._device import Device
    from softub._core._window._ownership import Ownership


_UNSUPPORTED = _STATUSES.index("rem_unsupported_req")


class _NoDirectory(Unsupported):
    """The Home is of softub 0.1."""


@public("softub.memory")
class Window(Resource):
    """Another device's memory, to load from and store to. Get one from `RemoteSegment.map`.

    A load or store cannot raise. It waits for a silent Home, and gets SIGBUS if the memory is gone.
    """

    # Whether the arrays of a closed one can be stored to.
    _outlives_writable = True

    def __init__(
        self,
        device: "Device",
        extents: Sequence[Extent],
        *,
        max_resident: int | None = None,
        coherence: Coherence = "always",
        kind: Kind | None = None,
        strict: bool = False,
    ) -> None:
        device._native.check_open()
        self._device = device
        self._extents = list(extents)
        self._writable = all("w" in copy.access for each in extents for copy in each.copies)
        self._strict = bool(strict)
        self._starts = [0, *accumulate(operator.index(each.nbytes) for each in self._extents)]
        self._rights = Rights()
        self._rights_lock = threading.RLock()
        # The pages that an explicit window pins for each claim.
        self._pins: dict[OwnedRange, _native.HeldPages] = {}
        # Claims to write whose stores count only if `_give_up` ends them, and who made each.
        self._provisional: dict[OwnedRange, weakref.ref[Ownership]] = {}
        # The thread that is moving each extent.
        self._movers: dict[int, int] = {}
        self._moved = threading.Condition()
        self._imposed: BaseException | None = None
        opening = partial(
            open_native,
            device,
            self._extents,
            writable=self._writable,
            max_resident=max_resident,
            kind=kind,
            strict=self._strict,
        )
        try:
            self._open(*opening(coherence=coherence))
        except _NoDirectory:
            self._open(*opening(coherence="never"))
        device._close_first.add(self)

    def _open(self, native: _native.Window, kind: Kind, reason: str) -> None:
        self._native, self._kind, self._reason = native, kind, reason
        self._cache = native if isinstance(native, _native.CachedWindow) else None
        name = f"a window on {self._extents[0].copies[0]._peer}"
        self._ending = Ending(self._device, native, name, self.size)
        self._ending.stays_writable = self._writable and self._outlives_writable
        self._finalizer = weakref.finalize(self, self._ending.abandon)
        try:
            with self._synchronising(0, self.size):
                pass
        except BaseException:
            self._finalizer()
            raise

    @property
    def buffer(self) -> memoryview:
        """The memory, as bytes. A view goes on showing it even after `close`."""
        self._check_mapped()
        return memoryview(self._native.view(self._ending.viewed(self), self._writable))

    @property
    def size(self) -> int:
        return self._starts[-1]

    @property
    def address(self) -> int:
        """Where `buffer` starts, for C code. It is valid while this or a view of it is kept."""
        self._check_mapped()
        return self._native.address

    @property
    def kind(self) -> Kind:
        """The Home's own pages, a cache that faults fill, or one that calls fill.

        A shared window is paged for as long as some other window on that memory is a cache.
        """
        native = self._native
        is_shared = isinstance(native, _native.CoherentWindow) and native.is_shared()
        return "shared" if is_shared else self._kind

    @property
    def coherent(self) -> bool:
        """Whether it sees one memory with other coherent windows and with requests, unflushed."""
        return self._cache is None

    @property
    def reason(self) -> str:
        """Why it is of that kind."""
        if self.kind == "shared":
            return "same host and user; these are the Home's own pages"
        return self._reason

    @property
    def uncached(self) -> Uncached:
        """Loads, stores and atomics that go to the Home, in order with this node's cached ones."""
        return UncachedWindow(self)

    def flush(self, offset: int = 0, nbytes: int | None = None) -> None:
        """Send the Home this node's stores. It writes the bytes that changed, and no others."""
        offset, nbytes = self._range("flush", offset, nbytes)
        with self._synchronising(offset, nbytes):
            self._write_back(offset, nbytes)

    def invalidate(self, offset: int = 0, nbytes: int | None = None) -> None:
        """Make later loads see what the Home's memory holds. This node's stores are kept."""
        offset, nbytes = self._range("invalidate", offset, nbytes)
        with self._synchronising(offset, nbytes):
            self._refresh(offset, nbytes)

    def prefetch(self, offset: int = 0, nbytes: int | None = None, *, write: bool = False) -> None:
        """Fetch what is not here yet, so that loads do not fault. With `write`, nor do stores."""
        offset, nbytes = self._range("prefetch", offset, nbytes)
        if write:
            self._check_writable("prefetch for writing")
        elif self._device._native.inherited:
            part = self.buffer[offset : offset + nbytes]
            bytes(part[:: mmap.PAGESIZE]), bytes(part[-1:])
            return
        with self._synchronising(offset, nbytes):
            # A page that is here could be touched without a strict window noticing.
            parts = [(offset, nbytes, True)]
            if self._strict:
                parts = self._rights.owned(offset, offset + nbytes)
            for start, size, may_write in parts:
                self._native.prefetch(start, size, bool(write) and may_write)

    @contextmanager
    def own(self, right: Right, offset: int = 0, nbytes: int | None = None) -> Iterator[None]:
        """Give this node `right` to a range for the length of a `with` block.

        Gaining a right makes loads see the Home's bytes, and losing the right to write flushes.
        No other node is asked or told: `RemoteSegment.share` is for that.
        """
        if right not in ("none", "read", "write"):
            raise ValueError(f"right must be one of none, read, write, got {right!r}")
        offset, nbytes = self._range("own", offset, nbytes)
        if right == "write":
            self._check_writable("own for writing")
        claim = OwnedRange(offset, offset + nbytes, right)
        with ExitStack() as stack:
            stack.push(lambda kind, error, traceback: self._give_up(claim, error))
            self._take(claim)
            yield

    def counters(self) -> dict[str, int]:
        """Totals since it was mapped, and the bytes that it holds. All are 0 if it is shared."""
        self._check_open()
        return self._native.counters()

    def close(self) -> None:
        """Flush it, and let go of the memory.

        It raises if stores have missed the Home, and no call has said so yet.
        """
        if not self._finalizer.alive or self._device._native.inherited:
            return
        # First, so that Ctrl-C leaves it open, with its stores.
        if not (self._cache or self._imposed):
            self._native.flush(0, self.size)
        with ExitStack() as stack:
            stack.callback(self._ending.let_go)
            stack.callback(self._finalizer.detach)
            if self._cache and not self._ending.is_reported:
                self._forfeit(self._provisional)
                try:
                    self._write_back(0, self.size)
                except KeyboardInterrupt:
                    stack.pop_all()
                    raise
                self._raise_if_wrong()
        # A Home that leaves first is no mistake.
        if self._native.has_lost_stores() and not self._ending.is_reported:
            self._raise_if_failed()

    def _report_closing(self, error: Error) -> None:
        if self._native.has_lost_stores():
            self._ending.report(error)

    @contextmanager
    def _moving(self, index: int) -> Iterator[Callable[[Extent], None]]:
        """Leave an extent's memory unchanged while the caller copies it elsewhere.

        Stores go to the extent that is given to the yielded function, or to the old one if none is.
        A coherent window needs a `Follower` instead.
        """
        cache = self._cache
        assert cache
        offset, nbytes = self._starts[index], self._extents[index].nbytes

        def switch(extent: Extent) -> None:
            cache.end_move(index, extent.checked(self._device))
            self._extents[index] = extent
            self._raise_if_failed()

        self._check_open()
        with self._moved:
            self._moved.wait_for(lambda: self._is_not_moving(offset, nbytes))
            self._movers[index] = threading.get_ident()
        try:
            cache.begin_move(index)
            self._raise_if_failed()
            yield switch
        finally:
            cache.end_move(index, None)
            with self._moved:
                del self._movers[index]
                self._moved.notify_all()

    def _touches(self, sample_shared: bool = False) -> list[int]:
        """For each MiB, the pages that were fetched or written back since the last call.

        With `sample_shared`, also the shared pages that were used, which must then be mapped again.
        """
        self._check_open()
        return self._native.take_touches(sample_shared)

    def _lost(self) -> list[RemoteSegment]:
        """The replicas that have failed, and may have missed stores."""
        places = self._cache.lost() if self._cache else []
        return [self._extents[place // 2].copies[place % 2] for place in places]

    def _was_barred(self) -> bool:
        """Whether it has failed because the Home refused its stores, after a lock was lost."""
        failure = self._native.failure()
        return isinstance(failure, tuple) and failure[1] == Loss.BARRED

    def _fail(self, error: BaseException) -> None:
        """Let go of the memory, and have synchronising calls raise `error`."""
        self._imposed = self._imposed or error
        self._native.explain_closing(str(self._imposed))
        self._native.close()

    def _take(self, claim: OwnedRange) -> None:
        """Even if it raises, `_give_up` or `_forfeit` must follow."""
        offset, nbytes = claim.start, claim.end - claim.start
        with self._rights_lock, self._synchronising(offset, nbytes):
            self._apply(self._rights.begin(claim))
            if self._cache and self._kind == "explicit" and claim.right != "none":
                self._pins[claim] = self._cache.pin(offset, nbytes, claim.right == "write")

    def _give_up(self, claim: OwnedRange, error: BaseException | None = None) -> None:
        if self._device._native.inherited:
            return
        offset, nbytes = claim.start, claim.end - claim.start
        self._unpin(claim)
        with self._rights_lock:
            changes = self._rights.end(claim)
            # A failure that is already propagating from the block is not raised twice.
            if (
                changes
                and self._finalizer.alive
                and not (error is not None and self._ending.is_reported)
            ):
                with self._synchronising(offset, nbytes):
                    # Flush even if other threads' blocks keep a right to the range.
                    if claim.right == "write" and any(each.new != "none" for each in changes):
                        self._write_back(offset, nbytes)
                    self._apply(changes)
        self._provisional.pop(claim, None)

    def _forfeit(self, claims: Iterable[OwnedRange]) -> None:
        """End claims, and undo the unflushed stores of those that are provisional.

        The collector may call it on any thread, so it sends nothing and takes no Python lock.
        """
        if self._device._native.inherited:
            return
        for claim in list(claims):
            if self._cache and claim in self._provisional:
                self._cache.revert(claim.start, claim.end - claim.start)
            self._unpin(claim)
            self._rights.end(claim)
            self._provisional.pop(claim, None)

    def _unpin(self, claim: OwnedRange) -> None:
        if pin := self._pins.pop(claim, None):
            pin.release()

    def _apply(self, changes: list[Change]) -> None:
        cache = self._cache
        if cache:
            cache.set_rights(self._rights.owned(0, self.size))
        for offset, nbytes, old, new in changes:
            if new == "none" or (old, new) == ("write", "read"):
                self._write_back(offset, nbytes)
            if new == "none":
                self._native.evict(offset, nbytes)
            elif old == "none":
                # Hardware has nothing cached there. This may have read ahead, or been used anyway.
                self._refresh(offset, nbytes)

    def _refresh(self, offset: int, nbytes: int) -> None:
        # Other nodes may have followed a move already, and published at its new place.
        self._await_moves(offset, nbytes)
        self._native.invalidate(offset, nbytes)

    def _write_back(self, offset: int, nbytes: int) -> None:
        # A move holds stores back, but not those from before it began, which it flushes itself.
        self._await_moves(offset, nbytes)
        self._native.flush(offset, nbytes)

    def _await_moves(self, offset: int, nbytes: int) -> None:
        with self._moved:
            self._moved.wait_for(lambda: self._is_not_moving(offset, nbytes))

    def _is_not_moving(self, offset: int, nbytes: int) -> bool:
        first = bisect.bisect_right(self._starts, offset) - 1
        return not any(
            mover != threading.get_ident()
            and first <= index
            and self._starts[index] < offset + nbytes
            for index, mover in self._movers.items()
        )

    @contextmanager
    def _synchronising(self, offset: int, nbytes: int) -> Iterator[None]:
        self._check_open()
        mark = self._native.mark()
        yield
        self._native.confirm(offset, nbytes, mark)
        self._check_open()
        try:
            self._raise_if_wrong()
        except BaseException:
            self._ending.is_reported = bool(self._imposed or self._native.failure())
            raise

    def _raise_if_wrong(self) -> None:
        self._raise_if_failed()
        if not (violation := self._cache and self._cache.take_trespass()):
            return
        offset, writing = violation
        what = f"a {'store to' if writing else 'load from'} the window"
        into_page = (self._native.address + offset) % mmap.PAGESIZE
        end = min(offset - into_page + mmap.PAGESIZE, self.size)
        raise AccessDenied(
            f"{what}, between offsets {offset:,} and {end:,}, came without the right to "
            f"{'write' if writing else 'read'}; put it in a `with window.own(...)` block"
        )

    def _raise_if_failed(self) -> None:
        if self._imposed is not None:
            raise self._imposed.with_traceback(None)
        failure = self._native.failure()
        if failure is None:
            return
        self._device._native.check_open()
        if isinstance(failure, str):
            raise RequestFailed(f"the window has failed: {failure}; map it again")
        status, loss, writing, index, copy, offset, nbytes = failure
        extent = self._extents[index]
        offset += extent.offset - self._starts[index]
        if status == _UNSUPPORTED and not self._cache:
            raise _NoDirectory(f"{extent.copies[copy]._peer} cannot keep a window coherent")
        completion = Completion(_opcode=_opcodes.WRITE if writing else _opcodes.READ)
        _explain(completion, status, loss, extent.copies[copy], offset, nbytes)
        cause = take_error(completion)
        raise type(cause)(f"the window has failed, and must be mapped again: {cause}")

    def _range(self, action: str, offset: int, nbytes: int | None) -> tuple[int, int]:
        offset = operator.index(offset)
        nbytes = max(self.size - offset, 0) if nbytes is None else operator.index(nbytes)
        if not 0 <= offset <= offset + nbytes <= self.size:
            raise ValueError(
                f"cannot {action} {nbytes:,} bytes at offset {offset:,}: "
                f"the window has {self.size:,}"
            )
        return offset, nbytes

    def _check_open(self) -> None:
        self._device._native.check_open()
        if not self._finalizer.alive:
            raise Closed("the window is closed")

    def _check_mapped(self) -> None:
        """A forked child has the addresses, and no other use of the window."""
        if not (self._device._native.inherited and self._finalizer.alive):
            self._check_open()

    def _check_writable(self, action: str) -> None:
        if not self._writable:
            raise AccessDenied(
                f"{action}: the window's ticket is read-only; ask the Home for one with 'w'"
            )

    def __repr__(self) -> str:
        return (
            f"<Window of {self.size:,} bytes, {self.kind if self._finalizer.alive else 'closed'}>"
        )
