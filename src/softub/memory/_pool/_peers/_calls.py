"""Requests between lenders and borrowers, as UB messages.

Each peer publishes the ticket of its Jetty under its id. A device hands that out by itself, without
the interpreter, so fetching it is also how a peer is known to be alive.
"""

import logging
import os
import select
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    PathUnavailable,
    PeerLost,
    ReceiverNotReady,
    Timeout,
)
from softub._coord import FRESH, Envelope, Gone, JettyServer, Message, Undelivered, call_over_jetty
from softub._core import MAX_SEND, Device, OtherUser, Ticket, pidfd_open
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import Peer, remembers

# The seconds for which a call that can do without a silent peer waits for it.
MAX_SILENCE = 2.0
# The seconds that a peer has for its part of a job, beyond the grace of those that it waits for.
_WORK_TIMEOUT = 60.0
_POOL = Envelope("pool", version=1, max_request=MAX_SEND, max_answer=MAX_SEND)

_log = logging.getLogger("softub.pool")


class Holder(NamedTuple):
    """One handle on a region."""

    id: str
    borrower: Peer
    lease: float


class RpcEndpoint:
    """One peer's end, which both calls and answers."""

    def __init__(
        self, device: Device, me: Peer, handlers: Mapping[str, Callable[..., Message | None]]
    ) -> None:
        self.device = device
        self.me = me
        self.closed = False
        # The last peer that answered a call, its ticket, and when.
        self._answered: tuple[Peer, Ticket, float] | None = None
        # How long a peer which is alive may take over a job.
        self.timeout = device.timeout + _WORK_TIMEOUT
        self._server = JettyServer(
            device, _POOL, {op: partial(_serve, op, each) for op, each in handlers.items()}
        )
        device.publish(_label(me), self._server.ticket)

    def find(self, peer: Peer, max_silence: float | None = None) -> Ticket:
        """Raises Gone if the peer has ended, Timeout at `max_silence`, and otherwise PeerLost."""
        try:
            if not self.has_exited(peer):
                return self.device.fetch(peer.eid, _label(peer), timeout=max_silence)
        except OtherUser:
            raise
        except AccessDenied:
            pass
        except (PeerLost, Timeout, PathUnavailable, ReceiverNotReady) as error:
            if isinstance(error, Timeout) and max_silence is not None:
                raise Timeout(f"{peer.label} does not answer") from None
            if not (isinstance(error, PeerLost) and error._has_ended):
                raise PeerLost(f"{peer.label} does not answer ({error})") from None
        raise Gone(f"{peer.label} has ended")

    def has_ended(self, peer: Peer, max_silence: float = MAX_SILENCE) -> bool:
        """For certain, unlike one that is silent or given up."""
        try:
            self.find(peer, max_silence)
        except (Timeout, PeerLost) as error:
            return isinstance(error, Gone)
        return False

    def has_exited(self, peer: Peer) -> bool:
        """Known only of a process on this host, which its parent need not have collected."""
        if peer.host != self.me.host:
            return False
        try:
            process = pidfd_open(peer.pid)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        poll = select.poll()
        poll.register(process, select.POLLIN)
        exited = bool(poll.poll(0))
        os.close(process)
        return exited

    def call(
        self,
        peer: Peer,
        op: str,
        /,
        timeout: float | None = None,
        max_silence: float | None = None,
        *,
        one_way: bool = False,
        **fields: Any,
    ) -> Message:
        """Raises as `find` does, and what the peer's handler raised.

        one_way: wait only until it is delivered. The peer handles it before later requests.
        """
        request: Message = {"op": op, "fields": fields} | ({"one_way": True} if one_way else {})
        timeout = timeout or self.timeout
        last = self._answered
        is_fresh = last and last[0] == peer and time.monotonic() - last[2] < FRESH
        ticket = last[1] if last and is_fresh and not self.has_exited(peer) else None

        def find() -> Ticket:
            nonlocal ticket
            ticket = self.find(peer, max_silence)
            return ticket

        try:
            answer = call_over_jetty(
                self.device, find, _POOL, peer.label, request, timeout, max_silence, ticket
            )
        except Undelivered as error:
            raise Later(str(error)) from None
        self._answered = (peer, ticket, time.monotonic()) if ticket else None
        return answer

    def close(self) -> None:
        self.closed = True
        with suppress(Closed):
            self.device.publish(_label(self.me), None)
        self._server.close()


def _serve(op: str, handler: Callable[..., Message | None], /, **fields: Any) -> Message | None:
    """The caller may do without an answer, or try elsewhere, and so tell nobody of a refusal."""
    try:
        return handler(**fields)
    except Error as error:
        if not isinstance(error, Later):
            _log.info("refused a request (%s): %s", op, error)
        raise


def ending(lender: str, region: str) -> dict[str, Any]:
    """The field that says that a region has been deleted. A lender of softub 0.1 takes none."""
    return {"ended": region} if remembers(lender) else {}


def _label(peer: Peer) -> str:
    return f"softub-pool/{peer.id}"
