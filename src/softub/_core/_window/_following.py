"""Moving an extent from under coherent windows, which follow it with no interpreter."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from softub._core import _native
from softub._core._remote import RemoteSegment
from softub._core._window._opening import Extent

if TYPE_CHECKING:
    from softub._core._device import Device
    from softub._core._window._window import Window

# The phases of a MoveSignal.
_COPYING, _COMMITTED, _CALLED_OFF = 1, 2, 3
_POLL_INTERVAL = 0.001


class MoveSignal:
    """A Home's side of a move, for one `Follower`."""

    def __init__(self, device: "Device") -> None:
        self._bytes = bytearray(2)
        self._segment = device.register(self._bytes, "rw")
        self.ticket = self._segment.grant()

    @property
    def has_left(self) -> bool:
        """Whether the follower's windows have written back, and wait for the verdict."""
        return bool(self._bytes[1])

    def ask_to_leave(self) -> None:
        self._bytes[0] = max(self._bytes[0], _COPYING)

    def decide(self, is_committed: bool) -> None:
        self._bytes[0] = _COMMITTED if is_committed else _CALLED_OFF

    def close(self) -> None:
        self._segment.close()


class Follower:
    """Coherent windows work until the source asks them to leave, and then wait for the verdict."""

    def __init__(
        self,
        parts: Sequence[tuple["Window", int, Extent]],
        closed: Sequence[tuple[_native.Forwarding, int, Extent]],
        target: RemoteSegment,
        source: RemoteSegment | None,
    ) -> None:
        """parts: each window, the index of its extent that moves, and where that is going.

        closed: the same for the arrays of windows that are closed.
        target, source: their `MoveSignal`s. With none at the source, the windows leave at once.
        """
        self._parts, self._signals, device = parts, (target, source), target._device
        given = [(window._native, index, extent.checked(device)) for window, index, extent in parts]
        forwarded = [(each, index, extent.checked(device)) for each, index, extent in closed]
        self._native = _native.Follower.start(device._native, given, forwarded, target, source)

    def await_leaving(self) -> None:
        while not self._native.has_left():
            time.sleep(_POLL_INTERVAL)

    def finish(self, is_committed: bool) -> bool:
        """Give the verdict, unless a Home has. Returns whether the windows are on the copy."""
        if have_moved := self._native.finish(is_committed):
            for window, index, extent in self._parts:
                window._extents[index] = extent
        return have_moved
