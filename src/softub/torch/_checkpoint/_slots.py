"""The regions that hold a save's data, and that a later save takes over once it is pruned.

A region's first word has the stamp of the save that it holds, and counts the loads of it. So a save
never writes over bytes that are being read, and a load never reads another save's.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from softub._base import Error, PeerLost
from softub._coord import in_background
from softub.memory import (
    LeaseExpired,
    Pool,
    PoolExhausted,
    QuotaExceeded,
    Region,
    RegionExists,
    RegionNotFound,
    State,
    footprint,
)
from softub.torch._checkpoint._records import Key, Placement

# Where the data starts.
HEADER = 64
_COUNT_BITS = 24
_MAX_OPEN = 32


class Slots:
    def __init__(self, pool: Pool, copies: int | None) -> None:
        """copies: as `Checkpoints` was given it."""
        self._pool = pool
        self._copies = copies
        self._lock = threading.Lock()
        # Handles stay open between saves, since mapping memory takes longer than filling it.
        self._open: dict[str, Region] = {}
        weakref.finalize(self, _close_later, self._open).atexit = False

    @contextmanager
    def writing(
        self, key: Key, placement: Placement, part: int | str, nbytes: int
    ) -> Iterator[Region]:
        """A region of `nbytes` or more, which counts the header."""
        name, is_new = f"{placement.slot}.{part}", False
        while not (region := self._take_over(key, name, nbytes, placement.copies)):
            # A directory that is being rebuilt shows the name as free, and then as taken.
            with suppress(RegionExists):
                region, is_new = self.alloc(footprint(nbytes), name, placement.copies), True
                break
        try:
            if is_new:
                region.write(_stamp(key).to_bytes(8, "little"))
            yield region
        except BaseException:
            region.close()
            raise
        with self._lock:
            self._open[name] = region
            oldest = [*self._open][:-_MAX_OPEN]
        self._close(lambda region: region.name in oldest)

    @contextmanager
    def reading(self, key: Key, placement: Placement | None, part: int | str) -> Iterator[Region]:
        if placement is None:
            with self._pool.open(f"{key}.{part}", "r") as region:
                yield region
            return
        with self._pool.open(f"{placement.slot}.{part}", "ra") as region:
            word = repeat_if_in_doubt(lambda: region.fetch_add(0, 1))
            try:
                if word >> _COUNT_BITS != _stamp(key) >> _COUNT_BITS:
                    raise RegionNotFound(f"a later save has taken the region {region.name!r}")
                yield region
            finally:
                # A count that stays too high only keeps the region from being used again.
                with suppress(Error):
                    region.fetch_add(0, -1)

    def alloc(self, nbytes: int, name: str, copies: int) -> Region:
        if copies > 1 and self._copies is None:
            with suppress(PoolExhausted, QuotaExceeded):
                return self._pool.alloc(nbytes, name, copies=copies)
        return self._pool.alloc(nbytes, name, copies=self._copies or 1)

    def close_deleted(self) -> None:
        self._close_unlisted(self._pool._state())

    def close(self) -> None:
        self._close(lambda region: True)

    def _close_unlisted(self, state: State) -> None:
        self._close(lambda region: region.id not in state.regions)

    def _close(self, unwanted: Callable[[Region], bool]) -> None:
        with self._lock:
            names = [name for name, region in self._open.items() if unwanted(region)]
            regions = [self._open.pop(name) for name in names]
        for region in regions:
            region.close()

    def _take_over(self, key: Key, name: str, nbytes: int, copies: int) -> Region | None:
        """With None, there is no region of that name any more."""
        self._close_unlisted(state := self._pool._state())
        if (record := state.named(name)) is None:
            return None
        with self._lock:
            region = self._open.pop(name, None)
        # A rank that has moved to another host is better off with lenders near that.
        is_near = record.creator.host == self._pool._me.host
        is_sound = all(len(state.live_copies(stripe)) == copies for stripe in record.stripes)
        if is_near and is_sound and nbytes <= record.size <= footprint(nbytes + nbytes // 8):
            with suppress(LeaseExpired, RegionNotFound, PeerLost):
                region = region or self._pool.open(name)
                if not region.atomic("swap", 0, _stamp(key)) % (1 << _COUNT_BITS):
                    return region
        if region:
            region.close()
        with suppress(RegionNotFound):
            self._pool.delete(record.id)
        return None


def repeat_if_in_doubt(atomic: Callable[[], int]) -> int:
    """For one that does no harm twice. It raises if one of two copies is lost while it runs."""
    with suppress(PeerLost):
        return atomic()
    return atomic()


def _stamp(key: Key) -> int:
    return (key.number % (1 << 16) << 24 | int(key.token, 16)) << _COUNT_BITS


def _close_later(regions: dict[str, Region]) -> None:
    # The collector may run in a thread that holds one of the pool's locks.
    for region in regions.values():
        in_background(region.close)
