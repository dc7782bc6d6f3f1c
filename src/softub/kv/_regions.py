"""The named regions of a cache: its index, and the shards that hold its blocks."""

import logging
import re
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from softub._base import Closed, Error, PathUnavailable
from softub._coord import StoreError
from softub.kv import _index
from softub.kv._index import Index
from softub.kv._layout import Layout
from softub.memory import Pool, PoolExhausted, QuotaExceeded, Region, RegionNotFound

log = logging.getLogger("softub.kv")

# The seconds before a failed shard, allocation or cache is tried again.
RETRY_DELAY = 5.0


def index_name(cache: str) -> str:
    return f"kv.{cache}@index"


def listed(pool: Pool, cache: str) -> dict[int | None, dict[str, Any]]:
    """The pool's description of each shard by its number, and of the index as None."""
    pattern = re.compile(rf"kv\.{re.escape(cache)}@(?:index|(\d+))")
    matches = ((pattern.fullmatch(r["name"] or ""), r) for r in pool.describe()["regions"])
    return {int(match[1]) if match[1] else None: region for match, region in matches if match}


def delete(pool: Pool, region: str) -> None:
    with suppress(RegionNotFound):
        pool.delete(region)


def discard_lost(pool: Pool, cache: str, layout: Layout) -> None:
    """Delete the regions of lost lenders, so that the next put borrows from others."""
    regions = listed(pool, cache)
    lost = {key: each["id"] for key, each in regions.items() if each["state"] == "lost"}
    if lost and None not in lost:
        with suppress(Error), closing(Regions(pool, cache, layout, create=False)) as rest:
            for shard in filter(lost.__contains__, range(layout.shards)):
                rest.empty(shard)
    # By id, since a name may already be a successor's.
    for region in lost.values():
        delete(pool, region)


class Regions:
    """Handles on them, opened when they are first needed. After a failure, make another."""

    def __init__(self, pool: Pool, cache: str, layout: Layout, *, create: bool) -> None:
        self._pool = pool
        self._cache = cache
        self._layout = layout
        self._lock = threading.Lock()
        self._closed = False
        self._shards: dict[int, Region] = {}
        self._unreachable_until: dict[int, float] = {}
        self._no_room_until = 0.0
        with ExitStack() as stack:
            name = index_name(cache)
            region = self._open(name, _index.size_of(layout) if create else None)
            self.index = Index(stack.enter_context(region), layout)
            self.index.check_header()
            self._held = stack.pop_all()

    def borrow(self, shard: int) -> Region:
        """A shard, which is taken from the nearest lenders with room if nobody has done that."""
        return self._shard(shard, create=True)

    def readable(self, shard: int) -> Region | None:
        if time.monotonic() < self._unreachable_until.get(shard, 0):
            return None
        try:
            return self._shard(shard, create=False)
        except RegionNotFound:
            self.empty(shard)
        except (PathUnavailable, StoreError) as error:
            self._mark_unreachable(shard, error)
        return None

    def writable(self, shard: int) -> bool:
        if time.monotonic() < self._unreachable_until.get(shard, 0):
            return False
        try:
            self.borrow(shard)
        except (PoolExhausted, QuotaExceeded) as error:
            if not self._no_room_until:
                log.warning("KV cache %r evicts before it has its size: %s", self._cache, error)
            self._no_room_until = time.monotonic() + RETRY_DELAY
            self.empty(shard)
        except (PathUnavailable, StoreError) as error:
            self._mark_unreachable(shard, error)
        else:
            return True
        return False

    def candidates(self, used: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The shards that a put should look in, given those that have blocks."""
        now = time.monotonic()
        return np.array(
            [
                now >= self._unreachable_until.get(shard, 0)
                and (used[shard] or shard in self._shards or now >= self._no_room_until)
                for shard in range(self._layout.shards)
            ]
        )

    def empty(self, shard: int) -> None:
        slots = self._layout.slots_of(shard)
        self.index.free(np.arange(slots.start, slots.stop))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._held.close()

    def _shard(self, shard: int, *, create: bool) -> Region:
        if region := self._shards.get(shard):
            return region
        name = f"kv.{self._cache}@{shard}"
        size = len(self._layout.slots_of(shard)) * self._layout.block_bytes
        with self._lock:
            if self._closed:
                raise Closed(f"the KV cache {self._cache!r} is closed")
            if shard not in self._shards:
                region = self._open(name, size if create else None)
                if region.size != size:
                    # Left by a cache of this name whose index was lost.
                    region.close()
                    delete(self._pool, region.id)
                    region = self._open(name, size if create else None)
                self._shards[shard] = self._held.enter_context(region)
            return self._shards[shard]

    def _open(self, name: str, size: int | None) -> Region:
        try:
            return self._pool.open(name)
        except RegionNotFound:
            if size is None:
                raise
        return self._pool.alloc(size, name, exist_ok=True)

    def _mark_unreachable(self, shard: int, error: Error) -> None:
        if not self._unreachable_until:
            log.warning("KV cache %r has shards that are out of reach: %s", self._cache, error)
        # With no directory, no other shard would open either. Those that are open still work.
        others = range(self._layout.shards) if isinstance(error, StoreError) else [shard]
        for each in {*others}.difference(self._shards):
            self._unreachable_until[each] = time.monotonic() + RETRY_DELAY
