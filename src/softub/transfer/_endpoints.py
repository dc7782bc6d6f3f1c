"""What an engine remembers of its peers: their memory, their devices, and which of those work."""

import math
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product

from softub._base import Error, PeerLost, Timeout
from softub._coord import Gone, Message, StoreError, in_background
from softub._core import Device, RemoteJetty, Ticket
from softub.transfer._calls import Answer, Route
from softub.transfer._deadlines import FIRST_TRY, Deadline
from softub.transfer._directory import answers_to, other_locations
from softub.transfer._errors import HandshakeFailed
from softub.transfer._layout import Layout, Rail
from softub.transfer._settings import MAX_DEVICES

MAX_ENDPOINTS = 4096
# How long a rail that failed is left alone before it is pinged, and how long it has to answer.
_PING_DELAY = 1.0
_SWEEP_INTERVAL = 1.0
# An answer that takes longer than this says too little about when it was written.
_PROMPT = 0.05


class Endpoint:
    """One run of one peer. A peer that restarts gets another."""

    def __init__(self, devices: Sequence[Device], route: Route, answer: Message) -> None:
        self.route = Route(route.location, other_locations(answer), reached=True)
        self.instance = answer["instance"]
        self._devices = devices
        self._inbox_tickets = [Ticket.parse(ticket) for ticket in answer["inboxes"]]
        self._eids = [ticket.eid for ticket in self._inbox_tickets]
        self._inboxes: dict[Rail, RemoteJetty] = {}
        ours, theirs = len(devices), len(self._eids)
        if not 1 <= theirs <= MAX_DEVICES:
            raise ValueError
        # Devices in the same place of each list are likeliest to share a network.
        self._preferred = [(n % ours, n % theirs) for n in range(max(ours, theirs))]
        self._all = list(product(range(ours), range(theirs)))
        # When to ping each rail that has failed.
        self._down: dict[Rail, float] = {}
        self._lock = threading.Lock()
        self.layout = Layout(devices, self._eids)
        # As of its last answer to a probe.
        self.is_inbox_full = False

    def try_probing(self, timeout: float, deadline: Deadline) -> bool:
        """False if it is silent. Raises Gone if it has ended."""
        answer = self.route.try_asking((), self._devices[0]._trust, timeout, deadline)
        if answer is not None and answer.message.get("instance") != self.instance:
            raise Gone("it has ended, and another engine has its port")
        self.is_inbox_full = answer is not None and bool(answer.message.get("full"))
        return answer is not None

    def inbox(self, rail: Rail) -> RemoteJetty:
        if (inbox := self._inboxes.get(rail)) is None:
            ticket = self._inbox_tickets[rail[1]]
            inbox = self._inboxes[rail] = self._devices[rail[0]]._import_again(ticket)
        return inbox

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
                    self.layout.drop_imports(rail)
                    self._inboxes.pop(rail, None)
            return len(self._down) < len(self._all)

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
        return self._cache.get(name) or self.refresh(name, deadline)[0]

    def refresh(
        self, name: str, deadline: Deadline, addresses: Sequence[int] = ()
    ) -> tuple[Endpoint, Message]:
        """Learn which of its registrations hold these addresses. Also returns its answer."""
        answer = timely = self.ask(name, addresses, deadline)
        deadline.renew()
        described = answer.message
        if addresses and answer.heard - answer.asked > _PROMPT:
            again = self._ask_at(answer.route, name, (), deadline)
            timely = again if again.message.get("instance") == described.get("instance") else answer
        try:
            with self._lock:
                endpoint = self._cache.get(name)
                if endpoint is None or endpoint.instance != described["instance"]:
                    endpoint = Endpoint(self._devices, answer.route, described)
                self._cache.pop(name, None)
                if len(self._cache) == MAX_ENDPOINTS:
                    del self._cache[next(iter(self._cache))]
                self._cache[name] = endpoint
            endpoint.layout.learn(described["ranges"], timely.asked - timely.message["now"] * 1e-9)
            described["first"] = int(described["first"])
        except (KeyError, TypeError, ValueError, OverflowError, struct.error):
            raise HandshakeFailed("the peer's description of itself makes no sense") from None
        return endpoint, described

    def follow(self, name: str, endpoint: Endpoint, deadline: Deadline) -> Endpoint:
        """For a peer whose rails have failed: the same, or its successor. Raises if it is dead."""
        with suppress(PeerLost):
            if endpoint.try_probing(min(FIRST_TRY, deadline.left()), deadline):
                return endpoint
            if self._find_again(name, endpoint.route, deadline) is endpoint.route:
                return endpoint
        return self.refresh(name, deadline)[0]

    def ask(self, name: str, addresses: Sequence[int], deadline: Deadline) -> Answer:
        """Wait for whichever engine has that name."""
        with self._lock:
            known = self._cache.get(name)
        try:
            # The old route first, so that known peers need no metadata server.
            if known is not None:
                try:
                    return self._ask_at(known.route, name, addresses, deadline)
                except PeerLost:
                    if not self._named:
                        raise
            return self._ask_at(self._find(name, deadline), name, addresses, deadline)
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
            endpoint.layout.drop_lapsed()

    def _ask_at(
        self, route: Route, name: str, addresses: Sequence[int], deadline: Deadline
    ) -> Answer:
        trust, tries = self._devices[0]._trust, deadline.tries()
        while not (answer := route.try_asking(addresses, trust, next(tries), deadline)):
            route = self._find_again(name, route, deadline)
        message = answer.message
        if not (message.get("name") == name if self._named else answers_to(name, message)):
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
