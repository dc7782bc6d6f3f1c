"""The timing loop and the buffers that every contender written in Python shares."""

import contextlib
import ctypes
import mmap
import os
import random
import time
import zlib
from collections.abc import Callable

from benchmarks.model import MIB, BenchmarkError

BLOCK = 4096
SAMPLE_SECONDS = 0.3
_WARM_UP_SECONDS = 0.04

Loop = Callable[[int], None]
"""Does an operation so many times, and returns when all have completed."""


def warm_up(loop: Loop, seconds: float = SAMPLE_SECONDS) -> int:
    """Run `loop` until it is warm, and return the count that will take about `seconds`."""
    loop(1)  # The first operation connects and faults pages in, so it says nothing about speed.
    count = 1
    while (cost := time_each(loop, count)) * count < _WARM_UP_SECONDS:
        count *= 2
    return max(2, round(seconds / cost))


def time_each(loop: Loop, count: int) -> float:
    """Return the mean seconds per operation."""
    start = time.perf_counter()
    loop(count)
    return (time.perf_counter() - start) / count


def new_buffer(size: int, *, huge_pages: bool = True) -> memoryview:
    """Return touched, page-aligned memory."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(OSError):  # The kernel may have none.
            memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = memoryview(memory)
    scramble(buffer)
    return buffer


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def scramble(buffer: memoryview) -> None:
    """Fill `buffer` with new bytes, so that what a warm-up delivered cannot pass the check."""
    # An odd period shows up a packet or chunk that lands at the wrong offset.
    block = os.urandom(min(len(buffer), MIB + 1))
    for start in range(0, len(buffer), len(block)):
        part = buffer[start : start + len(block)]
        part[:] = block[: len(part)]


def shuffled_blocks(size: int) -> list[int]:
    """Return the offset of each block of `size` bytes, always in the same random order."""
    return random.Random(1).sample(range(0, size, BLOCK), size // BLOCK)


def checksum(buffer: memoryview | bytes) -> int:
    return zlib.crc32(buffer)


def verify(expected: memoryview | bytes, target_checksum: int) -> None:
    if checksum(expected) != target_checksum:
        raise BenchmarkError("the target's memory does not hold the expected bytes")
