"""The caller's buffers, and moving them to and from a shard."""

from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import chain, pairwise
from operator import attrgetter, itemgetter

import numpy as np
import xxhash

from softub._core import Buffer, Data, Pieces
from softub.kv import _types
from softub.kv._keys import Digests
from softub.kv._table import Rows, Words

_size, _span = attrgetter("size"), attrgetter("address", "size")


class Blocks:
    """A block for each of `digests`."""

    def __init__(
        self, digests: Digests, data: Iterable[Data], nbytes: int, *, writable: bool
    ) -> None:
        if isinstance(data, bytes | bytearray | memoryview | str):
            raise TypeError("expected a list of blocks, got one buffer; put it in a list")
        count = len(digests)
        borrowed, codes = [], []
        for number, each in enumerate(data):
            if number == count:
                raise ValueError(f"there are {count:,} keys and more blocks; give one for each")
            # Such as each layer's keys and values.
            parts = each if isinstance(each, (list, tuple)) else [each]
            borrowed.append([Buffer.borrow(part, writable) for part in parts])
            if (length := sum(map(_size, borrowed[-1]))) != nbytes:
                raise ValueError(
                    f"block {number} has {length:,} bytes, and block_bytes is {nbytes:,}"
                )
            codes.append(_types.code_of(parts))
        if len(borrowed) != count:
            raise ValueError(
                f"there are {count:,} keys and {len(borrowed):,} blocks; give one for each"
            )
        # An iterator may have refilled one buffer, which would give every key its last block.
        if writable or not isinstance(data, Sized):
            _check_apart(chain(*borrowed))
        self.codes: Words = np.array(codes, np.uint64)
        self._digests: list[bytes] = digests.view("V16").ravel().tolist()
        self._parts = [[*map(Buffer.view, parts)] for parts in borrowed]
        self._nbytes = nbytes

    def move(
        self, run: Callable[[Pieces], None], slots: Sequence[int], which: Rows, generation: int
    ) -> Words:
        """Call a shard's `read_many` or `write_many` on ascending slots, and hash those blocks."""
        numbers, parts, nbytes = which.tolist(), self._parts, self._nbytes
        run([(slot * nbytes, parts[n]) for slot, n in zip(slots, numbers, strict=True)])
        return np.array([self._hash(number, generation) for number in numbers], np.uint64)

    def _hash(self, number: int, generation: int) -> int:
        """It covers the key, so that a tag that was read half old and half new matches nothing."""
        state = xxhash.xxh3_64(self._digests[number], generation)
        for part in self._parts[number]:
            state.update(part)
        return state.intdigest()


def _check_apart(buffers: Iterable[Buffer]) -> None:
    spans = sorted(filter(itemgetter(1), map(_span, buffers)))
    if any(start + size > later for (start, size), (later, _) in pairwise(spans)):
        raise ValueError("the blocks' buffers overlap; give each key its own")
