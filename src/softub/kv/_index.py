"""Which slot holds which key, and when each was last used. docs/guides/kv-cache.md has the layout.

It has no locks, so a process may stop or die between any two steps. The worst that a
race leaves is a tag that does not match its slot's bytes, which the checksum detects.
"""

import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from softub._base import InvalidSetting
from softub.kv._keys import Digests
from softub.kv._layout import Layout
from softub.kv._table import Rows, Table, Words
from softub.memory import Region

_MAGIC = int.from_bytes(b"softKV", "little")
_VERSION = 1
_CLOCK, _LAST_REMOVAL, _HEADER = 24, 32, 64
# The clock's upper bits count the times that the cache has been cleared.
_GENERATION = 1 << 44
# With two keys to a bucket on average, about one put in 2,000 million finds its bucket full.
_WAYS, _KEYS_PER_BUCKET = 16, 2
_TAG_WORDS, _CHECKSUM = 3, 2
_SLOT_BITS = 32
_SLOT_MASK = (1 << _SLOT_BITS) - 1
# How long a handle may overlook slots that others have freed.
_RESCAN_AFTER = 1.0
_MAX_SCANS = 8
# Nothing is evicted while more than this share of the slots is empty, and only silent.
_SILENT_ROOM = 1 / 16

Mask: TypeAlias = NDArray[np.bool_]
# Given the shards that have been used: those to look in, the silent ones, and whether to evict.
_Choose: TypeAlias = Callable[[Mask], tuple[Mask, Mask, bool]]


class Found(NamedTuple):
    """A row for each match, in the order of the keys. Racing puts may leave a key two."""

    keys: Rows
    slots: Rows
    checksums: Words


def generation_of(stamp: int) -> int:
    """It seeds a block's hash, so one that was on its way during a `clear` is never a hit."""
    return stamp // _GENERATION


def size_of(layout: Layout) -> int:
    return _HEADER + 8 * ((1 + _TAG_WORDS) * layout.capacity + _WAYS * _buckets(layout))


def _buckets(layout: Layout) -> int:
    return -(-layout.capacity // _KEYS_PER_BUCKET)


class Index:
    def __init__(self, region: Region, layout: Layout) -> None:
        self.id = region.id
        self._region = region
        self._layout = layout
        self._stamps = Table(region, _HEADER, layout.capacity, 1)
        self._tags = Table(region, self._stamps.end, layout.capacity, _TAG_WORDS)
        self._buckets = Table(region, self._tags.end, _buckets(layout), _WAYS)
        self._claiming = threading.Lock()
        # The slots that were oldest at the last scan, oldest first, and their stamps then.
        self._oldest: Rows = np.empty(0, np.int64)
        self._ages: Words = np.empty(0, np.uint64)
        self._rescan_at = 0.0

    def check_header(self) -> None:
        """Fill in the header where it is blank, or raise if it describes another cache."""
        name, layout = self._region.name, self._layout
        mine = (_VERSION << 48 | _MAGIC, layout.block_bytes, layout.size)
        fits = self._region.size == size_of(layout)
        header = self._region.read(min(_CLOCK, self._region.size)).ljust(_CLOCK)
        first, block_bytes, size = np.frombuffer(header, "<u8").tolist()
        if fits and first in (0, mine[0]):
            first, block_bytes, size = self._fill_in(mine)
        if first & (1 << 48) - 1 != _MAGIC:
            problem = "it is not the index of a KV cache of this size; choose another name"
        elif first != mine[0]:
            problem = (
                f"its layout has version {first >> 48}, and this softub knows version {_VERSION}; "
                "use one softub everywhere, or another name"
            )
        elif (first, block_bytes, size) != mine or not fits:
            problem = (
                f"it has block_bytes={block_bytes} and size={size}, not {layout.block_bytes} and "
                f"{layout.size}; ask for the same, or remove it with KVCache.delete"
            )
        else:
            return
        raise InvalidSetting(f"opening the KV cache in region {name!r}: {problem}")

    def _fill_in(self, mine: tuple[int, ...]) -> list[int]:
        words: list[int] = []
        for place, word in enumerate(mine):
            agreed = tuple(words) == mine[:place]
            held = self._region.compare_swap(8 * place, 0, word if agreed else 0)
            words.append(held or word)
        return words

    def find(self, digests: Digests) -> Found:
        entries = self._buckets.read(self._bucket_of(digests))
        alike = (entries >> _SLOT_BITS == _fingerprint(digests)[:, None]) & (entries != 0)
        keys, ways = np.nonzero(alike)
        slots = _slot_of(entries[keys, ways])
        tags = self._tags.read(slots)
        same = (tags[:, :_CHECKSUM] == digests[keys]).all(axis=1) & (tags[:, _CHECKSUM] != 0)
        return Found(keys[same], slots[same], tags[same, _CHECKSUM])

    def new_stamps(self, count: int) -> Words:
        """Descending stamps, so that a prefix outlasts the blocks that are useless without it."""
        now = self._region.fetch_add(_CLOCK, count)
        return np.arange(count, 0, -1, dtype=np.uint64) + np.uint64(now)

    def drops_since(self, stamp: int) -> tuple[bool, bool]:
        """Whether there has been a `clear`, and whether a `remove`, since that stamp was taken."""
        now, removal = struct.unpack("<2Q", self._region.read(16, _CLOCK))
        return generation_of(now) != generation_of(stamp), removal > stamp

    def touch(self, slots: Rows, stamps: Words) -> None:
        self._stamps.write(slots, stamps)

    def claim(
        self,
        stamps: Words,
        before: int,
        usable: Callable[[int], bool],
        choose: _Choose,
    ) -> tuple[Rows, int]:
        """Empty the slots that were used longest ago, one for each stamp if there are enough.

        before: slots with this stamp or a later one are left alone.
        usable: whether a shard can be written to now.
        Return the slots in ascending order, and how many of them had been in use.
        """
        won: list[int] = []
        evicted = scans = lost = 0
        with self._claiming:
            if time.monotonic() > self._rescan_at:
                self._oldest = self._oldest[:0]
            while len(won) < len(stamps):
                if not len(self._oldest):
                    scans += 1
                    if scans > _MAX_SCANS or not self._scan(len(stamps), before, choose):
                        break
                # Most of what other writers took is found out by one read, not by an atomic each.
                wanted = len(stamps) - len(won)
                count = 2 * wanted + 64
                slots, ages = self._oldest[:count], self._ages[:count]
                unchanged = (self._stamps.read(slots)[:, 0] == ages) & (ages < before)
                places = np.flatnonzero(unchanged)[:wanted]
                if len(places) == wanted:
                    count = int(places[-1]) + 1
                shards = (slots[places] // self._layout.shard_slots).tolist()
                for shard in dict.fromkeys(shards):
                    if not usable(shard):
                        places, count = places[: shards.index(shard)], len(self._oldest)
                        break
                slots, ages = slots[places], ages[places]
                mine = self._stamps.swap(slots, 0, ages, stamps[len(won) :][: len(slots)]) == ages
                won += slots[mine].tolist()
                evicted += int(np.count_nonzero(ages[mine]))
                lost += int(np.count_nonzero(~mine))
                self._oldest, self._ages = self._oldest[count:], self._ages[count:]
        taken = np.array(sorted(won), np.int64)
        self._tags.zero(taken)
        if lost or won != sorted(won):
            self.touch(taken, stamps[: len(taken)])
        return taken, evicted

    def _scan(self, wanted: int, before: int, choose: _Choose) -> int:
        """A use only raises a stamp, so those that keep theirs stay the oldest of all."""
        layout = self._layout
        ages = self._stamps.read_all()[:, 0]
        used = np.logical_or.reduceat(ages, np.arange(0, layout.capacity, layout.shard_slots))
        *masks, may_evict = choose(used)
        allowed, silent = (mask.repeat(layout.shard_slots)[: layout.capacity] for mask in masks)
        if not may_evict or np.count_nonzero(ages[silent] == 0) > _SILENT_ROOM * layout.capacity:
            allowed &= ages == 0
        slots = np.flatnonzero(allowed & (ages < before))
        # Empty slots go in order, so that a shard is borrowed only when those before it are full.
        ticks = (ages[slots] & np.uint64(_GENERATION - 1)).astype(np.int64)
        rank = np.where(ticks == 0, slots - layout.capacity, ticks)
        keep = 2 * wanted + layout.capacity // 16 + 1024
        if keep < len(slots):
            best = np.argpartition(rank, keep)[:keep]
            slots, rank = slots[best], rank[best]
        self._oldest = slots[np.argsort(rank)]
        self._ages = ages[self._oldest]
        self._rescan_at = time.monotonic() + _RESCAN_AFTER
        return len(slots)

    def publish(self, slots: Rows, digests: Digests, checksums: Words) -> Mask:
        """Make slots that have their bytes findable, and return which keys now are."""
        self._tags.write(slots, np.column_stack([digests, checksums]))
        buckets = self._bucket_of(digests)
        entries = self._buckets.read(buckets)
        mine = _fingerprint(digests) << _SLOT_BITS | slots.astype(np.uint64) + 1
        # Writers of one key try the same ways in the same order, and so meet.
        ways = (digests[:, 1] % _WAYS).astype(np.int64)
        linked, spare = np.zeros(len(slots), bool), np.ones(len(slots), bool)
        for _ in range(4 * _WAYS):
            if not len(waiting := np.flatnonzero(~linked)):
                break
            seen = entries[waiting, ways[waiting]]
            # An eviction leaves its entry behind, for whoever needs the place to find it stale.
            tags = np.zeros((len(seen), _TAG_WORDS), np.uint64)
            tags[seen != 0] = self._tags.read(_slot_of(seen[seen != 0]))
            live = (_fingerprint(tags) == seen >> _SLOT_BITS) & (tags[:, _CHECKSUM] != 0)
            same = live & (tags[:, :_CHECKSUM] == digests[waiting]).all(axis=1)
            linked[waiting[same]] = True
            spare[waiting[seen == mine[waiting]]] = False
            ways[waiting[live]] = (ways[waiting[live]] + 1) % _WAYS
            keys, old = waiting[~live], seen[~live]
            held = self._buckets.swap(buckets[keys], ways[keys], old, mine[keys])
            entries[keys, ways[keys]] = held
            linked[keys], spare[keys] = held == old, held != old
        self.free(slots[spare])
        return linked

    def forget(self, slots: Rows, checksums: Words) -> None:
        """Free those of these slots that have not been given to another block since."""
        self._release(slots[self._tags.swap(slots, _CHECKSUM, checksums, 0) == checksums])

    def remove(self, digests: Digests) -> None:
        (stamp,) = self.new_stamps(1).tolist()
        self._region.atomic("umax", _LAST_REMOVAL, stamp)
        found = self.find(digests)
        self.forget(found.slots, found.checksums)

    def clear(self) -> None:
        self._region.fetch_add(_CLOCK, _GENERATION)
        self.free(np.arange(self._layout.capacity))

    def free(self, slots: Rows) -> None:
        if len(slots):
            self._tags.zero(slots)
            self._release(slots)

    def _release(self, slots: Rows) -> None:
        if len(slots):
            self._stamps.zero(slots)
            self._rescan_at = 0.0

    def _bucket_of(self, digests: Digests) -> Rows:
        return (digests[:, 0] % self._buckets.rows).astype(np.int64)


def _fingerprint(digests: Digests) -> Words:
    """The part of a digest that its bucket's entry has."""
    return digests[:, 1] >> np.uint64(_SLOT_BITS)


def _slot_of(entries: Words) -> Rows:
    return (entries & _SLOT_MASK).astype(np.int64) - 1
