"""This process's memory by raw address, which is how Mooncake's callers name it."""

import ctypes
from bisect import bisect_right
from pathlib import Path

from softub.transfer._errors import BadArgument

# One view of everything, since ctypes would make a type for each length. It cannot start at 0.
_EVERYTHING = memoryview((ctypes.c_char * (1 << 60)).from_address(1)).cast("B")


def view(address: int, length: int) -> memoryview:
    """The caller must know that the range is mapped."""
    return _EVERYTHING[address - 1 : address - 1 + length]


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Mappings:
    """What is mapped now, so that a wild or GPU address is an error and not a crash."""

    def __init__(self) -> None:
        self._areas = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            bounds, rights, _ = line.split(b" ", 2)
            if rights.startswith(b"r"):
                start, _, end = bounds.partition(b"-")
                self._areas.append((int(start, 16), int(end, 16), rights.startswith(b"rw")))

    def check(self, address: int, length: int, storing: bool = False) -> bool:
        """Raise unless the range can be used. Returns whether all of it is writable."""
        index = max(0, bisect_right(self._areas, address, key=lambda area: area[0]) - 1)
        reached, writable = address, True
        while reached < address + length:
            if index == len(self._areas) or not (
                self._areas[index][0] <= reached < self._areas[index][1]
            ):
                raise BadArgument(
                    f"{describe(address, length)} are not host memory of this process; softub "
                    "cannot reach a GPU's or NPU's, so copy the data to the CPU first"
                )
            reached, writable = self._areas[index][1], writable and self._areas[index][2]
            index += 1
        if storing and not writable:
            raise BadArgument(f"{describe(address, length)} are read-only; use a writable buffer")
        return writable


def describe(address: int, length: int) -> str:
    return f"the {length:,} bytes at {address:#x}"
