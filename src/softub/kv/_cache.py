"""The handle on a KV cache."""

import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from softub._base import Closed, Error, InvalidSetting, PeerLost, Resource, Stopwatch, public
from softub._core import Data
from softub.kv import _regions, _types
from softub.kv._blocks import Batch, Blocks
from softub.kv._directory import DirectoryCalls, DirectorySilent
from softub.kv._index import Index, generation_of
from softub.kv._keys import Key, digests_of
from softub.kv._layout import Layout
from softub.kv._regions import MAX_SILENCE, RETRY_DELAY, Regions, log
from softub.kv._staging import LocalFailure, Staging
from softub.kv._table import Rows, Words
from softub.memory import LeaseExpired, Pool, PoolExhausted, QuotaExceeded, RegionNotFound, Silent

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
_ATTEMPTS = 3
_POLL_INTERVAL = 0.5
# A put that is quicker than this does not spend a round trip on asking what it has overlapped.
_BRIEF = 0.02
# What moves at once: enough to fill the wire, and still in the CPU's cache for its checksum.
_BATCH_BYTES = 4 << 20


@public("softub.kv")
class KVCache(Resource):
    """Blocks of `block_bytes` by key, in up to `size` bytes of a pool. Any thread may use it.

    Every process that gives the same pool and name has the same cache, which stays until `delete`.
    A silent lender costs misses while it is silent, and a dead one its blocks. Neither raises.
    """

    def __init__(self, pool: Pool, name: str, *, size: int | str, block_bytes: int | str) -> None:
        self._pool = pool
        self._name = _checked(pool, name)
        self._layout = Layout.of(size, block_bytes)
        self._batch_blocks = max(1, _BATCH_BYTES // self.block_bytes)
        self._staging = Staging(self.block_bytes, self._batch_blocks)
        self._directory = DirectoryCalls(pool)
        self._lock = threading.Lock()
        self._counting = threading.Lock()
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._closed = False
        self._retry_at = 0.0
        self._regions: Regions | None = None
        self._reported: weakref.WeakSet[threading.Event] = weakref.WeakSet()
        try:
            self._start()
        except (PeerLost, LeaseExpired):
            with suppress(DirectorySilent):
                self._discard_lost()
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
        """How many of `keys`, from the first on, it has within reach. That counts as a use."""
        digests = digests_of(keys)
        length = 0

        def work(regions: Regions) -> None:
            nonlocal length
            found = regions.index.find(digests)
            present = np.unique(found.keys[regions.within_reach(found.slots)])
            count = int(np.count_nonzero(present == np.arange(len(present))))
            if count:
                stamps, leading = regions.index.new_stamps(count), found.keys < count
                regions.index.touch(found.slots[leading], stamps[found.keys[leading]])
            length = count

        self._run(work)
        return length

    def get(self, keys: Iterable[Key], out: Iterable[Data]) -> list[bool]:
        """Fill each of `out` with its key's block, and return which were hits.

        A block that was put with another element type or shape is a miss. After a miss, that
        buffer may hold anything.
        """
        digests = digests_of(keys)
        blocks = Blocks(digests, out, self.block_bytes, writable=True)
        hits = np.zeros(len(digests), bool)

        def work(regions: Regions) -> None:
            index = regions.index
            found = index.find(digests)
            wanted, firsts = np.unique(found.keys, return_index=True)
            if not len(wanted):
                return
            slots, checksums = found.slots[firsts], found.checksums[firsts]
            stamps = index.new_stamps(len(digests))
            index.touch(slots, stamps[wanted])

            def batches() -> Iterator[Batch]:
                for shard, rows, offsets in self._batches(slots):
                    if region := regions.readable(shard):
                        # An earlier attempt's bytes are about to be replaced.
                        hits[wanted[rows]] = False
                        yield Batch(region, offsets, wanted[rows], rows)

            def check(batch: Batch, hashes: Words) -> None:
                here, codes = batch.numbers, hashes ^ checksums[batch.rows]
                hits[here] = codes == blocks.codes[here]
                if not hits[here].all():
                    hits[here], mismatched = _types.compare(codes, blocks.codes[here])
                    self._count_mismatched(int(mismatched.sum()))
                    if len(wrong := batch.rows[~hits[here] & ~mismatched]):
                        self._count(overwritten=len(wrong))
                        index.forget(slots[wrong], checksums[wrong])

            with self._staging.mover(blocks, len(wanted)) as move:
                move(batches(), generation_of(int(stamps[0])), check)

        self._run(work)
        answers: list[bool] = hits.tolist()
        self._count(hits=sum(answers), misses=len(answers) - sum(answers))
        return answers

    def put(self, keys: Iterable[Key], blocks: Iterable[Data]) -> list[bool]:
        """Store a block for each key, and return which keys it has within reach.

        It evicts to make room, and if not all fit, the first ones are stored. A key that it has
        already keeps its bytes.
        """
        given = digests_of(keys)
        data = Blocks(given, blocks, self.block_bytes, writable=False)
        first_with: dict[bytes, int] = {}
        firsts = [first_with.setdefault(key.tobytes(), place) for place, key in enumerate(given)]
        places = np.array(list(first_with.values())[: self.capacity], np.int64)
        digests = given[places]
        present, progress = np.zeros(len(given), bool), _Progress()

        def work(regions: Regions) -> None:
            index = regions.index
            found, stamps = index.find(digests), index.new_stamps(len(digests))
            generation = generation_of(progress.first_stamp(index, stamps))
            index.touch(found.slots, stamps[found.keys])
            present[:] = False
            present[places[found.keys[regions.within_reach(found.slots)]]] = True
            absent = np.ones(len(digests), bool)
            absent[found.keys] = False
            if not len(new := np.flatnonzero(absent)):
                return
            with self._staging.mover(data, len(new)) as move:
                slots, evicted = index.claim(
                    stamps[new], int(stamps[-1]), regions.writable, regions.candidates
                )
                self._count(evicted=evicted)
                if not len(new := places[new[: len(slots)]]):
                    return
                checksums = data.codes[new]

                def note(batch: Batch, hashes: Words) -> None:
                    checksums[batch.rows] ^= hashes
                    progress.step()

                batches = (
                    Batch(regions.borrow(shard), offsets, new[rows], rows)
                    for shard, rows, offsets in self._batches(slots)
                )
                try:
                    move(batches, generation, note)
                except (Error, LocalFailure):
                    with suppress(Error):
                        index.free(slots)
                    raise
            if progress.is_overtaken(index):
                index.free(slots)
                return
            linked = index.publish(slots, given[new], checksums)
            if progress.is_overtaken(index):
                index.forget(slots, checksums)
                return
            present[new] = linked
            self._count(stored=int(present[new].sum()))

        self._run(work if len(places) else lambda regions: None, create=True)
        stored: list[bool] = present[firsts].tolist()
        self._count(not_stored=len(stored) - sum(stored))
        return stored

    def remove(self, keys: Iterable[Key]) -> None:
        """Drop those of these keys that it has. It waits while the index is silent."""
        digests = digests_of(keys)
        self._run(lambda regions: regions.index.remove(digests), must=True)

    def clear(self) -> None:
        """Drop every block, those on their way too. It waits while the index is silent."""
        self._run(lambda regions: regions.index.clear(), must=True)

    def counters(self) -> dict[str, int]:
        """Totals for this handle."""
        with self._counting:
            return dict(self._counts)

    def close(self) -> None:
        """Let go of it. Its blocks stay for others."""
        with self._lock:
            self._closed = True
            regions, self._regions = self._regions, None
        self._staging.close()
        if regions:
            regions.close()

    @staticmethod
    def delete(pool: Pool, name: str) -> None:
        """Give a cache's memory back, if there is one of that name. A later put makes it anew."""
        for region in _regions.listed(pool, _checked(pool, name)).values():
            _regions.delete(pool, region["id"])

    def _start(self) -> None:
        """Open it, and refuse now if it has no room for a single block."""
        try:
            regions = self._open(create=True)
        except Silent as silence:
            self._report(silence)
            return
        try:
            regions.borrow(0)
        except Silent as silence:
            self._report(silence)
        except (PoolExhausted, QuotaExceeded):
            if _regions.listed(self._pool, self._name).keys() <= {None}:
                regions.close()
                _regions.delete(self._pool, _regions.index_name(self._name))
                raise
        except BaseException:
            regions.close()
            raise
        self._regions = regions

    def _open(self, *, create: bool) -> Regions:
        return Regions(
            self._pool,
            self._directory,
            self._name,
            self._layout,
            create=create,
            on_silence=self._report,
        )

    def _discard_lost(self) -> None:
        self._directory.run(_regions.discard_lost, self._pool, self._name, self._layout)

    def _run(
        self, work: Callable[[Regions], None], *, create: bool = False, must: bool = False
    ) -> None:
        """Do `work`, again after a failure. Unless it `must` be done, giving up raises nothing."""
        attempts, waited = _ATTEMPTS, Stopwatch() if must else None
        while attempts:
            regions = None
            try:
                with self._lock:
                    if self._closed:
                        raise Closed(f"the KV cache {self._name!r} is closed; make another KVCache")
                    if time.monotonic() < self._retry_at and not must:
                        return
                    regions = self._regions = self._regions or self._open(create=create)
                return work(regions)
            except RegionNotFound:
                return
            except InvalidSetting:
                raise
            except LocalFailure as failure:
                raise failure.kind(*failure.args) from None
            except Silent as silence:
                self._report(silence)
                if waited:
                    # Unlike a lender, the directory is never given up.
                    is_late = waited.read() > self._pool.device.timeout
                    if is_late and isinstance(silence, DirectorySilent):
                        raise
                    silence.over.wait(_POLL_INTERVAL)
                else:
                    attempts -= 1  # the next one goes around that lender
            except Error as error:
                self._recover(regions, error)
                if not (attempts := attempts - 1):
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
                self._discard_lost()
            except Closed:
                raise
            except Error as also:
                log.warning("KV cache %r cannot look for lost lenders: %s", self._name, also)
            finally:
                if failed:
                    failed.close()
        self._count(failures=1)
        log.warning("KV cache %r may have lost blocks: %s", self._name, error)

    def _report(self, silence: Silent) -> None:
        with self._counting:
            if silence.over in self._reported:
                return
            self._reported.add(silence.over)
        log.warning("KV cache %r misses some blocks while %s", self._name, silence)

    def _count_mismatched(self, count: int) -> None:
        if count and not self.counters()["mismatched"]:
            log.warning(
                "KV cache %r misses blocks that were put with another element type or shape; get "
                "them as they were put, and give each model a salt of its own",
                self._name,
            )
        self._count(mismatched=count)

    def _batches(self, slots: Rows) -> Iterator[tuple[int, Rows, Rows]]:
        """Groups that share a shard: its number, their rows in `slots`, and their offsets in it."""
        order = np.argsort(slots)
        shards, within = np.divmod(slots, self._layout.shard_slots)
        for group in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            for start in range(0, len(group), self._batch_blocks):
                rows = group[start : start + self._batch_blocks]
                yield int(shards[rows[0]]), rows, within[rows] * self.block_bytes

    def _count(self, **amounts: int) -> None:
        with self._counting:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def __repr__(self) -> str:
        return f"<KVCache {self._name!r} of {self.capacity:,} blocks of {self.block_bytes:,} bytes>"


class _Progress:
    """Tells a put that it has overlapped a `clear`, or has slept through a `remove`.

    The index does not say which keys were removed, so only a put that has stalled gives way to
    that. One that misses a clear leaves blocks that `lookup` counts, and the first `get` drops.
    """

    def __init__(self) -> None:
        self._began = self._stepped_at = time.monotonic()
        self._longest_step = 0.0
        # By the index's id, since one that is made anew has a new clock.
        self._first_stamps: dict[str, int] = {}

    def first_stamp(self, index: Index, stamps: Words) -> int:
        """That of its first attempt."""
        return self._first_stamps.setdefault(index.id, int(stamps[0]))

    def step(self) -> None:
        before, self._stepped_at = self._stepped_at, time.monotonic()
        self._longest_step = max(self._longest_step, self._stepped_at - before)

    def is_overtaken(self, index: Index) -> bool:
        self.step()
        if self._stepped_at - self._began < _BRIEF:
            return False
        cleared, removed = index.drops_since(self._first_stamps[index.id])
        return cleared or (removed and self._longest_step > MAX_SILENCE)


def _checked(pool: Pool, name: str) -> str:
    if not isinstance(pool, Pool):
        raise TypeError(f"expected a softub.memory.Pool, got {type(pool).__name__}")
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,39}", name):
        raise ValueError(f"a KV cache's name is 1 to 39 letters, digits and . _ -, got {name!r}")
    return name
