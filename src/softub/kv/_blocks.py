"""The caller's buffers, and moving them to and from a shard."""

from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import chain, pairwise
from typing import NamedTuple

import xxhash

from softub._core import Buffer, Data, Pieces
from softub.kv._keys import Digests
from softub.kv._table import Words


class Block(NamedTuple):
    digest: Words
    # Such as each layer's keys and values.
    parts: list[memoryview]


def blocks_of(
    digests: Digests, data: Iterable[Data], nbytes: int, *, writable: bool
) -> list[Block]:
    if isinstance(data, bytes | bytearray | memoryview | str):
        raise TypeError("expected a list of blocks, got one buffer; put it in a list")
    borrowed = []
    for number, each in enumerate(data):
        if number == len(digests):
            raise ValueError(f"there are {number:,} keys and more blocks; give one for each")
        parts = each if isinstance(each, list | tuple) else [each]
        borrowed.append([Buffer.borrow(part, writable) for part in parts])
        if (length := sum(part.size for part in borrowed[-1])) != nbytes:
            raise ValueError(f"block {number} has {length:,} bytes, and block_bytes is {nbytes:,}")
    if len(borrowed) != len(digests):
        raise ValueError(
            f"there are {len(digests):,} keys and {len(borrowed):,} blocks; give one for each"
        )
    # An iterator may have refilled one buffer, which would give every key its last block.
    if writable or not isinstance(data, Sized):
        spans = sorted((part.address, part.size) for part in chain(*borrowed) if part.size)
        if any(start + size > later for (start, size), (later, _) in pairwise(spans)):
            raise ValueError("the blocks' buffers overlap; give each key its own")
    return [
        Block(digest, [part.view() for part in parts])
        for digest, parts in zip(digests, borrowed, strict=True)
    ]


def move(
    run: Callable[[Pieces], None], slots: Sequence[int], blocks: Sequence[Block], nbytes: int
) -> list[int]:
    """Call a shard's `read_many` or `write_many` on ascending slots, and return the checksums."""
    run([(slot * nbytes, block.parts) for slot, block in zip(slots, blocks, strict=True)])
    return list(map(_checksum, blocks))


def _checksum(block: Block) -> int:
    """It covers the key, so that a tag that was read half old and half new matches nothing."""
    state = xxhash.xxh3_64(block.digest.tobytes())
    for part in block.parts:
        state.update(part)
    # Zero marks an empty slot.
    return state.intdigest() or 1
