"""A region's windows, which follow its stripes when they move."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from softub._base import AccessDenied, Error, PathUnavailable, PeerLost
from softub._core import CannotHoldStores, Claim, Extent, PageCounts, RemoteSegment, Window
from softub.memory._pool._client import RegionClient
from softub.memory._pool._errors import Later
from softub.memory._pool._state import PAGE, Replica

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
        self, parts: Sequence[tuple[int, int, int]], offset: int, options: Mapping[str, Any]
    ) -> Window:
        if not parts:
            raise ValueError("a window has 1 byte or more")
        with self.client.using([index for index, _, _ in parts]):
            window = RegionWindow(self, parts, offset, options)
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

    def given(self, index: int) -> set[Replica]:
        """The copies of a stripe that any window has."""
        live = (window for window in self.windows.copy() if not window._native.failure())
        return {replica for window in live for replica in window._given.get(index, ())}

    def check_flushable(self) -> None:
        """It uses the region, so it must come before a stripe is paused."""
        claims = (reference() for reference in self.writers.valuerefs())
        if any(claim and not claim._is_intact() for claim in claims):
            raise Later("a lock or a hold on a shared window has been lost, and not yet released")

    @contextmanager
    def moving(self, index: int, direct: bool) -> Iterator[Callable[[], None]]:
        """Keep the windows off a stripe, and yield what points them at its new copies."""
        # One that has failed has nothing left to move.
        windows = [w for w in self.windows.copy() if index in w._parts and not w._native.failure()]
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
                # The copy that it could not flush to may be the one that is about to be read.
                window._drop_lost(index)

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
        # By stripe: the range of it that is mapped, and the copies that the window was given.
        self._parts = {index: (start, nbytes) for index, start, nbytes in parts}
        self._given: dict[int, dict[Replica, RemoteSegment]] = {}
        self._is_open = False
        extents = [self._extent(index) for index in self._parts]
        # A second copy may be missing now, but a shared window could not take it up later.
        cached = self._client.record.copies > 1
        if cached and options["kind"] == "shared":
            raise PathUnavailable(
                f"map of region {self._client.record.label!r}: kind='shared' cannot be had, "
                "because a window on two copies is a cache; leave kind out to get the best that can"
            )
        super().__init__(self._client.rpc.device, extents, cached=cached, **options)
        self._is_open = True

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
        with self._client.using(list(self._parts)), ExitStack() as stack:
            stack.callback(self._mappings.windows.discard, self)
            stack.callback(super().close)
            if not (self._reported or self._imposed):
                self._forfeit(self._provisional)
                self._write_back(0, self.size)
                self._flush_counts()
                for index in self._with_losses():
                    self._drop_lost(index)

    @contextmanager
    def _synchronising(self, offset: int, nbytes: int) -> Iterator[None]:
        with super()._synchronising(offset, nbytes):
            yield
        # Until the directory knows, others might read a copy that has missed these stores.
        for index in self._with_losses() if self._is_open else ():
            with self._client.using([index]):
                self._drop_lost(index)

    def _raise_if_failed(self) -> None:
        try:
            super()._raise_if_failed()
        except AccessDenied:
            raise self._client.expire() from None

    def _extent(self, index: int) -> Extent:
        self._given[index] = self._client.stripes[index].copies
        return Extent(tuple(self._given[index].values()), *self._parts[index])

    def _with_losses(self) -> list[int]:
        """The stripes with a copy that the window has dropped, and the region has not."""
        if not (lost := set(self._lost())):
            return []
        stripes = self._client.stripes
        return [i for i in self._parts if lost.intersection(stripes[i].copies.values())]

    def _drop_lost(self, index: int) -> None:
        if index not in self._with_losses():
            return
        lost, given = self._lost(), self._given[index]
        failed: dict[Replica, Error] = {}
        for replica in (replica for replica, copy in given.items() if copy in lost):
            failed[replica] = PeerLost("a window got no answer from it")
            # A lender that answers and refuses has ended the lease.
            if not self._client.directory.read().is_lost(replica.lender):
                try:
                    given[replica].read(1)
                except (AccessDenied, PeerLost) as error:
                    failed[replica] = error
        self._client.fail_over(index, failed, given.keys() - failed.keys())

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
