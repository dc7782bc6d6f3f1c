"""Keeping a region's memory in reach of the arrays of closed windows, and of forked children."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from softub._base import Error, available_memory
from softub._core import Extent, Forwarding
from softub.memory._pool._borrower._client import RegionClient

if TYPE_CHECKING:
    from softub.memory._pool._borrower._mapping import RegionWindow

# The most bytes that a region's close copies.
MAX_KEPT = 1 << 30

_handles: "WeakValueDictionary[int, Heirs]" = WeakValueDictionary()


class MappedRange:
    """What the windows on one range have in common."""

    def __init__(self, window: "RegionWindow", has_room: bool) -> None:
        self.offset, self.parts = window._offset, window._parts
        self.forwarding: Forwarding = window._native.make_forwarding(has_room)
        self._windows: WeakValueDictionary[int, RegionWindow] = WeakValueDictionary()

    def add(self, window: "RegionWindow") -> None:
        self._windows[id(window)] = window
        window._native.forward_by(self.forwarding)

    def in_use(self) -> list["RegionWindow"]:
        """Those that are open, or have an array."""
        found = (reference() for reference in self._windows.valuerefs())
        return [w for w in found if w is not None and (w._finalizer.alive or w._ending.is_viewed)]

    def place(self, index: int) -> int:
        return list(self.parts).index(index)


class Heirs:
    def __init__(self, client: RegionClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._ranges: WeakValueDictionary[object, MappedRange] = WeakValueDictionary()
        # A child may use these after this process has dropped their windows.
        self._inherited: set[MappedRange] = set()

    def add(self, window: "RegionWindow", max_resident: int | None) -> MappedRange:
        """The window must keep what this returns. The caller keeps its stripes from moving."""
        has_room = window.size <= min(MAX_KEPT, max_resident or MAX_KEPT)
        key = window._offset, window.size, has_room
        with self._lock:
            if (mapped := self._ranges.get(key)) is None:
                mapped = MappedRange(window, has_room)
                for index in mapped.parts:
                    self._forward(mapped, index)
                self._ranges[key] = mapped
            mapped.add(window)
        _handles[id(self)] = self
        return mapped

    def follow_drops(self) -> None:
        """Point them at copies that are still listed."""
        for mapped in self._all():
            for index in mapped.parts:
                if not self._client.stripes[index].paused:
                    self._forward(mapped, index)

    @contextmanager
    def moving(self, index: int) -> Iterator[None]:
        """The block attaches a paused stripe. An heir that loses its memory waits for that."""
        ranges = [mapped for mapped in self._all() if index in mapped.parts]
        try:
            for mapped in ranges:
                mapped.forwarding.set_moving(mapped.place(index), True)
            yield
        finally:
            for mapped in ranges:
                self._forward(mapped, index)
                mapped.forwarding.set_moving(mapped.place(index), False)

    def of_closed_windows(self, index: int) -> list[MappedRange]:
        """Their arrays are in this process, so a thread that waits for them may hold the GIL."""
        on_stripe = (mapped for mapped in self._all() if index in mapped.parts)
        return [each for each in on_stripe if any(not w._finalizer.alive for w in each.in_use())]

    def keep(self, read_into: Callable[[memoryview, int], None]) -> None:
        """Give those that may still be touched a copy, once the windows are closed."""
        needed = [each for each in self._all() if each.in_use() or each in self._inherited]
        self._inherited.clear()
        left = min(MAX_KEPT, (available_memory() or 2 * MAX_KEPT) // 2) if needed else 0
        for mapped in needed:
            if 0 < len(room := mapped.forwarding.room()) <= left:
                left -= len(room)
                # What cannot be read gives SIGBUS, as it would have.
                with suppress(Error):
                    read_into(room, mapped.offset)
                    mapped.forwarding.keep()
                    for window in mapped.in_use():
                        window._native.show_kept()

    def before_fork(self) -> None:
        if not (self._client.ended or self._client.rpc.device._native.inherited):
            self._inherited.update(mapped for mapped in self._all() if mapped.in_use())
            self.follow_drops()

    def _all(self) -> list[MappedRange]:
        return [found for reference in self._ranges.valuerefs() if (found := reference())]

    def _forward(self, mapped: MappedRange, index: int) -> None:
        copies = tuple(self._client.stripes[index].copies.values())
        with suppress(Error):  # the handle has just been closed
            given = Extent(copies, *mapped.parts[index]).checked(self._client.rpc.device)
            mapped.forwarding.set(mapped.place(index), given)


def _before_fork() -> None:
    for reference in _handles.valuerefs():
        if heirs := reference():
            heirs.before_fork()


os.register_at_fork(before=_before_fork)
