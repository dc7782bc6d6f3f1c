"""Carrying a transfer out: slicing it, spreading it over the rails, and retrying what fails."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from softub._base import AccessDenied, Error, PathUnavailable, PeerLost, Timeout
from softub._core import Batch, BatchJetty, Device
from softub.transfer._addresses import describe
from softub.transfer._endpoints import Endpoint, Endpoints, Layout, Rail
from softub.transfer._errors import DirectoryFailed, Gone, NotRegistered
from softub.transfer._settings import Settings

# The slices that a rail has in flight.
_DEPTH = 4096
# What is copied directly between two looks at the clock and at signals.
_STRETCH = 256 << 20
# What a peer gets for saying whether it lives. Its handshake may cross the link that failed.
_INQUIRY = 1.0


@dataclass(slots=True)
class Transfer:
    peer: str
    writing: bool
    requests: Batch
    deadline: float


@dataclass(slots=True)
class _Attempt:
    """A transfer, fitted to the memory that one run of its peer had at one time."""

    transfer: Transfer
    endpoint: Endpoint
    layout: Layout
    pending: Batch


class Mover:
    def __init__(self, devices: Sequence[Device], endpoints: Endpoints, settings: Settings) -> None:
        self._devices = devices
        self._endpoints = endpoints
        self._settings = settings
        # A transfer has its Jetties to itself, so closing them cancels nobody else's.
        self._spare: list[list[BatchJetty]] = [[] for _ in devices]
        self._turn = itertools.count()

    def move(self, transfer: Transfer) -> Endpoint:
        """However this ends, the local buffers are not touched afterwards."""
        attempt = self._begin(transfer, self._endpoints.get(transfer.peer, transfer.deadline))
        retries = self._settings.retries
        while errors := self._send(attempt):
            failure = next(iter(errors.values()))
            if denied := [e for e in errors.values() if isinstance(e, AccessDenied)]:
                # The memory may have been registered anew, which makes new tickets.
                endpoint = self._endpoints.refresh(transfer.peer, transfer.deadline)
                if endpoint.layout is attempt.layout:
                    raise denied[0]
                attempt = self._begin(transfer, endpoint)
                continue
            untried = attempt.endpoint.note_failures(errors)
            if (endpoint := self._inquire(transfer, attempt.endpoint)) is not attempt.endpoint:
                attempt = self._begin(transfer, endpoint)  # what its last run took has gone with it
            elif retries == 0 or (isinstance(failure, PathUnavailable) and not untried):
                raise failure
            else:
                retries -= 1
        return attempt.endpoint

    def _begin(self, transfer: Transfer, endpoint: Endpoint) -> _Attempt:
        """Find every request's region first, so that one bad address lets no byte move."""
        layout = endpoint.layout
        if (placed := transfer.requests.place(layout.ranges)) is None:
            # It may have registered more, or restarted, since it was last asked.
            endpoint = self._endpoints.refresh(transfer.peer, transfer.deadline)
            layout = endpoint.layout
            if (placed := transfer.requests.place(layout.ranges)) is None:
                stray = transfer.requests.strays(layout.ranges, remote=True)[0]
                raise NotRegistered(
                    f"{describe(*stray)} are not inside one buffer that the peer has registered; "
                    "check the address, or register them there first"
                )
        return _Attempt(transfer, endpoint, layout, placed)

    def _inquire(self, transfer: Transfer, endpoint: Endpoint) -> Endpoint:
        """Learn whether a peer whose rails failed has ended or restarted."""
        deadline = min(transfer.deadline, time.monotonic() + _INQUIRY)
        try:
            return self._endpoints.refresh(transfer.peer, deadline)
        except Gone:
            raise
        except (PeerLost, DirectoryFailed):
            return endpoint

    def _send(self, attempt: _Attempt) -> dict[Rail, Error]:
        """Stops after a round with failures, which it returns. What failed stays pending."""
        transfer, pending, rails = attempt.transfer, attempt.pending, attempt.endpoint.rails()
        try:
            # On the direct path this thread does the copying, so one rail is as fast as many.
            try:
                imports = attempt.layout.imports(pending, rails[0], transfer.deadline)
            except (PeerLost, PathUnavailable) as error:
                return {rails[0]: error}
            while pending:
                _check_time(transfer)
                if not pending.copy(imports, transfer.writing, _STRETCH):
                    break

            while pending:
                _check_time(transfer)
                # Or every short transfer would take the first.
                first = next(self._turn) % len(rails)
                if errors := self._run_round(attempt, rails[first:] + rails[:first]):
                    return errors
        except Timeout:
            raise Timeout(
                f"it did not finish within MC_TRANSFER_TIMEOUT ({self._settings.timeout:g} s, and "
                "1 ns a byte), and may have partly run; check the peer and the network"
            ) from None
        return {}

    def _run_round(self, attempt: _Attempt, rails: list[Rail]) -> dict[Rail, Error]:
        transfer, pending = attempt.transfer, attempt.pending
        shares = pending.deal(len(rails), _DEPTH, self._settings.slice_size)
        errors: dict[Rail, Error] = {}
        busy: list[tuple[Rail, BatchJetty]] = []
        try:
            for rail, share in zip(rails, shares, strict=False):
                try:
                    imports = attempt.layout.imports(share, rail, transfer.deadline)
                except (PeerLost, PathUnavailable) as error:
                    errors[rail] = error
                    pending.extend(share)
                    continue
                try:
                    jetty = self._spare[rail[0]].pop()
                except IndexError:
                    jetty = BatchJetty(self._devices[rail[0]]._native, _DEPTH)
                busy.append((rail, jetty))
                jetty.post(share, imports, transfer.writing)
            while busy:
                rail, jetty = busy[-1]
                if not jetty.wait(max(0, transfer.deadline - time.monotonic())):
                    raise Timeout
                if (failed := jetty.collect(pending)) is not None and failed.error is not None:
                    errors[rail] = failed.error
                self._spare[rail[0]].append(busy.pop()[1])
        finally:
            for _, jetty in busy:
                jetty.close()
        return errors


def _check_time(transfer: Transfer) -> None:
    if time.monotonic() >= transfer.deadline:
        raise Timeout
