"""Array types and ragged arrays for flow mode."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Reals = NDArray[np.float64]
Flags = NDArray[np.bool_]


def fan_out(counts: Ints) -> tuple[Ints, Ints]:
    """For rows of these lengths laid end to end: each item's row, and its place in that row."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def sums(keys: Ints, values: Reals, count: int) -> Reals:
    return np.bincount(keys, values, count).astype(np.float64, copy=False)


def minima(keys: Ints, values: Reals, count: int) -> Reals:
    """The least value for each key, or infinity."""
    found = np.full(count, np.inf)
    np.minimum.at(found, keys, values)
    return found


def maxima(keys: Ints, values: Reals, count: int) -> Reals:
    """The greatest value for each key, or 0."""
    found = np.zeros(count)
    np.maximum.at(found, keys, values)
    return found
