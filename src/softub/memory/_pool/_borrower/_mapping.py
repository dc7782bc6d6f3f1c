"""A region's windows, which follow its stripes when they move."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from softub._base import AccessDenied, Error
from softub._core import CannotHoldStores, Claim, Extent, PageCounts, Window
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import PAGE

# The seconds for which a mover and a program's synchronising call each wait for the other.
_SAFEPOINT_TIMEOUT = 2.0


class Mappings:
    def __init__(self, client: RegionClient, touches: PageCounts) -> None:
        self.client = client
        self.touches = touches
        self.windows: set[RegionWindow] = set()
        self.writers: WeakValueDictionary[int, Claim] = WeakValueDictionary()
        self.safepoint = _Safepoint()
        client.on_failure = self._fail

    def open(
        self,
        make: Callable[..., "RegionWindow"],
        parts: Sequence[tuple[int, int, int]],
        offset: int,
        options: Mapping[str, Any],
    ) -> Window:
        if not parts:
            raise ValueError("a window has 1 byte or more")
        with self.client.using([index for index, _, _ in parts]):
            window = make(self, parts, offset, options)
            self.windows.add(window)
        if self.client.ended:
            window._fail(self.client.ended)
            self.client.check()
        return window

    def collect_counts(self, sample: bool) -> None:
        """Collect access counts. Only `sample` includes shared windows, where it costs faults."""
        for window in self.windows.copy():
            if sample or window.kind != "shared":
                window._flush_counts()

    def leave_dropped(self) -> None:
        for window in self.windows.copy():
            window._leave_dropped()

    def check_flushable(self) -> None:
        """It uses the region, so it must come before a stripe is paused."""
        claims = (reference() for reference in self.writers.valuerefs())
        if any(claim and not claim._is_intact() for claim in claims):
            raise Later("a lock or a hold on a shared window has been lost, and not yet released")

    @contextmanager
    def moving(self, index: int, direct: bool) -> Iterator[Callable[[], None]]:
        """Keep the windows off a stripe, and yield what points them at its new copies."""
        # One that has failed has nothing left to move.
        windows = [w for w in self.windows.copy() if index in w._parts and not w._has_failed()]
        if not direct and any(window.kind == "shared" for window in windows):
            raise Later(
                "a shared window cannot follow it off this host; close the window, or lend more on "
                "this host, and next time map it with kind='paged'"
            )
        with ExitStack() as stack:
            switches = []
            for window in windows:
                place = list(window._parts).index(index)
                try:
                    switch = stack.enter_context(window._moving(place))
                except CannotHoldStores:
                    stack.enter_context(self.safepoint.reached())
                    switch = stack.enter_context(window._moving(place, quiet=True))
                switches.append(switch)

            def follow() -> None:
                for window, switch in zip(windows, switches, strict=True):
                    switch(window._extent(index))

            yield follow

    def close(self) -> None:
        with ExitStack() as stack:
            for window in self.windows.copy():
                stack.callback(window.close)

    def _fail(self, error: Error) -> None:
        for window in self.windows.copy():
            window._fail(error)


class RegionWindow(Window):
    def __init__(
        self,
        mappings: Mappings,
        parts: Sequence[tuple[int, int, int]],
        offset: int,
        options: Mapping[str, Any],
    ) -> None:
        self._mappings = mappings
        self._client = mappings.client
        self._offset = offset
        # By stripe, the range of it that is mapped.
        self._parts = {index: (start, nbytes) for index, start, nbytes in parts}
        extents = [self._extent(index) for index in self._parts]
        super().__init__(self._client.rpc.device, extents, **options)

    def flush(self, offset: int = 0, nbytes: int | None = None) -> None:
        self._mappings.safepoint.arrive()
        super().flush(offset, nbytes)

    def invalidate(self, offset: int = 0, nbytes: int | None = None) -> None:
        self._mappings.safepoint.arrive()
        super().invalidate(offset, nbytes)

    def close(self) -> None:
        if not self._finalizer.alive or self._device._native.inherited:
            return
        self._mappings.safepoint.arrive()
        with self._client.using(list(self._parts)):
            self._close()

    def _close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._mappings.windows.discard, self)
            stack.callback(super().close)
            if not (self._reported or self._imposed):
                self._forfeit(self._provisional)
                self._write_back(0, self.size)
                self._flush_counts()

    def _has_failed(self) -> bool:
        return bool(self._imposed or self._native.failure())

    def _raise_if_failed(self) -> None:
        try:
            super()._raise_if_failed()
        except AccessDenied:
            raise self._client.expire() from None

    def _extent(self, index: int) -> Extent:
        return Extent(tuple(self._client.stripes[index].copies.values()), *self._parts[index])

    def _leave_dropped(self) -> None:
        """Stop using the copies that the region has stopped using."""

    def _flush_counts(self) -> None:
        with suppress(Error):
            for page, count in enumerate(self._touches(), self._offset // PAGE):
                if count:
                    self._mappings.touches.add(page, count)


class _Safepoint:
    """Without userfaultfd, a shared window can move only while the program waits in a call."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._wanted = False
        self._waiting = 0
        self._movers = 0

    def arrive(self) -> None:
        """Called by the program, which blocks here if a move is waiting or under way."""
        if not (self._wanted or self._movers):
            return
        with self._changed:
            self._waiting += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self._wanted, _SAFEPOINT_TIMEOUT)
                self._wanted = False
                self._changed.wait_for(lambda: not self._movers)
            finally:
                self._waiting -= 1

    @contextmanager
    def reached(self) -> Iterator[None]:
        with self._changed:
            self._wanted = True
            if not self._changed.wait_for(lambda: self._waiting, _SAFEPOINT_TIMEOUT):
                raise Later(
                    "a shared window without userfaultfd moves only during its flush or invalidate"
                )
            self._wanted = False
            self._movers += 1
        try:
            yield
        finally:
            with self._changed:
                self._movers -= 1
                self._changed.notify_all()
