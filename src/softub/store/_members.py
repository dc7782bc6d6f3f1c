"""Keeping a handle's shards in step with the pool: opening, making and giving up their regions."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from softub._base import Closed, Error, InvalidSetting, PeerLost
from softub._core import RemoteSegment, StoreSession, StoreShard, take_error
from softub.memory import (
    SHARD_PREFIX,
    Listed,
    Listing,
    PlacedRegion,
    Pool,
    PoolExhausted,
    RegionExists,
    RegionNotFound,
    Silent,
)
from softub.store._sizing import Sizing

# The seconds for which a call waits for a silent lender, before it does without.
MAX_SILENCE = 0.4
# The seconds before a lender that could not give a shard is asked again.
_RETRY_DELAY = 5.0
# The seconds that a lender has to clear its `lost` mark, if only this process is cut off from it.
_LAST_CHANCE = 3.0
_POLL_INTERVAL = 0.01
# What a shard starts with, and what it does once its lender has found it damaged.
_MAGIC = b"softST\1\0"
_DAMAGED = bytes(byte ^ 0xFF for byte in _MAGIC)


def prefix_of(store: str) -> str:
    return f"{SHARD_PREFIX}{store}@"


def number_of(region: Listed) -> int:
    """Each new shard has a higher one than all before it."""
    suffix = region.name.rpartition("@")[2]
    return int(suffix) if suffix.isdecimal() and len(suffix) < 8 else 0


class Shard:
    """One that is open."""

    def __init__(self, listed: Listed, placed: PlacedRegion) -> None:
        self.listed, self.placed = listed, placed
        self.capacity = 0
        # It has failed a call, and is to be opened again.
        self.has_failed = False
        self._remote: RemoteSegment | None = None
        self._native: StoreShard | None = None

    def enter(self) -> StoreShard | None:
        """If it gives one, call `placed.leave` afterwards."""
        if self.has_failed or (remote := self.placed.enter()) is None:
            return None
        if remote is not self._remote:
            place = self.listed.place
            domains = [crc32(domain.encode()) for domain in place.domains]
            native = StoreShard(remote, number_of(self.listed), place.distance or 0, domains)
            native.free = self.free
            self._native, self._remote = native, remote
        return self._native

    @property
    def free(self) -> int:
        """As it last answered."""
        return self._native.free if self._native else 0

    def follow(self, listed: Listed) -> None:
        if listed != self.listed:
            self.listed, self._remote = listed, None


class View(NamedTuple):
    """All that a call needs to know. A new one is made only when something has changed."""

    shards: tuple[Shard, ...] = ()
    # Those that may have objects, and could not be opened.
    absent: tuple[Listed, ...] = ()
    # The highest number that it accounts for.
    newest: int = 0
    capacity: int = 0
    is_complete: bool = False
    # The store has less than its size.
    is_short: bool = False
    # The room that the absent shards may have, and that silent lenders could give.
    free_elsewhere: int = 0


class Members:
    """One thread at a time uses it."""

    def __init__(
        self,
        pool: Pool,
        name: str,
        sizing: Sizing | None,
        session: StoreSession,
        log: logging.LoggerAdapter[logging.Logger],
    ) -> None:
        self.view = View()
        self.failures = 0
        # Why the last shard could not be made.
        self.shortage: Error | None = None
        # The settings that its shards have.
        self.found: Sizing | None = None
        # Called between steps, any of which may wait for the directory.
        self.on_progress: Callable[[], None] = lambda: None
        self._pool, self._name, self._sizing = pool, name, sizing
        self._session, self._log = session, log
        self._open: dict[str, Shard] = {}
        # The ids of the regions of the last listing, and of those that were not ready in time.
        self._known: set[str] = set()
        self._unready: set[str] = set()
        self._avoided_until: dict[str, float] = {}
        self._suspected_at: dict[str, float] = {}

    def update(self, *, create: bool) -> None:
        """create: make the store if it has no shard. Otherwise one that was deleted stays so."""
        try:
            while self._step(create):
                pass
        finally:
            if (shards := tuple(self._open.values())) != self.view.shards:
                self.view = self.view._replace(shards=shards, is_complete=False)

    def close(self) -> None:
        self.view = View()
        while self._open:
            with suppress(Error):
                self._open.popitem()[1].placed.close()

    def _step(self, create: bool) -> bool:
        """Open what is listed, and make one more shard if there should be. True to go on."""
        self.on_progress()
        for shard in list(self._open.values()):
            if shard.has_failed or shard.placed.has_ended:
                del self._open[shard.listed.id]
                shard.placed.close()
        heard_of = self._session.newest_shard
        listing = self._list()
        regions = sorted(filter(number_of, listing.regions), key=number_of)
        ids = {each.id for each in regions}
        if not (listing.is_partial or ids & self._known):
            # Whatever has its name now is another store.
            self._session.newest_shard = self._session.epoch = heard_of = 0
        self._known = ids

        absent, lost = [], False
        for place, listed in enumerate(regions):
            self.on_progress()
            if listed.id in self._open:
                self._open[listed.id].follow(listed)
                continue
            try:
                if not (listed.is_ready and self._attach(listed, regions[:place])):
                    absent.append(listed)
            except RegionNotFound:
                lost = True
        self._publish(listing, absent, heard_of)
        if lost:
            return True
        may_grow = self.found is not None if regions else create
        return may_grow and not listing.is_partial and self._grow(regions, listing, create)

    def _list(self) -> Listing:
        """It waits a moment for the shards that others are making."""
        deadline = time.monotonic() + MAX_SILENCE
        while True:
            listing = self._pool._list_family(prefix_of(self._name))
            unready = {each.id for each in listing.regions if not each.is_ready}
            if unready <= self._unready or time.monotonic() > deadline:
                self._unready = unready
                return listing
            time.sleep(_POLL_INTERVAL)

    def _publish(self, listing: Listing, absent: list[Listed], heard_of: int) -> None:
        shards = tuple(self._open.values())
        newest = max([heard_of, *(number_of(shard.listed) for shard in shards)])
        capacity = sum(shard.capacity for shard in shards)
        capacity += sum(StoreShard.room_in(each.size) for each in absent)
        missing = self._sizing.missing(listing.regions) if self._sizing else 0
        free = sum(
            each.size for each in absent if each.is_ready and each.place.distance is not None
        )
        free += min(missing, listing.silent_room)
        is_complete = not (absent or listing.is_partial)
        view = View(shards, tuple(absent), newest, capacity, is_complete, missing > 0, free)
        if view != self.view:
            self.view = view
        self._session.newest_shard = max(self._session.newest_shard, newest)

    def _attach(self, listed: Listed, earlier: list[Listed]) -> bool:
        """False if it is not to be had now. Raises RegionNotFound if it has gone."""
        suspected_at = self._suspected_at.pop(listed.id, time.monotonic())
        try:
            placed = PlacedRegion(self._pool._open(listed.name, "rwa", MAX_SILENCE))
        except PeerLost:
            # A lender that is listed as lost may have been blamed for a fault of this device.
            self._pool.device.ping(self._pool.device.eid)
            if listed not in self._list().regions:
                raise RegionNotFound(listed.name) from None  # it may just have been drained
            if time.monotonic() > suspected_at + _LAST_CHANCE or self._pool._has_died(
                listed.place.id, MAX_SILENCE
            ):
                raise self._give_up(listed, "it has died, or been given up") from None
            self._suspected_at[listed.id] = suspected_at
            return False
        except (Closed, RegionNotFound):
            raise
        except Error:
            return False
        shard = Shard(listed, placed)
        try:
            if placed.region.id != listed.id:
                raise RegionNotFound(listed.name)
            if is_open := self._check(shard, earlier):
                self._open[listed.id] = shard
            return is_open
        finally:
            if listed.id not in self._open:
                placed.close()

    def _check(self, shard: Shard, earlier: list[Listed]) -> bool:
        """Format it if it is blank, and refuse it if it has other settings."""
        listed, sizing = shard.listed, self._sizing
        if not shard.placed.is_whole:
            raise self._refusal(listed, "it is no shard of a store; choose another name")
        if (native := shard.enter()) is None:
            return False
        capacity = sizing.capacity(listed, earlier) if sizing else 0
        settings = (sizing.size, sizing.block_bytes) if sizing else (0, 0)
        try:
            answer = self._session.describe([native], capacity, settings, math.inf, MAX_SILENCE)
        finally:
            shard.placed.leave()
        described, failures = answer or ({}, [])
        if (figures := described.get(number_of(listed))) is None:
            if failures[0][1].status != "rem_unsupported_req":
                if isinstance(take_error(failures[0][1]), TimeoutError):
                    shard.placed.note_silence()
                return False
            return self._explain_refusal(shard)
        found = Sizing(*figures[:2])
        if sizing not in (None, found):
            problem = f"it has {found}, not {sizing}; ask for the same, or delete it"
            raise self._refusal(listed, problem)
        self.found, shard.capacity = found, figures[2]
        return True

    def _explain_refusal(self, shard: Shard) -> bool:
        region = shard.placed.region
        try:
            magic = region.read(min(region.size, len(_MAGIC)))
        except Silent:
            return False
        if magic == _DAMAGED:
            raise self._give_up(shard.listed, "something has written over its index")
        if magic == _MAGIC:
            raise self._give_up(shard.listed, "it has been moved to a lender of softub 0.1")
        if magic == bytes(len(_MAGIC)) and region.size >= 1 << 20:
            return False  # its maker is about to format it
        if magic.startswith(_MAGIC[:6]):
            problem = f"it has version {magic[6]} of the format; use one softub everywhere"
            raise self._refusal(shard.listed, problem)
        raise self._refusal(shard.listed, "it is no shard of a store; choose another name")

    def _refusal(self, listed: Listed, problem: str) -> InvalidSetting:
        return InvalidSetting(f"opening {self._name!r} in the region {listed.name!r}: {problem}")

    def _give_up(self, listed: Listed, cause: str) -> RegionNotFound:
        # By id, since the name may be a successor's.
        with suppress(RegionNotFound):
            self._pool.delete(listed.id)
        self.failures += 1
        self._log.warning("has lost its shard on the lender %r: %s", listed.place.name, cause)
        return RegionNotFound(listed.name)

    def _grow(self, regions: list[Listed], listing: Listing, create: bool) -> bool:
        if self._sizing is None:
            return False
        now = time.monotonic()
        offers = {
            place: free
            for place, free in listing.offers.items()
            if now >= self._avoided_until.get(place.id, 0)
        }
        if (choice := self._sizing.next_shard(regions, offers)) is None:
            return False
        place, size = choice
        # Whoever else is making one has chosen the same name, and only one succeeds.
        number = max([self._session.newest_shard, *map(number_of, regions)]) + 1
        name = f"{prefix_of(self._name)}{number}"
        try:
            made = self._pool._alloc_on(place.id, size, name, MAX_SILENCE)
        except (RegionExists, Silent):
            return True
        except Closed:
            raise
        except Error as error:
            if not (self.shortage or isinstance(error, PoolExhausted)):
                self._log.warning("cannot take %d bytes of %r: %s", size, place.name, error)
            self.shortage, self._avoided_until[place.id] = error, now + _RETRY_DELAY
            return True
        made.close()
        # A store that has been deleted meanwhile is not to come back.
        if not create and self._known.isdisjoint(each.id for each in self._list().regions):
            self._pool.delete(made.id)
            return False
        return True
