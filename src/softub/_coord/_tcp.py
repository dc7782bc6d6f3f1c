"""Messages over TCP, sealed with the fabric key. With none, each end checks the other's user."""

import itertools
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from softub._base import Error, PeerLost, join_address
from softub._coord._connection import Connection, Gone, answer_timeout, in_background
from softub._coord._envelope import Envelope, Message, checked, failure
from softub._core import Key, OtherUser, Ports, Trust, family_of, listen_tcp

Location = tuple[str, int]

# The seconds after which a client may lose its place to one that is waiting for it.
_CROWDED_TIMEOUT = 5.0

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked worker would keep the port open, and its parent's death would look like a timeout.
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_inherited)


class Unreachable(PeerLost):
    """No connection was made, and none was refused. Its context is the system's error."""


class TcpConnection(Connection):
    """After `authenticate`, a line is valid only on this connection, in its direction and turn."""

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
        unconnected = socket.socket(family_of(location[0]))
        with TcpConnection(unconnected, envelope, where, timeout=_left(deadline)) as connection:
            connection.socket.connect(location)
            connected = True
            connection.authenticate(trust, _left(deadline))
            connection.send(request)
            answer = connection.receive(_left(deadline))
    except ConnectionRefusedError:
        raise Gone(f"nothing listens at {where}; check that the peer runs, and its port") from None
    except (OSError, UnicodeError) as error:
        raise (PeerLost if connected else Unreachable)(
            f"no handshake with {where} ({error}); check that it runs softub and can be reached"
        ) from None
    return checked(answer, f"{where} refused: ")


class TcpServer:
    """Answers one request on each connection, on a thread of its own.

    A client may pause for the grace. Past `max_clients`, further ones wait, and take the places
    of those that have had `_CROWDED_TIMEOUT`.
    """

    def __init__(
        self,
        address: str,
        envelope: Envelope,
        trust: Trust,
        *,
        max_clients: int,
        ports: Ports | None = None,
    ) -> None:
        self._envelope, self._trust, self._timeout = envelope, trust, answer_timeout()
        self._listener = listen_tcp(address, ports, backlog=1024)
        _listeners.add(self._listener)
        self.location: Location = self._listener.getsockname()[:2]
        self._max_clients = max_clients
        # When each client was accepted.
        self._clients: dict[socket.socket, float] = {}
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, handler: Callable[[Message], Message]) -> None:
        self._thread = in_background(self._accept, handler)

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes accept()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        self._listener.close()

    def _accept(self, handler: Callable[[Message], Message]) -> None:
        while not self._closed.is_set():
            try:
                with ExitStack() as on_failure:
                    client = self._listener.accept()[0]
                    on_failure.callback(self._leave, client)
                    self._admit(client)
                    in_background(self._serve, client, handler)
                    on_failure.pop_all()
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads for now
                self._closed.wait(0.05)

    def _admit(self, client: socket.socket) -> None:
        with self._changed:
            while len(self._clients) >= self._max_clients:
                if self._closed.is_set():
                    raise ConnectionAbortedError
                oldest, since = next(iter(self._clients.items()))
                if (left := since + _CROWDED_TIMEOUT - time.monotonic()) <= 0:
                    with suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                self._changed.wait(left if left > 0 else None)
            self._clients[client] = time.monotonic()

    def _leave(self, client: socket.socket) -> None:
        with self._changed:
            self._clients.pop(client, None)
            client.close()
            self._changed.notify()

    def _serve(self, client: socket.socket, handler: Callable[[Message], Message]) -> None:
        try:
            with suppress(OSError, Error):
                connection = TcpConnection(
                    client, self._envelope, "the caller", calling=False, timeout=self._timeout
                )
                connection.authenticate(self._trust)
                connection.answer(handler)
        finally:
            self._leave(client)


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-3)
