"""What an engine remembers of its peers: their memory, their devices, and which of those work."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import TypeAlias

from softub._base import Error, PeerLost, Timeout
from softub._coord import Gone, Location, Message, in_background
from softub._core import AddressRanges, Device, Plan, RemoteSegment
from softub.transfer import _handshake
from softub.transfer._errors import HandshakeFailed
from softub.transfer._settings import MAX_DEVICES

MAX_ENDPOINTS = 4096
# How long a rail that failed is left alone before it is pinged.
_PING_DELAY = 1.0
_SWEEP_INTERVAL = 1.0

# One of our devices and one of the peer's, by their numbers.
Rail: TypeAlias = tuple[int, int]


@dataclass(frozen=True, slots=True)
class RemoteRegion:
    start: int
    length: int
    tickets: tuple[str, ...] = field(repr=False)
    # Never closed, since another thread may be using one. They end with their last reference.
    imports: dict[Rail, RemoteSegment] = field(default_factory=dict, compare=False)


class Layout:
    """The memory that a peer had registered at one time."""

    def __init__(self, devices: Sequence[Device], regions: Iterable[RemoteRegion]) -> None:
        self._devices = devices
        self.regions = sorted(regions, key=lambda region: region.start)
        self.ranges = AddressRanges([(region.start, region.length) for region in self.regions])

    def imports(self, placed: Plan, rail: Rail, deadline: float) -> dict[int, RemoteSegment]:
        """Those that the plan needs on that rail, by their regions' numbers."""
        found = {}
        for number in placed.targets():
            region = self.regions[number]
            found[number] = region.imports.get(rail) or self._connect(region, rail, deadline)
        return found

    def _connect(self, region: RemoteRegion, rail: Rail, deadline: float) -> RemoteSegment:
        device, ticket = self._devices[rail[0]], region.tickets[rail[1]]
        outcome: Future[RemoteSegment] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(device.import_segment(ticket))
            except Exception as error:
                outcome.set_exception(error)

        # An import waits for as long as its device's timeout, which may pass our deadline.
        in_background(attempt).join(deadline - time.monotonic())
        if not outcome.done():
            raise Timeout("the peer's device does not answer")
        return region.imports.setdefault(rail, outcome.result())


class Endpoint:
    """One run of one peer. A peer that restarts gets another."""

    def __init__(self, devices: Sequence[Device], location: Location, answer: Message) -> None:
        self.location = location
        self.instance = answer["instance"]
        self._generation = -1
        self.first_address = 0
        self._devices = devices
        self._eids = [str(eid) for eid in answer["devices"]]
        ours, theirs = len(devices), len(self._eids)
        if not 1 <= theirs <= MAX_DEVICES:
            raise ValueError
        # Devices in the same place of each list are likeliest to share a network.
        self._preferred = [(n % ours, n % theirs) for n in range(max(ours, theirs))]
        self._all = list(product(range(ours), range(theirs)))
        # When to ping each rail that has failed.
        self._down: dict[Rail, float] = {}
        self._lock = threading.Lock()
        self.layout = Layout(devices, [])
        self.update(answer)

    def update(self, answer: Message) -> None:
        listed = [
            RemoteRegion(int(start), int(length), tuple(map(str, tickets)))
            for start, length, tickets in answer["regions"]
        ]
        if any(len(region.tickets) != len(self._eids) for region in listed):
            raise ValueError
        with self._lock:
            # Answers to two threads may overtake each other.
            if answer["generation"] > self._generation:
                known = {region: region for region in self.layout.regions}
                self.layout = Layout(self._devices, (known.get(each, each) for each in listed))
                self.first_address = listed[0].start if listed else 0
                self._generation = answer["generation"]

    def rails(self) -> list[Rail]:
        """Those to use now."""
        if not self._down:
            return self._preferred
        with self._lock:
            for rail, due in self._down.items():
                if due <= time.monotonic():
                    self._down[rail] = math.inf
                    in_background(self._ping, rail)
            for rails in (self._preferred, self._all):
                if working := [rail for rail in rails if rail not in self._down]:
                    return working
            # All have failed, so the peer itself may have been stopped. Start afresh.
            self._down.clear()
            return self._preferred

    def note_failures(self, rails: Iterable[Rail]) -> bool:
        """Returns whether some rail has yet to fail."""
        with self._lock:
            for rail in rails:
                self._down[rail] = time.monotonic() + _PING_DELAY
                for region in self.layout.regions:
                    region.imports.pop(rail, None)
            return len(self._down) < len(self._all)

    def drop_lapsed(self) -> None:
        for region in self.layout.regions:
            for rail, remote in region.imports.copy().items():
                if remote._has_lapsed():
                    region.imports.pop(rail, None)

    def _ping(self, rail: Rail) -> None:
        try:
            self._devices[rail[0]].ping(self._eids[rail[1]])
        except (Error, ValueError):
            with self._lock:
                if rail in self._down:
                    self._down[rail] = time.monotonic() + _PING_DELAY
        else:
            with self._lock:
                self._down.pop(rail, None)


class Endpoints:
    """The cache of them, by name. It asks a peer again only when told to."""

    def __init__(
        self, devices: Sequence[Device], locate: Callable[[str], Location], *, named: bool
    ) -> None:
        """With `named`, a location may outlive its engine, so whoever answers must be checked."""
        self._devices = devices
        self._locate = locate
        self._named = named
        self._lock = threading.Lock()
        self._cache: dict[str, Endpoint] = {}
        self._closed = threading.Event()
        in_background(self._sweep)

    def close(self) -> None:
        self._closed.set()

    def get(self, name: str, deadline: float) -> Endpoint:
        return self._cache.get(name) or self.refresh(name, deadline)

    def refresh(self, name: str, deadline: float) -> Endpoint:
        location, answer = self.ask(name, {"op": "describe"}, deadline)
        try:
            with self._lock:
                endpoint = self._cache.pop(name, None)
                if endpoint is not None and endpoint.instance == answer["instance"]:
                    endpoint.update(answer)
                else:
                    endpoint = Endpoint(self._devices, location, answer)
                if len(self._cache) == MAX_ENDPOINTS:
                    del self._cache[next(iter(self._cache))]
                self._cache[name] = endpoint
        except (KeyError, TypeError, ValueError, OverflowError):
            raise HandshakeFailed("the peer's description of itself makes no sense") from None
        return endpoint

    def ask(self, name: str, request: Message, deadline: float) -> tuple[Location, Message]:
        try:
            # The old location first, so that known peers need no metadata server. It gets only
            # half of the time, since the peer may have moved away from a host that is down.
            if self._named and (known := self._cache.get(name)) is not None:
                with suppress(PeerLost):
                    half = (time.monotonic() + deadline) / 2
                    return self._ask_at(known.location, name, request, half)
            return self._ask_at(self._locate(name), name, request, deadline)
        except Gone:
            with self._lock:
                self._cache.pop(name, None)
            raise

    def _sweep(self) -> None:
        """A mapped import keeps memory in use after its peer has freed it, or has died.

        No transfer would notice, since a peer that restarts usually has another name.
        """
        while not self._closed.wait(_SWEEP_INTERVAL):
            self._drop_lapsed()

    def _drop_lapsed(self) -> None:
        for endpoint in self._cache.copy().values():
            endpoint.drop_lapsed()

    def _ask_at(
        self, location: Location, name: str, request: Message, deadline: float
    ) -> tuple[Location, Message]:
        answer = _handshake.ask(location, request, deadline, self._devices[0]._trust)
        if self._named and answer.get("name") != name:
            raise Gone("it has ended, and another engine has its port; start it again")
        return location, answer
