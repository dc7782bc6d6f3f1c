"""Carrying a transfer out: slicing it, spreading it over the rails, and retrying what fails."""

import itertools
import math
import time
from dataclasses import dataclass

from softub._base import AccessDenied, Error, PathUnavailable, PeerLost, Timeout
from softub._core import Plan, Step, describe_range, execute
from softub.transfer._deadlines import Deadline
from softub.transfer._endpoints import Endpoint, Endpoints, Layout, Rail
from softub.transfer._errors import BadArgument, NotRegistered
from softub.transfer._settings import Settings

# The most slices that a rail is given in one round.
_MAX_SLICES = 65_536
# The seconds without progress after which a rail's slices are sent another way.
_MAX_SILENCE = 1.5
# While every rail fails, that doubles up to this, since a round trip may simply take longer.
_MAX_BACKOFF = 12.0
_RAIL_FAILURES = PeerLost, PathUnavailable, Timeout


@dataclass(slots=True)
class Transfer:
    peer: str
    requests: Plan
    deadline: Deadline


@dataclass(slots=True)
class _Attempt:
    """A transfer, fitted to the memory that one run of its peer had at one time."""

    transfer: Transfer
    endpoint: Endpoint
    layout: Layout
    pending: Plan
    max_silence: float
    # The bytes that were pending at its last failure, and the rails that have failed since it
    # last made progress.
    left: int = 0
    failed: frozenset[Rail] = frozenset()


class Mover:
    def __init__(self, endpoints: Endpoints, settings: Settings, grace: float) -> None:
        self._endpoints = endpoints
        self._settings = settings
        # Even with one rail a wait ends, to look for a successor and to say what it waits for.
        self._silence = min(grace / 2, _MAX_SILENCE)
        self._longest_silence = min(grace / 2, _MAX_BACKOFF)
        self._round_robin = itertools.count()

    def move(self, transfer: Transfer) -> Endpoint:
        """However this ends, neither the local buffers nor the peer's are touched afterwards."""
        peer, deadline = transfer.peer, transfer.deadline
        attempt = self._begin(transfer, self._endpoints.get(peer, deadline))
        retries = self._settings.retries
        while errors := self._send(attempt):
            if denied := [e for e in errors.values() if isinstance(e, AccessDenied)]:
                # The memory may have been registered anew, which makes new tickets.
                endpoint = self._endpoints.refresh(peer, deadline)
                if endpoint.layout is attempt.layout:
                    raise denied[0]
                attempt = self._begin(transfer, endpoint)
                continue
            deadline.why = "its devices do not answer"
            untried = attempt.endpoint.note_failures(errors)
            # Silence costs only time.
            failure = next((e for e in errors.values() if not isinstance(e, Timeout)), None)
            if failure is not None or not untried:
                endpoint = self._endpoints.follow(peer, attempt.endpoint, deadline)
                if endpoint is not attempt.endpoint:
                    attempt = self._begin(transfer, endpoint)
                    continue
            if failure is not None:
                if retries == 0 or (isinstance(failure, PathUnavailable) and not untried):
                    raise failure
                retries -= 1
            if attempt.failed.issuperset(attempt.endpoint.rails()):
                deadline.check()
                attempt.max_silence = min(2 * attempt.max_silence, self._longest_silence)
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
        placed = requests.place(layout.ranges)
        if layout.newest > (started := transfer.deadline.started):
            for region in (layout.regions[number] for number in placed.targets()):
                if region.since > started:
                    raise NotRegistered(
                        "the peer has restarted, or unregistered that memory, since the transfer "
                        "began, so those addresses may have another use; get them from it again"
                    )
        return _Attempt(transfer, endpoint, layout, placed, self._silence)

    def _send(self, attempt: _Attempt) -> dict[Rail, Error]:
        """Stops after a round with failures, which it returns. What failed stays pending."""
        while attempt.pending:
            if errors := self._run_round(attempt):
                left = attempt.pending.nbytes
                if left < (attempt.left or attempt.transfer.requests.nbytes):
                    attempt.transfer.deadline.renew(ago=attempt.max_silence)
                    attempt.failed = frozenset()
                attempt.failed, attempt.left = attempt.failed.union(errors), left
                return errors
        return {}

    def _run_round(self, attempt: _Attempt) -> dict[Rail, Error]:
        pending, deadline = attempt.pending, attempt.transfer.deadline
        cutoff, timeout = math.inf, attempt.max_silence
        # The grace stops no request that is making progress.
        if deadline.setting:
            if (left := deadline.left()) <= 0:
                raise deadline.expired()
            cutoff, timeout = time.monotonic() + left, min(timeout, left)
        rails = attempt.endpoint.rails()
        if len(rails) > 1:
            try:
                imports = attempt.layout.imports(pending, rails[0], timeout)
            except _RAIL_FAILURES as error:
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
                steps.append((share, attempt.layout.imports(share, rail, timeout)))
            except _RAIL_FAILURES as error:
                errors[rail] = error
                steps.append((share, {}))
                pending.extend(share)
        try:
            failures = execute(
                steps, ordered=False, deadline=cutoff, max_silence=attempt.max_silence
            )
        except AccessDenied as error:
            return {rails[0]: error}
        except Timeout:
            raise deadline.expired() from None
        except ValueError as error:
            raise BadArgument(str(error)) from None
        for failure in failures:
            errors.setdefault(rails[failure.step], failure.error)
            pending.extend(failure.pieces)
        return errors
