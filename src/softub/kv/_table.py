"""An array of 8-byte words in a region, read and written many rows at a time."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from softub._core import Plan, opcodes
from softub.memory import Region

Words: TypeAlias = NDArray[np.uint64]
Rows: TypeAlias = NDArray[np.int64]


class Table:
    def __init__(self, region: Region, start: int, rows: int, width: int) -> None:
        self._region = region
        self._start = start
        self._width = width
        self.rows = rows
        self.end = start + 8 * width * rows

    def read(self, rows: Rows) -> Words:
        if not len(rows):
            return np.empty((0, self._width), np.uint64)
        wanted, places = np.unique(rows, return_inverse=True)
        words = np.empty((len(wanted), self._width), np.uint64)
        self._region._run(Plan.of_rows(opcodes.READ, self._offsets(wanted), words))
        return words[places]

    def read_all(self) -> Words:
        words = np.empty((self.rows, self._width), np.uint64)
        self._region.read_into(words, self._start)
        return words

    def write(self, rows: Rows, words: Words) -> None:
        if not len(rows):
            return
        wanted, firsts = np.unique(rows, return_index=True)
        self._region._run(Plan.of_rows(opcodes.WRITE, self._offsets(wanted), words[firsts]))

    def zero(self, rows: Rows) -> None:
        self.write(rows, np.zeros((len(rows), self._width), np.uint64))

    def swap(self, rows: Rows, columns: Rows | int, expected: Words, desired: Words | int) -> Words:
        """Compare and swap a word in each of `rows`, in turn, and return what they held."""
        words = np.empty((len(rows), 3), np.uint64)
        words[:, 0], words[:, 1] = desired, expected
        self._region._compare_swap_many(self._offsets(rows) + 8 * columns, words)
        return words[:, 2]

    def _offsets(self, rows: Rows) -> Rows:
        return self._start + 8 * self._width * rows
