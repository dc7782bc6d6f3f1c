"""From a caller's keys and buffers to a native batch."""

from collections.abc import Iterable, Sized
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from softub._base import public
from softub._core import Data, StoreBatch

Key: TypeAlias = bytes | str
Keys: TypeAlias = Iterable[Key]

_MAX_KEYS = 1 << 20


class Verb:
    """As the native batch numbers them."""

    LOOK_UP, GET, READ, FETCH, PUT, REMOVE = range(6)
    # Flags.
    USE, LEASE, PIN, UNPIN, REPLACE = 1, 2, 4, 8, 16


@public("softub.store")
class Addresses:
    """Host or GPU memory that the caller keeps allocated, in place of a buffer for each key.

    For each key, `addresses` and `sizes` both have an integer or a list of them. They may also be
    integer arrays, with a row for each key. A wrong address can crash the process.
    """

    __slots__ = ("addresses", "sizes")

    def __init__(self, addresses: Any, sizes: Any) -> None:
        if not (isinstance(addresses, list | tuple) and isinstance(sizes, list | tuple)):
            addresses, sizes = _as_words(addresses), _as_words(sizes)
            if addresses.shape != sizes.shape:
                raise ValueError(
                    f"the addresses have the shape {addresses.shape}, and the sizes {sizes.shape}"
                )
        self.addresses, self.sizes = addresses, sizes


Buffers: TypeAlias = Iterable[Data] | Addresses


def make_batch(
    verb: int, keys: Keys, flags: int, buffers: Any = ..., *, named: bool = True
) -> StoreBatch:
    """Unless they are `named`, keys may have any length, and only their digests are kept."""
    if not isinstance(keys, (list, tuple)):
        if isinstance(keys, (str, bytes)):
            raise TypeError("expected a list of keys, got one key; put it in a list")
        keys = list(islice(keys, _MAX_KEYS + 1))
    batch = StoreBatch(verb, keys, flags, named)
    if buffers is ...:
        return batch
    if isinstance(buffers, (list, tuple)):
        batch.take_buffers(buffers, verb != Verb.PUT, 0)
    elif isinstance(buffers, Addresses):
        batch.take_addresses(buffers.addresses, buffers.sizes)
    elif has_rows(buffers):
        batch.take_rows(buffers, 0)
    else:
        each = listed(buffers, len(batch))
        batch.take_buffers(each, must_be_apart(verb, buffers, each), 0)
    return batch


def must_be_apart(verb: int, buffers: object, each: list[Data]) -> bool:
    """An iterator may have refilled one buffer, which would give every key its last object."""
    return verb != Verb.PUT or not (isinstance(buffers, Sized) or {*map(type, each)} == {bytes})


def has_rows(buffers: Any) -> bool:
    """Whether it is an array or a tensor whose rows follow each other."""
    if isinstance(buffers, np.ndarray):
        return buffers.ndim > 1 and buffers.flags.c_contiguous
    is_contiguous = getattr(buffers, "is_contiguous", None)
    return is_contiguous is not None and buffers.ndim > 1 and bool(is_contiguous())


def listed(buffers: Any, count: int) -> list[Data]:
    """One more than `count`, if there are too many."""
    if isinstance(buffers, bytes | bytearray | memoryview | str):
        raise TypeError("expected a list of buffers, got one buffer; put it in a list")
    return list(islice(buffers, count + 1))


def _as_words(numbers: Any) -> Any:
    array = np.asarray(numbers)
    if array.ndim == 0 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"addresses and sizes are arrays of integers, got {array!r:.60}")
    return np.ascontiguousarray(array, np.uint64)
