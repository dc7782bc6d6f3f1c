"""An array of 8-byte words in a region, read and written many rows at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from softub.memory import Region

Words: TypeAlias = NDArray[np.uint64]
Rows: TypeAlias = NDArray[np.int64]


class Table:
    def __init__(self, region: Region, start: int, rows: int, width: int) -> None:
        self._region = region
        self._start = start
        self._width = width
        self.rows = rows
        self.end = self._offset(rows)

    def read(self, rows: Rows) -> Words:
        wanted, places = np.unique(rows, return_inverse=True)
        words = np.empty((len(wanted), self._width), np.uint64)
        self._region.read_many(list(self._runs(wanted, words)))
        return words[places]

    def read_all(self) -> Words:
        words = np.empty((self.rows, self._width), np.uint64)
        self._region.read_into(words, self._start)
        return words

    def write(self, rows: Rows, words: Words) -> None:
        wanted, firsts = np.unique(rows, return_index=True)
        self._region.write_many(list(self._runs(wanted, words[firsts])))

    def zero(self, rows: Rows) -> None:
        self.write(rows, np.zeros((len(rows), self._width), np.uint64))

    def swap(self, row: int, column: int, expected: int, desired: int) -> int:
        """Compare and swap one word, and return what it held."""
        return self._region.compare_swap(self._offset(row) + 8 * column, expected, desired)

    def _offset(self, row: int) -> int:
        return self._start + 8 * self._width * row

    def _runs(self, rows: Rows, words: Words) -> Iterator[tuple[int, Words]]:
        """The blocks of one prompt are mostly neighbours, and neighbours travel as one piece."""
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        for start, stop in pairwise([*starts, len(rows)]):
            yield self._offset(int(rows[start])), words[start:stop]
