"""Memory that a caller knows only by its address."""

import operator
from bisect import bisect_right
from functools import cached_property
from pathlib import Path

from softub._base import public
from softub._core import _native


@public("softub")
class Pointer:
    """`nbytes` of host or GPU memory at `address`, as data for any call. It does not own them.

    stream: for GPU memory, the CUDA stream whose work each call follows. By default that is
        torch's current one, or else the default stream.
    """

    __slots__ = ("_address", "_memory", "_stream")

    def __init__(self, address: int, nbytes: int, stream: int | None = None) -> None:
        self._address = operator.index(address)
        self._stream = None if stream is None else operator.index(stream)
        if not all(0 <= operator.index(n) < 1 << 64 for n in (address, nbytes, stream or 0)):
            raise ValueError("an address, a size and a stream are integers from 0 to 2**64 - 1")
        self._memory = AddressSpace(ValueError).buffer_at(self._address, operator.index(nbytes))

    @property
    def address(self) -> int:
        return self._address

    @property
    def nbytes(self) -> int:
        return self._memory.size

    @property
    def stream(self) -> int | None:
        return self._stream

    @property
    def device(self) -> str:
        """Where the memory is: "cpu", or such as "cuda:0"."""
        return self._memory.device

    def __repr__(self) -> str:
        return f"<Pointer to {describe_range(self._address, self.nbytes)} on {self.device}>"


class AddressSpace:
    """What is mapped now, so that a wild address raises `error` and does not crash."""

    def __init__(self, error: type[Exception]) -> None:
        self._error = error

    def buffer_at(self, address: int, size: int) -> _native.Buffer:
        """Host or GPU memory, which the caller keeps allocated."""
        if not size:
            return _native.Buffer.at(0, 0)
        if tagged := _native.find_accelerator_address(address, size):
            return _native.Buffer.at(tagged, size)
        return _native.Buffer.at(address, size, self.check(address, size))

    def check(self, address: int, size: int, storing: bool = False) -> bool:
        """Raise unless a CPU can use the range. Returns whether all of it is writable."""
        areas = self._areas
        index = max(0, bisect_right(areas, address, key=lambda area: area[0]) - 1)
        reached, writable = address, True
        while reached < address + size and index < len(areas):
            start, end, area_writable = areas[index]
            if not start <= reached < end:
                break
            reached, writable, index = end, writable and area_writable, index + 1
        what = describe_range(address, size)
        if reached < address + size:
            raise self._error(
                f"{what} are not host memory of this process, nor all on one of its CUDA GPUs; "
                "check the address, or if it is an NPU's, copy the data to the CPU first"
            )
        if storing and not writable:
            raise self._error(f"{what} are read-only; use a writable buffer")
        return writable

    @cached_property
    def _areas(self) -> list[tuple[int, int, bool]]:
        areas = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            bounds, rights, _ = line.split(b" ", 2)
            if rights.startswith(b"r"):
                start, _, end = bounds.partition(b"-")
                areas.append((int(start, 16), int(end, 16), rights.startswith(b"rw")))
        return areas


def describe_range(address: int, size: int) -> str:
    return f"the {size:,} bytes at {address:#x}"
