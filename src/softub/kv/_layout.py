"""How a cache's size is divided into shards and slots. Nothing here does I/O."""

from dataclasses import dataclass
from typing import Self

from softub._base import checked_size

_MIB = 1 << 20
_MAX_SLOTS = 1 << 22
# Each change to a pool reads its whole directory, so a large cache has larger shards, not more.
_MAX_SHARDS = 64
_MIN_SHARD_SIZE = 4 * _MIB
# Less than a block is left over at the end of each shard.
_MIN_SHARD_BLOCKS = 16


@dataclass(frozen=True)
class Layout:
    size: int
    block_bytes: int
    capacity: int
    shard_slots: int

    @classmethod
    def of(cls, size: int | str, block_bytes: int | str) -> Self:
        size, block = checked_size("size", size), checked_size("block_bytes", block_bytes)
        if size < block:
            raise ValueError(f"a size of {size:,} bytes has no room for a block of {block:,}")
        least = max(_MIN_SHARD_SIZE, _MIN_SHARD_BLOCKS * block, -(-size // _MAX_SHARDS))
        # The pool lends whole MiB.
        shard = -(-least // _MIB) * _MIB
        capacity = size // shard * (shard // block) + size % shard // block
        if capacity > _MAX_SLOTS:
            raise ValueError(
                f"a KV cache holds at most {_MAX_SLOTS:,} blocks, and this one would have "
                f"{capacity:,}; put more tokens in a block"
            )
        return cls(size, block, capacity, shard // block)

    @property
    def shards(self) -> int:
        return -(-self.capacity // self.shard_slots)

    def slots_of(self, shard: int) -> range:
        return range(self.capacity)[shard * self.shard_slots : (shard + 1) * self.shard_slots]
