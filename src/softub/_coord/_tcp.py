"""Messages over TCP, sealed with the fabric key. With none, each end checks the other's user."""

import itertools
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from softub._base import Error, InvalidSetting, LimitReached, PeerLost, join_address
from softub._coord._connection import Connection, Gone, answer_timeout
from softub._coord._envelope import Envelope, Message, checked, failure
from softub._core import Key, OtherUser, Owner, Trust, family_of, owner_error, resolve_host
from softub._core import RangeServer as NativeRangeServer

Location = tuple[str, int]

# The seconds after which a caller may lose its place to one that is waiting for it.
_CROWDED_TIMEOUT = 5.0


class Unreachable(PeerLost):
    """No connection was made, and none was refused. Its context is the system's error."""


class TcpConnection(Connection):
    """After `authenticate`, a line is valid only on this connection, in its direction and turn.

    native/bindings/range_server.cpp takes the callee's part too.
    """

    _key = Key()
    # The context that each line is sealed with.
    _outgoing: Iterator[str] = itertools.repeat("")
    _incoming: Iterator[str] = itertools.repeat("")

    def authenticate(self, trust: Trust, timeout: float | None = None) -> None:
        """Both ends call this first. With a key, they exchange sealed nonces."""
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            trust.check_peer(self.socket, self.peer, accepted=not self._calling)
        except OtherUser as refusal:
            if not self._calling:
                with suppress(Error):
                    self.send(failure(refusal))
            raise
        if not (key := trust.key):
            return
        protocol = self._envelope.name
        ours, theirs = ("caller", "callee") if self._calling else ("callee", "caller")
        nonces = {ours: secrets.token_hex(16)}
        super()._write(key.seal(f"{protocol}/{ours}", nonces[ours]))
        greeting = self._wait(super()._read, timeout)
        nonces[theirs] = key.unseal(f"{protocol}/{theirs}", greeting, self.peer)
        session = f"{protocol}/{nonces['caller']}/{nonces['callee']}"
        self._outgoing = (f"{session}/{ours}/{n}" for n in itertools.count(1))
        self._incoming = (f"{session}/{theirs}/{n}" for n in itertools.count(1))
        self._key = key
        # Sealing makes a line a third longer.
        self._limit *= 2

    def _write(self, line: str) -> None:
        super()._write(self._key.seal(next(self._outgoing), line))

    def _read(self, timeout: float) -> str | None:
        line = super()._read(timeout)
        return None if line is None else self._key.unseal(next(self._incoming), line, self.peer)


def call_over_tcp(
    location: Location, envelope: Envelope, trust: Trust, request: Message, deadline: float
) -> Message:
    """Raises Gone if nothing listens there, and PeerLost if there is no telling."""
    where, connected = join_address(*location), False
    try:
        host = resolve_host(location[0])
        unconnected = socket.socket(family_of(host))
        with TcpConnection(unconnected, envelope, where, timeout=_left(deadline)) as connection:
            connection.socket.connect((host, location[1]))
            connected = True
            connection.authenticate(trust, _left(deadline))
            connection.send(request)
            answer = connection.receive(_left(deadline))
    except ConnectionRefusedError:
        advice = "check that the peer runs, and that no firewall rejects its port"
        raise Gone(f"nothing listens at {where}; {advice}") from None
    except (OSError, UnicodeError) as error:
        raise (PeerLost if connected else Unreachable)(
            f"no handshake with {where} ({error}); check that it runs softub and can be reached"
        ) from None
    return checked(answer, f"{where} refused: ")


class RangeServer:
    """Tells callers which ranges hold their addresses, even while the interpreter is busy.

    It answers one request on each connection, with the fields of `describe`, its
    `time.monotonic_ns()` in "now", and the text of each of those ranges in "ranges". A caller may
    pause for the grace. Past `max_callers`, further ones wait, and take the places of those that
    have had `_CROWDED_TIMEOUT`.
    """

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        envelope: Envelope,
        trust: Trust,
        *,
        max_callers: int,
    ) -> None:
        """It keeps copies of the listeners."""

        def refusal(error: Exception | None) -> str:
            return envelope.encode(failure(error)) if error and not trust.trusted else ""

        self._envelope, self._lock, self._is_started = envelope, threading.Lock(), False
        self._fields: Message = {}
        malformed = f"that is no request of this softub's {envelope.name} protocol"
        too_long = f"a request may have at most {envelope.max_request:,} bytes"
        self._native = NativeRangeServer(
            [listener.fileno() for listener in listeners],
            trust.key.native,
            protocol=envelope.name,
            request_start=envelope.encode(self.request(())).removesuffix("]}"),
            malformed=envelope.encode(failure(InvalidSetting(malformed))),
            too_long=envelope.encode(failure(LimitReached(too_long))),
            unknown_user=refusal(owner_error(Owner.UNKNOWN, "the caller")),
            other_user=refusal(owner_error(Owner.OTHER_USER, "the caller")),
            max_request=envelope.max_request,
            max_callers=max_callers,
            timeout=answer_timeout(),
            crowded_timeout=_CROWDED_TIMEOUT,
        )
        # A range's text must need no escaping in JSON.
        self.put, self.erase, self.close = self._native.put, self._native.erase, self._native.close

    @staticmethod
    def request(addresses: Sequence[int]) -> Message:
        return {"op": "find", "at": addresses}

    def describe(self, **fields: object) -> None:
        """Add to the fields of its answers, or change them."""
        with self._lock:
            if not fields.items() <= self._fields.items():
                self._fields |= fields
                if self._is_started:
                    self._native.describe(self._envelope.encode(self._fields))

    def start(self) -> None:
        with self._lock:
            self._native.describe(self._envelope.encode(self._fields))
            self._is_started = True


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-3)
