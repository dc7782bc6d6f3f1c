"""Carrying a transfer out: slicing it, spreading it over the rails, and retrying what fails."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from softub._base import (
    AccessDenied,
    Error,
    LimitReached,
    PathUnavailable,
    PeerLost,
    RequestFailed,
    Timeout,
)
from softub._core import Device, Plan, Step, describe_range, execute
from softub.transfer._deadlines import Deadline
from softub.transfer._endpoints import Endpoint, Endpoints
from softub.transfer._errors import BadArgument, NotRegistered
from softub.transfer._handshake import MAX_ADDRESSES
from softub.transfer._layout import Rail, Targets
from softub.transfer._notifications import Stream
from softub.transfer._settings import Settings

# The most slices that a rail is given in one round.
_MAX_SLICES = 65_536
# The seconds without progress after which a rail's slices are sent another way.
_MAX_SILENCE = 1.5
# While every rail fails, that doubles up to this, since a round trip may simply take longer.
_MAX_BACKOFF = 12.0
_RAIL_FAILURES = PeerLost, PathUnavailable, Timeout
_NO_ANSWER = "its devices do not answer: it is paused, the link is slow, or a firewall drops UDP"
_NO_RECEIVE = "its devices have the bytes, but do not take the notification"


@dataclass(slots=True)
class Transfer:
    peer: str
    requests: Plan
    deadline: Deadline
    # It has the notification that follows the bytes.
    stream: Stream | None = None


@dataclass(slots=True)
class _Attempt:
    """A transfer, fitted to the memory that one run of its peer had at one time."""

    transfer: Transfer
    endpoint: Endpoint
    pending: Plan
    targets: Targets
    max_silence: float
    # The bytes that were pending at its last failure, and the rails that have failed since it
    # last made progress.
    left: int = 0
    failed: frozenset[Rail] = frozenset()
    is_notifying: bool = False


class Mover:
    def __init__(
        self, devices: Sequence[Device], endpoints: Endpoints, settings: Settings, grace: float
    ) -> None:
        self._devices = devices
        self._endpoints = endpoints
        self._settings = settings
        # Even with one rail a wait ends, to look for a successor and to say what it waits for.
        self._silence = min(grace / 2, _MAX_SILENCE)
        self._longest_silence = min(grace / 2, _MAX_BACKOFF)
        self._round_robin = itertools.count()

    def move(self, transfer: Transfer) -> None:
        """However this ends, neither the local buffers nor the peer's are touched afterwards."""
        peer, deadline = transfer.peer, transfer.deadline
        attempt = self._begin(transfer, self._endpoints.get(peer, deadline))
        retries = self._settings.retries
        while errors := self._send(attempt):
            if denied := [e for e in errors.values() if isinstance(e, AccessDenied)]:
                # The memory may have been registered anew, which makes new tickets.
                if (endpoint := self._after_changes(attempt)) is None:
                    raise denied[0]
                attempt = self._begin(transfer, endpoint)
                continue
            deadline.why = _NO_RECEIVE if attempt.is_notifying else _NO_ANSWER
            untried = attempt.endpoint.note_failures(errors)
            # Silence costs only time.
            failure = next((e for e in errors.values() if not isinstance(e, Timeout)), None)
            if failure is not None or not untried:
                endpoint = self._endpoints.follow(peer, attempt.endpoint, deadline)
                if endpoint is not attempt.endpoint:
                    attempt = self._begin(transfer, endpoint)
                    continue
                if attempt.is_notifying and endpoint.is_inbox_full:
                    raise LimitReached("too many notifications are unread; call get_notifies there")
            if failure is not None:
                if retries == 0 or (isinstance(failure, PathUnavailable) and not untried):
                    raise failure
                retries -= 1
            if attempt.failed.issuperset(attempt.endpoint.rails()):
                deadline.check()
                attempt.max_silence = min(2 * attempt.max_silence, self._longest_silence)

    def _begin(self, transfer: Transfer, endpoint: Endpoint) -> _Attempt:
        """Find every request's region first, so that one bad address lets no byte move."""
        while (placed := endpoint.layout.place(transfer.requests)) is None:
            strays = endpoint.layout.strays(transfer.requests)
            asked = strays[:: len(strays) // MAX_ADDRESSES + 1]
            addresses = [address for address, _ in asked]
            endpoint, _ = self._endpoints.refresh(transfer.peer, transfer.deadline, addresses)
            if outside := endpoint.layout.first_unknown(asked):
                raise NotRegistered(
                    f"{describe_range(*outside)} are not inside one buffer that the peer has "
                    "registered; check the address, or register them there first"
                )
        pending, targets = placed
        started = transfer.deadline.started
        if endpoint.layout.newest > started and any(r.since > started for r in targets.values()):
            raise NotRegistered(
                "the peer has restarted, or unregistered that memory, since the transfer "
                "began, so those addresses may have another use; get them from it again"
            )
        return _Attempt(transfer, endpoint, pending, targets, self._silence)

    def _after_changes(self, attempt: _Attempt) -> Endpoint | None:
        """The peer as it is now, or None if all that the attempt uses is still registered."""
        transfer, regions = attempt.transfer, list(attempt.targets.values())
        listed: set[str] = set()
        for first in range(0, len(regions) or 1, MAX_ADDRESSES):
            starts = [region.start for region in regions[first : first + MAX_ADDRESSES]]
            endpoint, answer = self._endpoints.refresh(transfer.peer, transfer.deadline, starts)
            if endpoint is not attempt.endpoint:
                return endpoint
            listed.update(answer["ranges"])
        gone = [number for number, each in attempt.targets.items() if each.record not in listed]
        attempt.endpoint.layout.forget(gone)
        return attempt.endpoint if gone else None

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
        stream = attempt.transfer.stream
        return {} if stream is None else self._notify(attempt, stream)

    def _notify(self, attempt: _Attempt, stream: Stream) -> dict[Rail, Error]:
        if not attempt.is_notifying:
            attempt.is_notifying, attempt.failed = True, frozenset()
            attempt.transfer.deadline.renew()
        timeout = self._limits(attempt)[1]
        # Always the first that works, which keeps all senders' notifications in order.
        rail = attempt.endpoint.rails()[0]
        try:
            stream.send(self._devices[rail[0]], attempt.endpoint.inbox(rail), timeout)
        except (*_RAIL_FAILURES, AccessDenied, RequestFailed) as error:
            attempt.failed |= {rail}
            return {rail: error}
        return {}

    def _limits(self, attempt: _Attempt) -> tuple[float, float]:
        """The `time.monotonic()` by which a round must end, and the seconds for each wait in it."""
        deadline = attempt.transfer.deadline
        # The grace stops no request that is making progress.
        if not deadline.setting:
            return math.inf, attempt.max_silence
        if (left := deadline.left()) <= 0:
            raise deadline.expired()
        return time.monotonic() + left, min(attempt.max_silence, left)

    def _run_round(self, attempt: _Attempt) -> dict[Rail, Error]:
        pending, deadline = attempt.pending, attempt.transfer.deadline
        layout, targets = attempt.endpoint.layout, attempt.targets
        cutoff, timeout = self._limits(attempt)
        rails = attempt.endpoint.rails()
        if len(rails) > 1:
            try:
                imports = layout.imports(pending, targets, rails[0], timeout)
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
                steps.append((share, layout.imports(share, targets, rail, timeout)))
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
