"""Carrying a transfer out: slicing it, spreading it over the rails, and retrying what fails."""

import itertools
import time
from dataclasses import dataclass

from softub._base import AccessDenied, Error, PathUnavailable, PeerLost, Timeout
from softub._coord import Gone, StoreError
from softub._core import Plan, Step, describe_range, execute
from softub.transfer._endpoints import Endpoint, Endpoints, Layout, Rail
from softub.transfer._errors import NotRegistered
from softub.transfer._settings import Settings

# The most slices that a rail is given in one round.
_MAX_SLICES = 65_536
# The seconds that a peer has to show that it is alive. Its handshake may cross the failed link.
_LIVENESS_TIMEOUT = 1.0


@dataclass(slots=True)
class Transfer:
    peer: str
    requests: Plan
    deadline: float


@dataclass(slots=True)
class _Attempt:
    """A transfer, fitted to the memory that one run of its peer had at one time."""

    transfer: Transfer
    endpoint: Endpoint
    layout: Layout
    pending: Plan


class Mover:
    def __init__(self, endpoints: Endpoints, settings: Settings) -> None:
        self._endpoints = endpoints
        self._settings = settings
        self._round_robin = itertools.count()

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
            if (endpoint := self._check_peer(transfer, attempt.endpoint)) is not attempt.endpoint:
                attempt = self._begin(transfer, endpoint)  # it has restarted, so start again
            elif retries == 0 or (isinstance(failure, PathUnavailable) and not untried):
                raise failure
            else:
                retries -= 1
        return attempt.endpoint

    def _begin(self, transfer: Transfer, endpoint: Endpoint) -> _Attempt:
        """Find every request's region first, so that one bad address lets no byte move."""
        requests, layout = transfer.requests, endpoint.layout
        if requests.strays(layout.ranges, remote=True):
            # It may have registered more, or restarted, since it was last asked.
            endpoint = self._endpoints.refresh(transfer.peer, transfer.deadline)
            layout = endpoint.layout
            if strays := requests.strays(layout.ranges, remote=True):
                raise NotRegistered(
                    f"{describe_range(*strays[0])} are not inside one buffer that the peer has "
                    "registered; check the address, or register them there first"
                )
        return _Attempt(transfer, endpoint, layout, requests.place(layout.ranges))

    def _check_peer(self, transfer: Transfer, endpoint: Endpoint) -> Endpoint:
        """Learn whether a peer whose rails failed has ended or restarted."""
        deadline = min(transfer.deadline, time.monotonic() + _LIVENESS_TIMEOUT)
        try:
            return self._endpoints.refresh(transfer.peer, deadline)
        except Gone:
            raise
        except (PeerLost, StoreError):
            return endpoint

    def _send(self, attempt: _Attempt) -> dict[Rail, Error]:
        """Stops after a round with failures, which it returns. What failed stays pending."""
        try:
            while attempt.pending:
                if time.monotonic() >= attempt.transfer.deadline:
                    raise Timeout
                if errors := self._run_round(attempt):
                    return errors
        except Timeout:
            raise Timeout(
                f"it did not finish within MC_TRANSFER_TIMEOUT ({self._settings.timeout:g} s, and "
                "1 ns a byte), and may have partly run; check the peer and the network"
            ) from None
        return {}

    def _run_round(self, attempt: _Attempt) -> dict[Rail, Error]:
        pending, deadline = attempt.pending, attempt.transfer.deadline
        rails = attempt.endpoint.rails()
        if len(rails) > 1:
            try:
                imports = attempt.layout.imports(pending, rails[0], deadline)
            except (PeerLost, PathUnavailable) as error:
                return {rails[0]: error}
            if all(remote.path == "direct" for remote in imports.values()):
                # This thread does the copying, so one rail is as fast as many.
                rails = rails[:1]
            # Or every short transfer would take the first.
            first = next(self._round_robin) % len(rails)
            rails = rails[first:] + rails[:first]

        errors: dict[Rail, Error] = {}
        steps: list[Step] = []
        for share in pending.deal(len(rails), _MAX_SLICES, self._settings.slice_size):
            rail = rails[len(steps)]
            try:
                steps.append((share, attempt.layout.imports(share, rail, deadline)))
            except (PeerLost, PathUnavailable) as error:
                errors[rail] = error
                steps.append((share, {}))
                pending.extend(share)
        try:
            failures = execute(steps, ordered=False, deadline=deadline)
        except AccessDenied as error:
            return {rails[0]: error}
        for failure in failures:
            errors.setdefault(rails[failure.step], failure.error)
            pending.extend(failure.pieces)
        return errors
