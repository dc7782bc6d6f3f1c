"""The handle on a KV cache."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from softub._base import Closed, Error, InvalidSetting, PeerLost, Resource, public
from softub._core import Data
from softub.kv import _blocks, _regions
from softub.kv._keys import Key, digests_of
from softub.kv._layout import Layout
from softub.kv._regions import RETRY_DELAY, Regions, log
from softub.kv._table import Rows
from softub.memory import LeaseExpired, Pool, PoolExhausted, QuotaExceeded, RegionNotFound

_COUNTERS = ("hits", "misses", "overwritten", "stored", "not_stored", "evicted", "failures")
_ATTEMPTS = 3
# What moves at once: enough to fill the wire, and still in the CPU's cache for its checksum.
_BATCH_BYTES = 4 << 20


@public("softub.kv")
class KVCache(Resource):
    """Blocks of `block_bytes` by key, in up to `size` bytes of a pool. Any thread may use it.

    Every process that gives the same pool and name has the same cache, which stays until `delete`.
    A lender that fails costs blocks, and raises nothing.
    """

    def __init__(self, pool: Pool, name: str, *, size: int | str, block_bytes: int | str) -> None:
        self._pool = pool
        self._name = _checked(pool, name)
        self._layout = Layout.of(size, block_bytes)
        self._lock = threading.Lock()
        self._counting = threading.Lock()
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._closed = False
        self._retry_at = 0.0
        self._regions: Regions | None = None
        try:
            self._start()
        except (PeerLost, LeaseExpired):
            _regions.discard_lost(pool, name, self._layout)
            self._start()

    @property
    def name(self) -> str:
        return self._name

    @property
    def block_bytes(self) -> int:
        return self._layout.block_bytes

    @property
    def capacity(self) -> int:
        """How many blocks it holds when it has all of its size."""
        return self._layout.capacity

    def lookup(self, keys: Iterable[Key]) -> int:
        """How many of `keys`, from the first on, it has now. That counts as a use of them."""
        digests = digests_of(keys)
        length = 0

        def work(regions: Regions) -> None:
            nonlocal length
            found = regions.index.find(digests)
            present = np.unique(found.keys)
            count = int(np.count_nonzero(present == np.arange(len(present))))
            if count:
                stamps, leading = regions.index.new_stamps(count), found.keys < count
                regions.index.touch(found.slots[leading], stamps[found.keys[leading]])
            length = count

        self._run(work)
        return length

    def get(self, keys: Iterable[Key], out: Iterable[Data]) -> list[bool]:
        """Fill each of `out` with its key's block, and return which were hits.

        After a miss, that buffer may hold anything.
        """
        digests, nbytes = digests_of(keys), self.block_bytes
        blocks = _blocks.blocks_of(digests, out, nbytes, writable=True)
        hits = np.zeros(len(blocks), bool)

        def work(regions: Regions) -> None:
            index = regions.index
            found = index.find(digests)
            wanted, firsts = np.unique(found.keys, return_index=True)
            if not len(wanted):
                return
            slots, checksums = found.slots[firsts], found.checksums[firsts]
            index.touch(slots, index.new_stamps(len(digests))[wanted])
            wrong = np.zeros(len(wanted), bool)
            for shard, rows, within in self._batches(slots):
                if region := regions.readable(shard):
                    here = wanted[rows]
                    hits[here] = False  # an earlier attempt's bytes are about to be replaced
                    batch = [blocks[key] for key in here]
                    actual = _blocks.move(region.read_many, within, batch, nbytes)
                    hits[here] = np.array(actual, np.uint64) == checksums[rows]
                    wrong[rows] = ~hits[here]
            if wrong.any():
                self._count(overwritten=int(wrong.sum()))
                index.forget(slots[wrong], checksums[wrong])

        self._run(work)
        answers: list[bool] = hits.tolist()
        self._count(hits=sum(answers), misses=len(answers) - sum(answers))
        return answers

    def put(self, keys: Iterable[Key], blocks: Iterable[Data]) -> list[bool]:
        """Store a block for each key, and return which keys it has. It evicts to make room.

        A key that it has already keeps its bytes. If not all fit, the first ones are stored.
        """
        given, nbytes = digests_of(keys), self.block_bytes
        data = _blocks.blocks_of(given, blocks, nbytes, writable=False)
        first_with: dict[bytes, int] = {}
        firsts = [first_with.setdefault(key.tobytes(), place) for place, key in enumerate(given)]
        places = list(first_with.values())[: self.capacity]
        digests = given[places]
        present = np.zeros(len(given), bool)

        def work(regions: Regions) -> None:
            index = regions.index
            found, stamps = index.find(digests), index.new_stamps(len(digests))
            index.touch(found.slots, stamps[found.keys])
            have = np.zeros(len(digests), bool)
            have[found.keys] = True
            present[places] = have
            if not len(new := np.flatnonzero(~have)):
                return
            slots, evicted = index.claim(
                stamps[new], int(stamps[-1]), regions.writable, regions.candidates
            )
            self._count(evicted=evicted)
            new = new[: len(slots)]
            checksums = np.empty(len(slots), np.uint64)
            try:
                for shard, rows, within in self._batches(slots):
                    batch = [data[places[key]] for key in new[rows]]
                    write = regions.borrow(shard).write_many
                    checksums[rows] = _blocks.move(write, within, batch, nbytes)
            except Error:
                with suppress(Error):
                    index.free(slots)
                raise
            have[new] = index.publish(slots, digests[new], checksums)
            present[places] = have
            self._count(stored=int(have[new].sum()))

        self._run(work if places else lambda regions: None, create=True)
        stored: list[bool] = present[firsts].tolist()
        self._count(not_stored=len(stored) - sum(stored))
        return stored

    def remove(self, keys: Iterable[Key]) -> None:
        """Drop those of these keys that it has."""
        digests = digests_of(keys)

        def work(regions: Regions) -> None:
            found = regions.index.find(digests)
            regions.index.forget(found.slots, found.checksums)

        self._run(work, must=True)

    def clear(self) -> None:
        """Drop every block, and keep the memory. A put that is under way may outlast this."""
        self._run(lambda regions: regions.index.free(np.arange(self.capacity)), must=True)

    def counters(self) -> dict[str, int]:
        """Totals for this handle."""
        with self._counting:
            return dict(self._counts)

    def close(self) -> None:
        """Let go of it. Its blocks stay for others."""
        with self._lock:
            self._closed = True
            regions, self._regions = self._regions, None
        if regions:
            regions.close()

    @staticmethod
    def delete(pool: Pool, name: str) -> None:
        """Give a cache's memory back, if there is one of that name. A later put makes it anew."""
        for region in _regions.listed(pool, _checked(pool, name)).values():
            _regions.delete(pool, region["id"])

    def _start(self) -> None:
        """Open it, and refuse now if it has no room for a single block."""
        regions = Regions(self._pool, self._name, self._layout, create=True)
        try:
            regions.borrow(0)
        except (PoolExhausted, QuotaExceeded):
            if _regions.listed(self._pool, self._name).keys() <= {None}:
                regions.close()
                _regions.delete(self._pool, _regions.index_name(self._name))
                raise
        except BaseException:
            regions.close()
            raise
        self._regions = regions

    def _run(
        self, work: Callable[[Regions], None], *, create: bool = False, must: bool = False
    ) -> None:
        """Do `work`, again after a failure. Unless it `must` be done, giving up raises nothing."""
        for attempt in range(1, _ATTEMPTS + 1):
            regions = None
            try:
                with self._lock:
                    if self._closed:
                        raise Closed(f"the KV cache {self._name!r} is closed; make another KVCache")
                    if time.monotonic() < self._retry_at and not must:
                        return
                    regions = self._regions = self._regions or Regions(
                        self._pool, self._name, self._layout, create=create
                    )
                return work(regions)
            except RegionNotFound:
                return
            except InvalidSetting:
                raise
            except Error as error:
                self._recover(regions, error)
                if attempt == _ATTEMPTS:
                    if must:
                        raise
                    self._retry_at = time.monotonic() + RETRY_DELAY

    def _recover(self, failed: Regions | None, error: Error) -> None:
        with self._lock:
            if self._closed:
                raise Closed(f"the KV cache {self._name!r} is closed; make another KVCache")
            if failed is not self._regions:
                return  # another thread has recovered
            self._regions = None
            try:
                _regions.discard_lost(self._pool, self._name, self._layout)
            except Closed:
                raise
            except Error as also:
                log.warning("KV cache %r cannot look for lost lenders: %s", self._name, also)
            finally:
                if failed:
                    failed.close()
        self._count(failures=1)
        log.warning("KV cache %r may have lost blocks: %s", self._name, error)

    def _batches(self, slots: Rows) -> Iterator[tuple[int, Rows, list[int]]]:
        """Groups that share a shard: its number, their rows in `slots`, and their slots in it."""
        batch_size = max(1, _BATCH_BYTES // self.block_bytes)
        order = np.argsort(slots)
        shards, within = np.divmod(slots, self._layout.shard_slots)
        for group in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            for start in range(0, len(group), batch_size):
                rows = group[start : start + batch_size]
                yield int(shards[rows[0]]), rows, within[rows].tolist()

    def _count(self, **amounts: int) -> None:
        with self._counting:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def __repr__(self) -> str:
        return f"<KVCache {self._name!r} of {self.capacity:,} blocks of {self.block_bytes:,} bytes>"


def _checked(pool: Pool, name: str) -> str:
    if not isinstance(pool, Pool):
        raise TypeError(f"expected a softub.memory.Pool, got {type(pool).__name__}")
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,39}", name):
        raise ValueError(f"a KV cache's name is 1 to 39 letters, digits and . _ -, got {name!r}")
    return name
