"""Named regions that each lie in one segment, on a lender that their user has chosen.

They are for a user that runs its own plans on them, and does without one that is silent or moving.
"""

import time
from typing import NamedTuple

from softub._core import HOST, RemoteSegment
from softub.memory._pool._borrower._region import Region
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._peers._placement import failure_domains
from softub.memory._pool._records._errors import Silent
from softub.memory._pool._records._state import PAGE, State, remembers

_POLL_INTERVAL = 0.001


class Place(NamedTuple):
    """A lender, as one borrower finds it."""

    id: str
    name: str
    # In hops. None if the two cannot meet.
    distance: int | None
    domains: tuple[str, ...]


class Listed(NamedTuple):
    id: str
    name: str
    size: int
    is_ready: bool
    place: Place


class Listing(NamedTuple):
    regions: list[Listed]
    # The free bytes of the lenders of host memory that answer, but for those of softub 0.1.
    offers: dict[Place, int]
    # Lenders have yet to tell a directory that was lost what they hold.
    is_partial: bool
    # What those that are silent would add to the offers.
    silent_room: int


def list_family(health: HealthCheck, state: State, prefix: str, tenant: str) -> Listing:
    """The regions whose names start with `prefix`, and the room for more."""
    places = {
        key: Place(
            key,
            each.name,
            health.site.distance(health.rpc.me, each.peer),
            failure_domains(each.peer),
        )
        for key, each in state.lenders.items()
    }
    regions = [
        Listed(each.id, each.name, each.size, each.ready, places[each.stripes[0].copies[0].lender])
        for each in state.regions.values()
        if each.name and each.name.startswith(prefix)
    ]
    used = state.used()
    offers = {
        places[key]: max(0, each.pages - used[key]) * PAGE
        for key, each in state.lenders.items()
        if each.kind == HOST
        and remembers(key)
        and places[key].distance is not None
        and not (each.lost or each.draining)
    }
    silent_room = sum(offers.pop(place) for place in [*offers] if place.id in health.silent)
    # What is leaving a lender has the first claim, or a newcomer's room would never reach it.
    for key in (key for key, each in state.lenders.items() if each.draining and each.kind == HOST):
        if not state.is_lost(key) and offers:
            roomiest = max(offers, key=offers.__getitem__)
            offers[roomiest] = max(0, offers[roomiest] - used[key] * PAGE)
    if (quota := state.quotas.get(tenant)) is not None:
        left = max(0, quota - state.charged(tenant)[tenant]) // PAGE * PAGE
        offers = {place: min(free, left) for place, free in offers.items()}
    is_partial = not all(each.lost for each in health.reports.pending(state).values())
    return Listing(regions, offers, is_partial, silent_room)


class PlacedRegion:
    """A handle on one, which was opened with a `max_silence`."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._client = client = region._client
        self._stripe = client.stripes[0]
        self._lock, self._silent = client._lock, client.health.silent
        self._max_wait = client.max_silence or 0.0
        self._is_closing = False
        # When a caller first found it moving.
        self._moving_since: float | None = None

    @property
    def is_whole(self) -> bool:
        return len(self._client.stripes) == 1 == self.region.copies

    @property
    def has_ended(self) -> bool:
        return self._client.ended is not None

    def enter(self) -> RemoteSegment | None:
        """Keep it from moving until `leave`, unless it is not to be had now."""
        stripe = self._stripe
        with self._lock:
            if stripe.paused and not self._await_move():
                return None
            ((replica, remote),) = stripe.copies.items()
            if self._is_closing or self._client.ended or replica.lender in self._silent:
                return None
            self._moving_since = None
            stripe.users += 1
        return remote

    def leave(self) -> None:
        with self._lock:
            self._stripe.users -= 1
            if self._stripe.paused:
                self._client.changed.notify_all()

    def note_silence(self) -> Silent:
        """`enter` gives nothing from now on, until its lender answers."""
        (replica,) = self._stripe.copies
        return self._client.health.note_silence(self._client.lenders[replica.lender])

    def close(self) -> None:
        with self._lock:
            self._is_closing = True
        while self._stripe.users:
            time.sleep(_POLL_INTERVAL)
        self.region.close()

    def _await_move(self) -> bool:
        now = time.monotonic()
        self._moving_since = self._moving_since or now
        left = self._moving_since + self._max_wait - now
        return self._client.changed.wait_for(lambda: not self._stripe.paused, max(0.0, left))
