"""The caller's buffers, and moving those in host memory to and from a shard."""

from collections.abc import Callable, Iterable, Sized
from itertools import accumulate, islice, pairwise
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from softub._core import Buffer, Data
from softub.kv import _types
from softub.kv._keys import Digests
from softub.kv._table import Rows, Words
from softub.memory import Region


class Batch(NamedTuple):
    """Blocks that move at once, to or from one shard."""

    shard: Region
    # Ascending.
    offsets: Rows
    # Their places among the caller's blocks, and among those that move.
    numbers: Rows
    rows: Rows


# Takes a batch that has moved, and the hash of each of its blocks.
OnMoved: TypeAlias = Callable[[Batch, Words], None]
Move: TypeAlias = Callable[[Iterable[Batch], int, OnMoved], None]


class Blocks:
    """A block for each of `digests`. Its parts may be thousands, so no Python loop visits them."""

    def __init__(
        self, digests: Digests, data: Iterable[Data], nbytes: int, *, writable: bool
    ) -> None:
        parts, self._bounds = _flattened(data, len(digests))
        self._parts, addresses, sizes, layouts = Buffer.borrow_many(parts, writable)
        before = [0, *accumulate(sizes)]
        for number, (start, end) in enumerate(pairwise(self._bounds)):
            if (length := before[end] - before[start]) != nbytes:
                raise ValueError(
                    f"block {number} has {length:,} bytes, and block_bytes is {nbytes:,}"
                )
        # An iterator may have refilled one buffer, which would give every key its last block.
        if len(parts) > 1 and (writable or not isinstance(data, Sized)):
            _check_apart(addresses, sizes)
        self.codes = _types.codes_of(parts, self._bounds, layouts)
        self.writable = writable
        self.first_on_accelerator = next(filter(attrgetter("on_accelerator"), self._parts), None)
        self._digests: list[bytes] = digests.view("V16").ravel().tolist()

    def parts(self, number: int) -> list[Buffer]:
        return self._parts[self._bounds[number] : self._bounds[number + 1]]

    def move(self, batches: Iterable[Batch], generation: int, on_moved: OnMoved) -> None:
        """Read them if they are writable, or else write them. They must be in host memory."""
        for batch in batches:
            numbers = batch.numbers.tolist()
            blocks = [*map(self.parts, numbers)]
            run = batch.shard.read_many if self.writable else batch.shard.write_many
            run([*zip(batch.offsets.tolist(), blocks, strict=True)])
            on_moved(batch, self.hashes(numbers, blocks, generation))

    def hashes(
        self, numbers: list[int], blocks: Iterable[Iterable[Data]], generation: int
    ) -> Words:
        """Each covers its key, so a tag that was read half old and half new matches nothing."""
        hashes = []
        for number, parts in zip(numbers, blocks, strict=True):
            state = xxhash.xxh3_64(self._digests[number], generation)
            for part in parts:
                state.update(part)
            hashes.append(state.intdigest())
        return np.array(hashes, np.uint64)


def _flattened(blocks: Iterable[Data], count: int) -> tuple[list[Data], list[int]]:
    """Every part; and the place of each block's first part, and then the count of parts."""
    if isinstance(blocks, bytes | bytearray | memoryview | str):
        raise TypeError("expected a list of blocks, got one buffer; put it in a list")
    parts: list[Data] = []
    bounds = [0]
    for block in islice(blocks, count + 1):
        if isinstance(block, (list, tuple)):  # such as each layer's keys and values
            parts += block
        else:
            parts.append(block)
        bounds.append(len(parts))
    if (found := len(bounds) - 1) != count:
        given = "more" if found > count else f"{found:,}"
        raise ValueError(f"there are {count:,} keys and {given} blocks; give one for each")
    return parts, bounds


def _check_apart(addresses: list[int], sizes: list[int]) -> None:
    """Ranges are apart exactly if their starts and ends, each sorted, alternate."""
    starts, lengths = np.array(addresses, np.uint64), np.array(sizes, np.uint64)
    starts, lengths = starts[lengths != 0], lengths[lengths != 0]
    if (np.sort(starts + lengths)[:-1] > np.sort(starts)[1:]).any():
        raise ValueError("the blocks' buffers overlap; give each key its own")
