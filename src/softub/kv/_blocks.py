"""The caller's buffers, as blocks."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import xxhash

from softub import _native
from softub._buffers import Data
from softub.kv._table import Words

# Its parts, such as each layer's keys and values.
Block: TypeAlias = list[memoryview]


def blocks_of(data: Iterable[Data], count: int, nbytes: int, *, writable: bool) -> list[Block]:
    if isinstance(data, bytes | bytearray | memoryview | str):
        raise TypeError("expected a list of blocks, got one buffer; put it in a list")
    blocks = []
    for number, each in enumerate(data):
        parts = each if isinstance(each, list | tuple) else [each]
        block = [_native.Buffer.borrow(part, writable).view() for part in parts]
        if (length := sum(map(len, block))) != nbytes:
            raise ValueError(f"block {number} has {length:,} bytes, and block_bytes is {nbytes:,}")
        blocks.append(block)
    if len(blocks) != count:
        raise ValueError(f"there are {count:,} keys and {len(blocks):,} blocks; give one for each")
    return blocks


def pieces(block: Block, offset: int) -> Iterator[tuple[int, memoryview]]:
    for part in block:
        yield offset, part
        offset += len(part)


def checksum(digest: Words, block: Block) -> int:
    """It covers the key, so that a tag that was read half old and half new matches nothing."""
    state = xxhash.xxh3_64(digest.tobytes())
    for part in block:
        state.update(part)
    # Zero marks an empty slot.
    return state.intdigest() or 1


def overlap(blocks: Sequence[Block]) -> bool:
    parts = (np.frombuffer(part, np.uint8) for block in blocks for part in block if part)
    spans = sorted((part.ctypes.data, len(part)) for part in parts)
    return any(start + length > later for (start, length), (later, _) in pairwise(spans))
