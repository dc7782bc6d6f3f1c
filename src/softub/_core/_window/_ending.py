"""How a window ends: by its close(), its device's, the collector, or the interpreter's exit."""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from softub._core import _native

if TYPE_CHECKING:
    from softub._core._device import Device


class Viewed:
    """What every view of a window refers to, and so what tells whether one is left."""

    def __init__(self, window: object) -> None:
        self.window = window


class Ending:
    """It does not refer to the window, so the window's finalizer can call it."""

    def __init__(self, device: "Device", native: _native.Window, name: str, size: int) -> None:
        self._device = device
        self._native = native
        self._name = name
        self._size = size
        self._viewed: Callable[[], Viewed | None] = lambda: None
        # Whether arrays that outlive the window can be stored to.
        self.stays_writable = False
        # Whether some call has raised for the window's failure.
        self.is_reported = False

    @property
    def is_viewed(self) -> bool:
        return self._viewed() is not None

    def viewed(self, window: object) -> Viewed:
        if (viewed := self._viewed()) is None:
            viewed = Viewed(window)
            self._viewed = weakref.ref(viewed)
        return viewed

    def let_go(self) -> None:
        if viewed := self._viewed():
            weakref.finalize(viewed, self._close_heir)
            self._native.retire(self.stays_writable)
        else:
            self._native.close()

    def abandon(self) -> None:
        """Like a file, a window that is dropped or left open at exit still delivers its stores."""
        device, native = self._device._native, self._native
        if device.inherited:
            return
        # Virtual time must not pass whenever the collector happens to run.
        try:
            if isinstance(native, _native.CachedWindow) and native.can_page(device):
                native.flush(0, self._size)
            self.let_go()
        except KeyboardInterrupt:
            self.report("that was interrupted")
            raise
        if native.has_lost_stores() and not self.is_reported:
            self.report("its Home has gone, or no longer accepts its ticket")

    def report(self, cause: object) -> None:
        print(f"softub: stores to {self._name} were not written back: {cause}", file=sys.stderr)

    def _close_heir(self) -> None:
        if not self._device._native.inherited and self._native.close_heir():
            self.report("they came after its close(), and its Home has gone since")
