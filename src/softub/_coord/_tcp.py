"""Messages over TCP, sealed with the fabric key if there is one."""

import itertools
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

from softub._base import Error, PeerLost
from softub._coord._connection import Connection, Gone, in_background
from softub._coord._envelope import Envelope, Message, checked
from softub._core import Key

Location = tuple[str, int]

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked worker would keep the port open, and its parent's death would look like a timeout.
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_inherited)


class TcpConnection(Connection):
    """After `authenticate`, a line is valid only on this connection, in its direction and turn."""

    _key = Key()
    # The context that each line is sealed with.
    _outgoing: Iterator[str] = itertools.repeat("")
    _incoming: Iterator[str] = itertools.repeat("")

    def authenticate(self, key: Key, timeout: float) -> None:
        """Both ends call this first. With a key, they exchange sealed nonces."""
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not key:
            return
        protocol = self._envelope.name
        ours, theirs = ("caller", "callee") if self._calling else ("callee", "caller")
        nonces = {ours: secrets.token_hex(16)}
        super()._write(key.seal(f"{protocol}/{ours}", nonces[ours]))
        if (greeting := super()._read(timeout)) is None:
            raise self.timeout_error(timeout)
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
    location: Location, envelope: Envelope, key: Key, request: Message, deadline: float
) -> Message:
    """Raises Gone if nothing listens there, and PeerLost if there is no telling."""
    where = "{}:{}".format(*location)
    try:
        with TcpConnection(socket.socket(), envelope, where, timeout=_left(deadline)) as connection:
            connection.socket.connect(location)
            connection.authenticate(key, _left(deadline))
            connection.send(request)
            answer = connection.receive(_left(deadline))
    except ConnectionRefusedError:
        raise Gone(f"nothing listens at {where}; check that the peer runs, and its port") from None
    except (OSError, UnicodeError) as error:
        raise PeerLost(
            f"no handshake with {where} ({error}); check that it runs softub and can be reached"
        ) from None
    return checked(answer, f"{where} refused: ")


class TcpServer:
    """Answers one request on each connection, on a thread of its own.

    A client has `timeout` seconds to send it. Past `max_clients`, further ones wait.
    """

    def __init__(
        self, address: str, envelope: Envelope, key: Key, *, max_clients: int, timeout: float
    ) -> None:
        self._envelope, self._key, self._timeout = envelope, key, timeout
        self._listener = socket.create_server((address, 0), backlog=1024)
        _listeners.add(self._listener)
        self.location: Location = self._listener.getsockname()
        self._slots = threading.Semaphore(max_clients)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, handler: Callable[[Message], Message]) -> None:
        self._thread = in_background(self._accept, handler)

    def close(self) -> None:
        self._closed.set()
        self._slots.release()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes accept()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        self._listener.close()

    def _accept(self, handler: Callable[[Message], Message]) -> None:
        while self._slots.acquire() and not self._closed.is_set():
            try:
                in_background(self._serve, self._listener.accept()[0], handler)
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads for now
                self._slots.release()
                self._closed.wait(0.05)

    def _serve(self, client: socket.socket, handler: Callable[[Message], Message]) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            with client, suppress(OSError, Error):
                connection = TcpConnection(
                    client, self._envelope, "the caller", calling=False, timeout=self._timeout
                )
                connection.authenticate(self._key, self._timeout)
                connection.answer(handler, _left(deadline))
        finally:
            self._slots.release()


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 1e-3)
