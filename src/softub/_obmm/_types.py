"""What the parts of a host share with each other, and with native/abi/obmm."""

import mmap
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

PAGE = mmap.PAGESIZE
UNIT = 2 << 20

# One `Right` for each page.
Rights = NDArray[np.uint8]


class Right(IntEnum):
    UNMAPPED = 0
    NONE = 1
    READ = 2
    WRITE = 3


class Refusal(Exception):
    """A call fails with `errno`. A `loud` reason is one that a program could not guess from it."""

    def __init__(self, errno: int, reason: str, *, loud: bool = False) -> None:
        super().__init__(reason)
        self.errno = errno
        self.loud = loud


def runs(chosen: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """The start and the end of each run of true values."""
    if chosen.any():
        edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).tolist()
        yield from zip(edges[::2], edges[1::2], strict=True)
