"""The handle on a KV cache: a store whose objects have one size, and a type."""

from collections.abc import Iterable

from softub._base import Resource, checked_size, public
from softub._core import Data, StoreBatch
from softub.kv._types import tag_of_rows, tags_of
from softub.memory import Pool
from softub.store import (
    FOUND,
    Keys,
    Shards,
    Sizing,
    Store,
    Verb,
    checked_store_name,
    delete_family,
    has_rows,
    listed,
    make_batch,
    must_be_apart,
)

_MAX_BLOCKS = 1 << 22
_MAX_BLOCK_BYTES = 1 << 35
_COUNTERS = (
    "hits",
    "misses",
    "overwritten",
    "mismatched",
    "stored",
    "not_stored",
    "evicted",
    "failures",
)
# The native batch's outcome for a block of another type.
_WRONG_TAG = 7


@public("softub.kv")
class KVCache(Resource):
    """Blocks of `block_bytes` by key, in up to `size` bytes of a pool. Any thread may use it.

    Every process that gives the same pool and name has the same cache, which stays until `delete`.
    A silent lender costs misses while it is silent, and a dead one its blocks. Neither raises.
    """

    def __init__(self, pool: Pool, name: str, *, size: int | str, block_bytes: int | str) -> None:
        self._name = checked_store_name(pool, name)
        nbytes = checked_size("size", size)
        self._block_bytes = block = checked_size("block_bytes", block_bytes, high=_MAX_BLOCK_BYTES)
        self._capacity = nbytes // block
        if not self._capacity:
            raise ValueError(f"a size of {nbytes:,} bytes has no room for a block of {block:,}")
        if self._capacity > _MAX_BLOCKS:
            raise ValueError(
                f"a KV cache holds at most {_MAX_BLOCKS:,} blocks, and this one would have "
                f"{self._capacity:,}; put more tokens in a block"
            )
        # Only once it can be replaced.
        if name not in Store.names(pool) and pool._list_family("kv.").offers:
            _forget_version_1(pool, name)
        self._shards = Shards(pool, name, Sizing(nbytes, block), "KV cache", "softub.kv")
        self._has_warned = False

    @property
    def name(self) -> str:
        return self._name

    @property
    def block_bytes(self) -> int:
        return self._block_bytes

    @property
    def capacity(self) -> int:
        """How many blocks it holds when it has all of its size."""
        return self._capacity

    def lookup(self, keys: Keys) -> int:
        """How many of `keys`, from the first on, it has within reach. That counts as a use."""
        batch = self._shards.run(make_batch(Verb.LOOK_UP, keys, Verb.USE, named=False))
        gap = batch.find(0)
        return len(batch) if gap < 0 else gap

    def get(self, keys: Keys, out: Iterable[Data]) -> list[bool]:
        """Fill each of `out` with its key's block, and return which were hits.

        A block that was put with another element type or shape is a miss. After a miss, that
        buffer may hold anything.
        """
        batch = self._shards.run(self._batch(Verb.GET, keys, Verb.USE, out))
        if not self._has_warned and batch.find(_WRONG_TAG) >= 0:
            self._has_warned = True
            self._shards.log.warning(
                "misses blocks that were put with another element type or shape; get them as they "
                "were put, and give each model a salt of its own"
            )
        return batch.outcomes(FOUND)

    def put(self, keys: Keys, blocks: Iterable[Data]) -> list[bool]:
        """Store a block for each key, and return which keys it has within reach.

        It evicts to make room, and if not all fit, the first ones are stored. A key that it has
        already keeps its bytes.
        """
        batch = self._batch(Verb.PUT, keys, 0, blocks)
        self._shards.put(batch)
        return batch.outcomes(FOUND)

    def remove(self, keys: Keys) -> None:
        """Drop those of these keys that it has. It waits while a lender is silent."""
        self._shards.run(make_batch(Verb.REMOVE, keys, 0, named=False))

    def clear(self) -> None:
        """Drop every block, those on their way too. It waits while a lender is silent."""
        self._shards.clear(None)

    def counters(self) -> dict[str, int]:
        """Totals for this handle."""
        counts = self._shards.counters()
        return {name: counts[name] for name in _COUNTERS}

    def close(self) -> None:
        """Let go of it. Its blocks stay for others."""
        self._shards.close()

    @staticmethod
    def delete(pool: Pool, name: str) -> None:
        """Give a cache's memory back, if there is one of that name. A later put makes it anew."""
        Store.delete(pool, name)
        _forget_version_1(pool, name)

    def _batch(self, verb: int, keys: Keys, flags: int, blocks: Iterable[Data]) -> StoreBatch:
        batch = make_batch(verb, keys, flags, named=False)
        if has_rows(blocks):
            batch.take_rows(blocks, self._block_bytes)
            batch.set_tags([tag_of_rows(blocks)])
        else:
            each = listed(blocks, len(batch))
            borrowed, tags = tags_of(each, writable=verb == Verb.GET)
            batch.take_buffers(borrowed, must_be_apart(verb, blocks, each), self._block_bytes)
            batch.set_tags(tags)
        return batch

    def __repr__(self) -> str:
        return f"<KVCache {self._name!r} of {self.capacity:,} blocks of {self.block_bytes:,} bytes>"


def _forget_version_1(pool: Pool, name: str) -> None:
    """Softub 0.1 kept a cache in regions of another format, whose room it now needs."""
    delete_family(pool, f"kv.{name}@")
