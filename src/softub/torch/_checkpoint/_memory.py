"""A series of checkpoints as regions of the pool.

A save makes the region KEY, its head, then KEY.RANK for each rank's data and KEY.index for the
metadata. It commits with one compare-and-swap in the head. Whoever clears away an unfinished save
swaps the same word first, so a save is either committed or cleared, and never both.
"""

import functools
import json
import struct
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from softub._base import Error
from softub.memory import LeaseExpired, Pool, Region, RegionNotFound, Site
from softub.torch._checkpoint._records import VERSION, Key, Summary, check_version

INDEX = "index"

# The version, the state and the length of the summary that follows.
_HEAD = struct.Struct("<QQQ")
_HEAD_SIZE = 4096
_STATE_AT = 8
_OPEN, _COMMITTED, _ABANDONED = range(3)


@dataclass
class PoolSave:
    """What the pool has of one save."""

    # The state of each region, by what follows the key in its name. The head is "".
    regions: dict[str, str] = field(default_factory=dict)
    summary: Summary | None = None
    # Known not to be committed, as opposed to out of reach.
    unfinished: bool = False

    @property
    def whole(self) -> bool:
        intact = sum(state not in ("lost", "making") for state in self.regions.values())
        return self.summary is not None and intact == 1 + self.summary.parts


class Memory:
    def __init__(self, pool: Pool, series: str, copies: int) -> None:
        self.pool = pool
        self._series = series
        self._copies = copies

    def scan(self) -> dict[Key, PoolSave]:
        saves: dict[Key, PoolSave] = defaultdict(PoolSave)
        for region in self.pool.describe()["regions"]:
            series, _, rest = (region["name"] or "").partition("@")
            stem, _, part = rest.partition(".")
            if key := Key.parse(self._series, f"{series}@{stem}"):
                saves[key].regions[part] = region["state"]
        for key, found in saves.items():
            if "" not in found.regions:
                found.unfinished = True
            elif found.regions[""] not in ("lost", "making"):
                # Another process may be removing it.
                with suppress(RegionNotFound, LeaseExpired):
                    found.summary = self._summary(key)
                    found.unfinished = found.summary is None
        return dict(saves)

    def begin(self, key: Key) -> None:
        with self.pool.alloc(_HEAD_SIZE, str(key), copies=self._copies) as head:
            head.write(_HEAD.pack(VERSION, _OPEN, 0)[:_STATE_AT])

    def has(self, key: Key) -> bool:
        try:
            self.pool.open(str(key), "r").close()
        except RegionNotFound:
            return False
        return True

    def make(self, key: Key, part: int | str, nbytes: int) -> Region:
        return self.pool.alloc(nbytes, f"{key}.{part}", copies=self._copies)

    def open(self, key: Key, part: int | str) -> Region:
        return self.pool.open(f"{key}.{part}", "r")

    def commit(self, key: Key, summary: Summary) -> None:
        text = summary.encode()
        with suppress(RegionNotFound, LeaseExpired), self.pool.open(str(key)) as head:
            head.write([struct.pack("<Q", len(text)), text], _STATE_AT + 8)
            if head.compare_swap(_STATE_AT, _OPEN, _COMMITTED) != _ABANDONED:
                return
        raise Error(
            f"save of {key}: a later save of this series has ended it; wait for each save before "
            "the next, and give each job a name of its own"
        )

    def abandon(self, key: Key, found: PoolSave) -> None:
        """Remove it, unless it has been committed."""
        with suppress(RegionNotFound, LeaseExpired), self.pool.open(str(key)) as head:
            if head.compare_swap(_STATE_AT, _OPEN, _ABANDONED) == _COMMITTED:
                return
        self.remove(key, found)

    def remove(self, key: Key, found: PoolSave) -> None:
        # The head goes first, so that what a crash leaves is recognised as unfinished.
        for part in sorted(found.regions):
            with suppress(RegionNotFound):
                self.pool.delete(f"{key}.{part}" if part else str(key))

    def __reduce__(self) -> tuple[Any, ...]:
        # async_save may hand its writer to a process of its own.
        site = json.dumps(asdict(self.pool._site))
        return _reopen, (site, self.pool._tenant, self._series, self._copies)

    def _summary(self, key: Key) -> Summary | None:
        with self.pool.open(str(key), "r") as head:
            version, state, _ = _HEAD.unpack(head.read(_HEAD.size))
            # Zero if its creator died at once.
            check_version(key, version or VERSION)
            if state != _COMMITTED:
                return None
            # Read again, since the summary is sure to be complete only after the commit is seen.
            data = head.read(_HEAD_SIZE)
        return Summary.decode(key, data[_HEAD.size :][: _HEAD.unpack_from(data)[2]])


@functools.cache
def _reopen(described: str, tenant: str, series: str, copies: int) -> Memory:
    site = Site(**json.loads(described))
    pool = Pool(site.open_device(), site.pool, store=site.store, tenant=tenant)
    return Memory(pool, series, copies)
