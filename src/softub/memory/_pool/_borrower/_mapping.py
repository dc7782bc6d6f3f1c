"""A region's windows, which follow its stripes when they move."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from softub._base import AccessDenied, Error
from softub._core import Claim, Extent, PageCounts, Window
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._borrower._heirs import Heirs
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import PAGE


class Mappings:
    def __init__(self, client: RegionClient, touches: PageCounts) -> None:
        self.client = client
        self.touches = touches
        self.windows: set[RegionWindow] = set()
        self.heirs = Heirs(client)
        # Those whose program has kept a pause from being answered. See `Pause`.
        self.too_busy: WeakSet[RegionWindow] = WeakSet()
        self.writers: WeakValueDictionary[int, Claim] = WeakValueDictionary()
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
            window._flush_counts(sample)

    def leave_dropped(self) -> None:
        for window in self.windows.copy():
            window._leave_dropped()
        self.heirs.follow_drops()

    def check_flushable(self) -> None:
        """It uses the region, so it must come before a stripe is paused."""
        claims = (reference() for reference in self.writers.valuerefs())
        if any(claim and not claim._is_intact() for claim in claims):
            raise Later("a lock or a hold on a shared window has been lost, and not yet released")

    def on_stripe(self, index: int, *, coherent: bool) -> list["RegionWindow"]:
        """Without those that have failed, which have nothing left to move."""
        found = (w for w in self.windows.copy() if index in w._parts and w.coherent == coherent)
        return [window for window in found if not window._has_failed()]

    @contextmanager
    def moving(self, index: int) -> Iterator[Callable[[], None]]:
        """Keep the windows that are not coherent off a stripe, and yield what points them at it."""
        windows = self.on_stripe(index, coherent=False)
        with ExitStack() as stack:
            switches = [stack.enter_context(each._moving(each._place(index))) for each in windows]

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
    # A move does not wait for a closed one, and would leave its stores behind.
    _outlives_writable = False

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
        self._native.explain_refusal(f"refuses it: {self._client.expiry()}")
        self._mapped = mappings.heirs.add(self, options["max_resident"])

    def close(self) -> None:
        if not self._finalizer.alive or self._device._native.inherited:
            return
        with self._client.using(list(self._parts)):
            self._close()

    def _close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._mappings.windows.discard, self)
            stack.callback(super().close)
            stack.callback(self._mappings.heirs.follow_drops)
            if not (self._ending.is_reported or self._imposed):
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

    def _place(self, index: int) -> int:
        """Which of its extents a stripe is."""
        return list(self._parts).index(index)

    def _extent(self, index: int) -> Extent:
        return Extent(tuple(self._client.stripes[index].copies.values()), *self._parts[index])

    def _leave_dropped(self) -> None:
        """Stop using the copies that the region has stopped using."""

    def _flush_counts(self, sample: bool = False) -> None:
        with suppress(Error):
            for page, count in enumerate(self._touches(sample), self._offset // PAGE):
                if count:
                    self._mappings.touches.add(page, count)
