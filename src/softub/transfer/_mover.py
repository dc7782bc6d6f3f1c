"""Carrying a transfer out: slicing it, spreading it over the rails, and retrying what fails."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from softub._device import Device
from softub._errors import AccessDenied, Error, PathUnavailable, PeerLost, Timeout
from softub._jetty import Jetty
from softub.transfer._addresses import view
from softub.transfer._endpoints import Endpoint, Endpoints, Rail, RemoteRegion
from softub.transfer._errors import DirectoryFailed, Gone, NotRegistered
from softub.transfer._settings import Settings

# The slices that a rail has in flight.
_DEPTH = 512
# What a peer gets for saying whether it lives. Its handshake may cross the link that failed.
_INQUIRY = 1.0

# A local address, the peer's address, and a length.
Request: TypeAlias = tuple[int, int, int]
_Slice: TypeAlias = tuple[int, int, int, RemoteRegion]


@dataclass(slots=True)
class Transfer:
    peer: str
    writing: bool
    requests: list[Request]
    deadline: float


class Mover:
    def __init__(self, devices: Sequence[Device], endpoints: Endpoints, settings: Settings) -> None:
        self._devices = devices
        self._endpoints = endpoints
        self._settings = settings
        # A transfer has its Jetties to itself, so closing them cancels nobody else's.
        self._spare: list[list[Jetty]] = [[] for _ in devices]
        self._turn = itertools.count()

    def move(self, transfer: Transfer) -> Endpoint:
        """However this ends, the local buffers are not touched afterwards."""
        endpoint = self._endpoints.get(transfer.peer, transfer.deadline)
        pending, retries = transfer.requests, self._settings.retries
        while True:
            try:
                placed = _place(endpoint, pending)
            except NotRegistered:
                # It may have registered more, or restarted, since it was last asked.
                known, endpoint = (
                    endpoint,
                    self._endpoints.refresh(transfer.peer, transfer.deadline),
                )
                pending = pending if endpoint is known else transfer.requests
                placed = _place(endpoint, pending)

            known = endpoint
            pending, errors = self._send(transfer, endpoint, placed)
            if not errors:
                return endpoint

            failure = next(iter(errors.values()))
            if denied := [e for e in errors.values() if isinstance(e, AccessDenied)]:
                endpoint = self._endpoints.refresh(transfer.peer, transfer.deadline)
                if endpoint is known and not any(_replaced(endpoint, each) for each in placed):
                    raise denied[0]
            else:
                untried = endpoint.note_failures(errors)
                endpoint = self._inquire(transfer, endpoint)
                if endpoint is known and isinstance(failure, PathUnavailable) and not untried:
                    raise failure
            if endpoint is not known:
                pending = transfer.requests  # what its last run took has gone with it
            elif (retries := retries - 1) < 0:
                raise failure

    def _inquire(self, transfer: Transfer, endpoint: Endpoint) -> Endpoint:
        """Learn whether a peer whose rails failed has ended or restarted."""
        deadline = min(transfer.deadline, time.monotonic() + _INQUIRY)
        try:
            return self._endpoints.refresh(transfer.peer, deadline)
        except Gone:
            raise
        except (PeerLost, DirectoryFailed):
            return endpoint

    def _send(
        self, transfer: Transfer, endpoint: Endpoint, placed: list[_Slice]
    ) -> tuple[list[Request], dict[Rail, Error]]:
        """Stops after a round with failures. Returns what is left to do, and those failures."""
        rails = endpoint.rails()
        if len(rails) > 1:
            # Or every short transfer would take the first.
            first = next(self._turn) % len(rails)
            rails = rails[first:] + rails[:first]
        slices = _cut(placed, self._settings.slice_size)
        while round_ := list(itertools.islice(slices, _DEPTH * len(rails))):
            shares = {rail: round_[n :: len(rails)] for n, rail in enumerate(rails[: len(round_)])}
            failed, errors = self._run(transfer, endpoint, shares)
            if errors:
                return [piece[:3] for piece in itertools.chain(failed, slices)], errors
        return [], {}

    def _run(
        self, transfer: Transfer, endpoint: Endpoint, shares: dict[Rail, list[_Slice]]
    ) -> tuple[list[_Slice], dict[Rail, Error]]:
        failed: list[_Slice] = []
        errors: dict[Rail, Error] = {}
        busy: list[tuple[Rail, Jetty]] = []
        posted: dict[Rail, int] = {}
        deadline = transfer.deadline
        try:
            if time.monotonic() >= deadline:
                raise Timeout
            for rail, share in shares.items():
                try:
                    jetty = self._spare[rail[0]].pop()
                except IndexError:
                    jetty = self._devices[rail[0]].create_jetty(depth=_DEPTH)
                busy.append((rail, jetty))
                post = jetty.post_write if transfer.writing else jetty.post_read
                count = 0
                try:
                    for piece in share:
                        local, address, length, region = piece
                        remote = region.imports.get(rail)
                        if remote is None:
                            remote = endpoint.connect(region, rail, deadline)
                        post(remote, view(local, length), address - region.start, wr_id=piece)
                        count += 1
                except (PeerLost, PathUnavailable) as error:
                    errors[rail] = error
                    failed += share[count:]
                posted[rail] = count
            while busy:
                rail, jetty = busy[-1]
                for done in jetty.wait(posted[rail], max(0, deadline - time.monotonic())):
                    if done.error is not None:
                        errors.setdefault(rail, done.error)
                        failed.append(done.wr_id)
                self._spare[rail[0]].append(busy.pop()[1])
        except Timeout:
            raise Timeout(
                f"it did not finish within MC_TRANSFER_TIMEOUT ({self._settings.timeout:g} s, and "
                "1 ns a byte), and may have partly run; check the peer and the network"
            ) from None
        finally:
            for _, jetty in busy:
                with suppress(Error):
                    jetty.close()
        return failed, errors


def _place(endpoint: Endpoint, requests: list[Request]) -> list[_Slice]:
    """Find every request's region first, so that one bad address lets no byte move."""
    placed = []
    region = None
    for local, address, length in requests:
        if length:
            if region is None or not region.start <= address <= region.end - length:
                region = endpoint.region_of(address, length)
            placed.append((local, address, length, region))
    return placed


def _replaced(endpoint: Endpoint, piece: _Slice) -> bool:
    """Whether its region has been registered anew. Raises if it has been unregistered."""
    return endpoint.region_of(piece[1], piece[2]) != piece[3]


def _cut(placed: Iterable[_Slice], size: int) -> Iterator[_Slice]:
    for piece in placed:
        local, address, length, region = piece
        if length <= size:
            yield piece
        else:
            for done in range(0, length, size):
                yield local + done, address + done, min(size, length - done), region
