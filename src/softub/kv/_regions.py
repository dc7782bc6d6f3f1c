"""The named regions of a cache: its index, and the shards that hold its blocks."""

import logging
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np

from softub._base import Closed, Error, PathUnavailable, PeerLost
from softub._coord import StoreError
from softub.kv import _index
from softub.kv._directory import DirectoryCalls, lasts
from softub.kv._index import Index, Mask
from softub.kv._layout import Layout
from softub.kv._table import Rows
from softub.memory import Pool, PoolExhausted, QuotaExceeded, Region, RegionNotFound, Silent

log = logging.getLogger("softub.kv")

# The seconds before a failed shard, allocation or cache is tried again.
RETRY_DELAY = 5.0
# The seconds for which a call waits for a silent lender, before it misses.
MAX_SILENCE = 0.4


def index_name(cache: str) -> str:
    return f"kv.{cache}@index"


def listed(pool: Pool, cache: str) -> dict[int | None, dict[str, Any]]:
    """The pool's description of each shard by its number, and of the index as None."""
    pattern = re.compile(rf"kv\.{re.escape(cache)}@(?:index|(\d+))")
    regions = pool._listed_regions(MAX_SILENCE)
    matches = ((pattern.fullmatch(each["name"] or ""), each) for each in regions)
    return {int(match[1]) if match[1] else None: region for match, region in matches if match}


def delete(pool: Pool, region: str) -> None:
    with suppress(RegionNotFound):
        pool.delete(region)


def discard_lost(pool: Pool, cache: str, layout: Layout) -> None:
    """Delete the regions of lost lenders, so that the next put borrows from others."""
    regions = listed(pool, cache)
    lost = {key: each["id"] for key, each in regions.items() if _is_lost(pool, each)}
    if lost and None not in lost:
        calls = DirectoryCalls(pool)
        with suppress(Error), closing(Regions(pool, calls, cache, layout, create=False)) as rest:
            for shard in filter(lost.__contains__, range(layout.shards)):
                rest.empty(shard)
    # By id, since a name may already be a successor's.
    for region in lost.values():
        delete(pool, region)


def _is_lost(pool: Pool, region: dict[str, Any]) -> bool:
    """A lender that is listed as lost may be back, or may have been blamed for a user's pause."""
    try:
        if region["state"] == "lost":
            pool._open(region["name"], "r", MAX_SILENCE).close()
    except PeerLost:
        pool.device.ping(pool.device.eid)  # which raises if it is this device's port that is down
        return True
    except (RegionNotFound, PathUnavailable, Silent):
        pass
    return False


class Regions:
    """Handles on them, opened when they are first needed. After a failure, make another.

    A silent lender is no failure: its regions raise `Silent` until it answers, and then work again.
    """

    def __init__(
        self,
        pool: Pool,
        directory: DirectoryCalls,
        cache: str,
        layout: Layout,
        *,
        create: bool,
        on_silence: Callable[[Silent], None] = lambda silence: None,
    ) -> None:
        self._pool = pool
        self._directory = directory
        self._cache = cache
        self._layout = layout
        self._on_silence = on_silence
        self._lock = threading.Lock()
        self._closed = False
        self._shards: dict[int, Region] = {}
        self._unreachable_until: dict[int, float] = {}
        self._no_room_until = 0.0
        # The ends of the silences that keep a shard from being used, and new ones from being made.
        self._silent_until: dict[int, threading.Event] = {}
        self._room_silent_until: threading.Event | None = None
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
        try:
            return self._unless_out_of_reach(shard, create=False)
        except RegionNotFound:
            self.empty(shard)
        return None

    def writable(self, shard: int) -> bool:
        try:
            return self._unless_out_of_reach(shard, create=True) is not None
        except (PoolExhausted, QuotaExceeded) as error:
            if not self._no_room_until:
                log.warning("KV cache %r evicts before it has its size: %s", self._cache, error)
            self._no_room_until = time.monotonic() + RETRY_DELAY
            self.empty(shard)
        return False

    def within_reach(self, slots: Rows) -> Mask | slice:
        """What selects those of `slots` that are not known to be unreadable."""
        shards = slots // self._layout.shard_slots
        away = [shard for shard in set(shards.tolist()) if not self.readable(shard)]
        return ~np.isin(shards, away) if away else slice(None)

    def candidates(self, used: Mask) -> tuple[Mask, Mask, bool]:
        """Given the shards that have blocks: those to look in, the silent, and whether to evict."""
        now, shards = time.monotonic(), range(self._layout.shards)
        exists = used | [shard in self._shards for shard in shards]
        if any(map(lasts, self._silent_until.copy().values())):
            # That lender may have more of them, and finding each in turn would take a scan.
            for shard in np.flatnonzero(exists).tolist():
                self.readable(shard)
        silent = np.array([lasts(self._silent_until.get(shard)) for shard in shards])
        silent |= ~exists & lasts(self._room_silent_until)
        reachable = np.array([now >= self._unreachable_until.get(shard, 0) for shard in shards])
        allowed = reachable & ~silent & (exists | (now >= self._no_room_until))
        if self._directory.is_silent and len(self._shards) < len(shards):
            # The shards that cannot be opened may have room, or older blocks.
            return allowed & [shard in self._shards for shard in shards], silent, False
        return allowed, silent, True

    def empty(self, shard: int) -> None:
        slots = self._layout.slots_of(shard)
        self.index.free(np.arange(slots.start, slots.stop))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._directory.finish(self._held.close)

    def _unless_out_of_reach(self, shard: int, *, create: bool) -> Region | None:
        if shard not in self._shards and (
            lasts(self._silent_until.get(shard))
            or time.monotonic() < self._unreachable_until.get(shard, 0)
        ):
            return None
        try:
            region = self._shard(shard, create=create)
            region._check_answering()
        except Silent as silence:
            self._silent_until[shard] = silence.over
            self._on_silence(silence)
        except (PathUnavailable, StoreError) as error:
            self._mark_unreachable(shard, error)
        else:
            return region
        return None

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
                    self._directory.finish(region.close)
                    self._directory.run(delete, self._pool, region.id)
                    region = self._open(name, size if create else None)
                self._shards[shard] = self._held.enter_context(region)
            return self._shards[shard]

    def _open(self, name: str, size: int | None) -> Region:
        return self._directory.run(self._open_or_make, name, size)

    def _open_or_make(self, name: str, size: int | None) -> Region:
        self._pool._directory.check_up()
        try:
            return self._pool._open(name, "rwa", MAX_SILENCE)
        except RegionNotFound:
            if size is None:
                raise
        try:
            return self._pool._alloc(size, name, 1, exist_ok=True, max_silence=MAX_SILENCE)
        except Silent as silence:
            self._room_silent_until = silence.over
            raise

    def _mark_unreachable(self, shard: int, error: Error) -> None:
        if not self._unreachable_until:
            log.warning("KV cache %r has shards that are out of reach: %s", self._cache, error)
        # With no directory, no other shard would open either. Those that are open still work.
        others = range(self._layout.shards) if isinstance(error, StoreError) else [shard]
        for each in {*others}.difference(self._shards):
            self._unreachable_until[each] = time.monotonic() + RETRY_DELAY
