"""Uncached loads, stores and atomics."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, cast

from softub._base import PathUnavailable, is_flat, public
from softub._core import _native, _opcodes
from softub._core._buffers import Data
from softub._core._opcodes import Atomic, as_offset, encode_atomic
from softub._core._remote import RemoteSegment

if TYPE_CHECKING:
    from softub._core._window._window import Window


@public("softub.memory")
class Uncached(ABC):
    """Accesses that go to the Home each time. Get one from `remote.uncached` or `window.uncached`.

    They take TP bypass on a managed fabric, and the import's own path on a flat one.
    """

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def write(self, data: Data, offset: int = 0) -> None:
        """Store `data`, of any size and alignment. The rest of its lines is left alone."""

    @abstractmethod
    def read_into(self, out: Data, offset: int = 0) -> None:
        """Load into `out`."""

    @abstractmethod
    def atomic(
        self, op: Atomic, offset: int, value: int, *, expected: int | None = None, width: int = 8
    ) -> int:
        """As `RemoteSegment.atomic`."""

    @abstractmethod
    def read(self, nbytes: int, offset: int = 0) -> bytes:
        """Load `nbytes`."""

    def fetch_add(self, offset: int, value: int) -> int:
        return self.atomic("add", offset, value)

    def compare_swap(self, offset: int, expected: int, desired: int) -> int:
        return self.atomic("compare_swap", offset, desired, expected=expected)


class UncachedSegment(Uncached):
    def __init__(self, remote: RemoteSegment) -> None:
        self._remote = remote
        self._bypass = not is_flat(remote._device._native.eid)

    @property
    def size(self) -> int:
        return self._remote.size

    def write(self, data: Data, offset: int = 0) -> None:
        self._remote._call(_opcodes.WRITE, data, as_offset(offset), bypass=self._bypass)

    def read_into(self, out: Data, offset: int = 0) -> None:
        self._remote._call(_opcodes.READ, out, as_offset(offset), bypass=self._bypass)

    def read(self, nbytes: int, offset: int = 0) -> bytes:
        result, out = self._remote._blank(nbytes, offset)
        self.read_into(out, offset)
        return result

    def atomic(
        self, op: Atomic, offset: int, value: int, *, expected: int | None = None, width: int = 8
    ) -> int:
        request = encode_atomic(op, self._remote._ticket.address, offset, value, expected, width)
        return cast("int", self._remote._call(*request, self._bypass).value)

    def __repr__(self) -> str:
        return f"<Uncached {self._remote!r}>"


class UncachedWindow(Uncached):
    """Keeps the cache in step, so that a node sees its own accesses of both kinds in order."""

    def __init__(self, window: "Window") -> None:
        self._window = window

    @property
    def size(self) -> int:
        return self._window.size

    def write(self, data: Data, offset: int = 0) -> None:
        for at, view in self._laid_out(data, offset, writable=False):
            with self._at_home(at, len(view), changes=True) as pieces:
                for home, there, start, end in pieces:
                    home.write(view[start:end], there)

    def read_into(self, out: Data, offset: int = 0) -> None:
        for at, view in self._laid_out(out, offset, writable=True):
            with self._at_home(at, len(view), changes=False) as pieces:
                for home, there, start, end in pieces:
                    home.read_into(view[start:end], there)

    def read(self, nbytes: int, offset: int = 0) -> bytes:
        out = bytearray(self._window._range("read", offset, operator.index(nbytes))[1])
        self.read_into(out, offset)
        return bytes(out)

    def atomic(
        self, op: Atomic, offset: int, value: int, *, expected: int | None = None, width: int = 8
    ) -> int:
        with self._at_home(offset, max(width, 1), changes=True) as pieces:
            home, there, _, _ = pieces[0]
            return home.atomic(op, there, value, expected=expected, width=width)

    def _laid_out(
        self, data: Data, offset: int, *, writable: bool
    ) -> Iterator[tuple[int, memoryview]]:
        """Each buffer of `data` and its offset, once all are known to fit."""
        buffers = data if isinstance(data, list) else [data]
        views = [_native.Buffer.borrow(each, writable).view() for each in buffers]
        offset, _ = self._window._range("access", offset, sum(map(len, views)))
        return zip(accumulate(map(len, views), initial=offset), views, strict=False)

    @contextmanager
    def _at_home(
        self, offset: int, nbytes: int, *, changes: bool
    ) -> Iterator[list[tuple[Uncached, int, int, int]]]:
        """Yield each piece's Home, its offset there, and its start and end within the access."""
        window = self._window
        offset, nbytes = window._range("access", offset, nbytes)
        window.flush(offset, nbytes)
        # While this is held, no extent starts to move.
        with window._moved:
            window._moved.wait_for(lambda: window._is_not_moving(offset, nbytes))
            pieces = []
            for extent, base in zip(window._extents, window._starts, strict=False):
                start, end = max(offset, base), min(offset + nbytes, base + extent.nbytes)
                if start >= end:
                    continue
                if len(extent.copies) > 1:
                    raise PathUnavailable(
                        "an uncached access cannot keep a window's two copies in step; "
                        "use the region's own read, write and atomics"
                    )
                there = extent.offset + start - base
                pieces.append((extent.copies[0].uncached, there, start - offset, end - offset))
            yield pieces
        if changes:
            window.invalidate(offset, nbytes)

    def __repr__(self) -> str:
        return f"<Uncached {self._window!r}>"
