"""What an engine remembers of its peers: their memory, their devices, and which of those work."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import TypeAlias

from softub._base import Error, PeerLost, Timeout
from softub._coord import Gone, Message, StoreError, in_background
from softub._core import AddressRanges, Device, Plan, RemoteSegment
from softub.transfer._calls import Answer, Route
from softub.transfer._deadlines import FIRST_TRY, Deadline
from softub.transfer._directory import other_locations
from softub.transfer._errors import HandshakeFailed
from softub.transfer._settings import MAX_DEVICES

MAX_ENDPOINTS = 4096
# How long a rail that failed is left alone before it is pinged, and how long it has to answer.
_PING_DELAY = 1.0
_SWEEP_INTERVAL = 1.0
# An answer that takes longer than this says too little about when it was written.
_PROMPT = 0.05

# One of our devices and one of the peer's, by their numbers.
Rail: TypeAlias = tuple[int, int]


@dataclass(frozen=True, slots=True)
class RemoteRegion:
    start: int
    length: int
    tickets: tuple[str, ...] = field(repr=False)
    # The earliest that it can have been registered, by our `time.monotonic()`.
    since: float = field(compare=False)
    # Never closed, since another thread may be using one. They end with their last reference.
    imports: dict[Rail, RemoteSegment] = field(default_factory=dict, compare=False)


class Layout:
    """The memory that a peer had registered at one time."""

    def __init__(self, devices: Sequence[Device], regions: Iterable[RemoteRegion]) -> None:
        self._devices = devices
        self.regions = sorted(regions, key=lambda region: region.start)
        self.ranges = AddressRanges([(region.start, region.length) for region in self.regions])
        self.newest = max((region.since for region in self.regions), default=-math.inf)

    def imports(self, placed: Plan, rail: Rail, timeout: float) -> dict[int, RemoteSegment]:
        """Those that the plan needs on that rail, by their regions' numbers."""
        found = {}
        for number in placed.targets():
            region = self.regions[number]
            found[number] = region.imports.get(rail) or self._connect(region, rail, timeout)
        return found

    def _connect(self, region: RemoteRegion, rail: Rail, timeout: float) -> RemoteSegment:
        remote = self._devices[rail[0]].import_segment(region.tickets[rail[1]], timeout=timeout)
        return region.imports.setdefault(rail, remote)


class Endpoint:
    """One run of one peer. A peer that restarts gets another."""

    def __init__(self, devices: Sequence[Device], route: Route, answer: Message) -> None:
        self.route = Route(route.location, other_locations(answer), reached=True)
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
        # The latest reading of its clock, and our `time.monotonic()` when that came.
        self.stamp = -math.inf, -math.inf

    def try_asking(self, request: Message, timeout: float, deadline: Deadline) -> Answer | None:
        """None if it is silent. Raises Gone if it has ended."""
        answer = self.route.try_asking(request, self._devices[0]._trust, timeout, deadline)
        if answer is not None:
            if answer.message.get("instance") != self.instance:
                raise Gone("it has ended, and another engine has its port")
            self.note_stamp(answer)
        return answer

    def note_stamp(self, answer: Answer) -> None:
        if not isinstance(stamp := answer.message.get("now"), float):
            raise HandshakeFailed("the peer's answer makes no sense")
        self.stamp = stamp, answer.heard

    def update(self, answer: Message, origin: float) -> None:
        """`origin` is the earliest that its clock can have read 0, by ours."""
        listed = [
            RemoteRegion(int(start), int(length), tuple(map(str, tickets)), origin + registered)
            for start, length, tickets, registered in answer["regions"]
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
            # All have failed, so the peer itself may be paused. Start afresh.
            self._down.clear()
            return self._preferred

    def note_failures(self, errors: Mapping[Rail, Error]) -> bool:
        """Returns whether some rail has yet to fail."""
        with self._lock:
            for rail, error in errors.items():
                self._down[rail] = time.monotonic() + _PING_DELAY
                if not isinstance(error, Timeout):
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
            self._devices[rail[0]].ping(self._eids[rail[1]], timeout=_PING_DELAY)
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
        self, devices: Sequence[Device], locate: Callable[[str], Route], *, named: bool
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

    def __contains__(self, name: str) -> bool:
        return name in self._cache

    def get(self, name: str, deadline: Deadline) -> Endpoint:
        return self._cache.get(name) or self.refresh(name, deadline)

    def refresh(self, name: str, deadline: Deadline) -> Endpoint:
        answer = timely = self.ask(name, {"op": "describe"}, deadline)
        deadline.renew()
        described = answer.message
        if answer.heard - answer.asked > _PROMPT:
            again = self._ask_at(answer.route, name, {"op": "probe"}, deadline)
            timely = again if again.message.get("instance") == described.get("instance") else answer
        try:
            with self._lock:
                endpoint = self._cache.pop(name, None)
                if endpoint is None or endpoint.instance != described["instance"]:
                    endpoint = Endpoint(self._devices, answer.route, described)
                endpoint.note_stamp(timely)
                endpoint.update(described, timely.asked - timely.message["now"])
                if len(self._cache) == MAX_ENDPOINTS:
                    del self._cache[next(iter(self._cache))]
                self._cache[name] = endpoint
        except (KeyError, TypeError, ValueError, OverflowError):
            raise HandshakeFailed("the peer's description of itself makes no sense") from None
        return endpoint

    def follow(self, name: str, endpoint: Endpoint, deadline: Deadline) -> Endpoint:
        """For a peer whose rails have failed: the same, or its successor. Raises if it is dead."""
        with suppress(PeerLost):
            if endpoint.try_asking({"op": "probe"}, min(FIRST_TRY, deadline.left()), deadline):
                return endpoint
            if self._find_again(name, endpoint.route, deadline) is endpoint.route:
                return endpoint
        return self.refresh(name, deadline)

    def ask(self, name: str, request: Message, deadline: Deadline) -> Answer:
        """Wait for whichever engine has that name."""
        with self._lock:
            known = self._cache.get(name)
        try:
            # The old route first, so that known peers need no metadata server.
            if known is not None:
                try:
                    return self._ask_at(known.route, name, request, deadline)
                except PeerLost:
                    if not self._named:
                        raise
            return self._ask_at(self._find(name, deadline), name, request, deadline)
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

    def _ask_at(self, route: Route, name: str, request: Message, deadline: Deadline) -> Answer:
        trust, tries = self._devices[0]._trust, deadline.tries()
        while not (answer := route.try_asking(request, trust, next(tries), deadline)):
            route = self._find_again(name, route, deadline)
        if self._named and answer.message.get("name") != name:
            raise Gone("it has ended, and another engine has its port; start it again")
        return answer

    def _find(self, name: str, deadline: Deadline) -> Route:
        if not self._named:
            return self._locate(name)
        deadline.why = "the metadata server does not answer"
        while True:
            asked = time.monotonic()
            try:
                return deadline.wait_for(self._locate, name)
            except StoreError:
                # A server that is down or refuses us says so at once. Any other is only silent.
                if time.monotonic() - asked < FIRST_TRY:
                    raise
            except Timeout:
                raise StoreError("the metadata server does not answer; check it") from None

    def _find_again(self, name: str, old: Route, deadline: Deadline) -> Route:
        """A silent peer may have a successor. A store that is empty or down says nothing."""
        if self._named:
            with suppress(Gone, StoreError):
                if (new := deadline.wait_for(self._locate, name)).location != old.location:
                    return new
        return old
