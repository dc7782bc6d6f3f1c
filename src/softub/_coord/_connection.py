"""Messages over a socket, one to a line."""

import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from softub._base import Closed, Error, LimitReached, PeerLost, Resource, Timeout
from softub._coord._envelope import Envelope, Message, checked, failure

# Seconds: for a peer's own work, and the most that one turn of a wait counts for.
_WORK = 30.0
_TURN = 1.0

_T = TypeVar("_T")


class Disconnected(PeerLost, ConnectionError):
    """The other end has closed the connection."""


class Gone(PeerLost):
    """The peer has certainly ended: it is not merely silent."""


def answer_timeout() -> float:
    """The default seconds that a peer has to start, or to answer. They outlast the grace."""
    from softub._core import default_timeout  # which a child that only answers need not load

    return default_timeout() + _WORK


def in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="softub", daemon=True)
    thread.start()
    return thread


class Connection(Resource):
    """One end. Errors call the other end `peer`. Threads may share `call`, and take turns."""

    def __init__(
        self,
        connected: socket.socket,
        envelope: Envelope,
        peer: str,
        *,
        calling: bool = True,
        timeout: float | None = None,
    ) -> None:
        timeout = answer_timeout() if timeout is None else timeout
        connected.settimeout(timeout if timeout < math.inf else None)
        self.socket = connected
        self.peer = peer
        self.timeout = timeout
        self._envelope = envelope
        self._calling = calling
        self._limit = envelope.max_answer if calling else envelope.max_request
        self._unread = bytearray()
        self._ended = False
        self._call_lock = threading.Lock()
        self._opener = os.getpid()

    def call(self, request: Mapping[str, Any], timeout: float | None = None) -> Message:
        """Return the answer, or raise what the peer's handler raised."""
        if os.getpid() != self._opener:
            raise Closed(f"the connection to {self.peer} was inherited through fork()")
        with self._call_lock:
            if self.socket.fileno() < 0:
                raise Closed(f"the connection to {self.peer} is closed; open another")
            try:
                self.send(request)
                answer = self.receive(timeout)
            except BaseException:
                # A late answer would be taken for the next request's.
                self.close()
                raise
        return checked(answer)

    def answer(self, handler: Callable[[Message], Message], timeout: float | None = None) -> None:
        """Receive one request, and send back what `handler` returns or raises."""
        try:
            self.send(handler(self.receive(timeout)))
        except Exception as error:
            if self._ended:
                raise
            self.send(failure(error))

    def send(self, message: Mapping[str, Any]) -> None:
        self._write(self._envelope.encode(message))

    def receive(self, timeout: float | None = None) -> Message:
        return self._wait(self.poll, timeout)

    def poll(self, timeout: float) -> Message | None:
        """The next message, if it comes in time."""
        line = self._read(timeout)
        return None if line is None else self._envelope.decode(line, self.peer)

    def is_ready(self, event: int, timeout: float = 0) -> bool:
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(max(timeout, 0) * 1000 if timeout < math.inf else None))

    def timeout_error(self, timeout: float) -> Timeout:
        return Timeout(
            f"{self.peer} has not answered for {timeout:.3g} s; check that it is not stopped"
        )

    def close(self) -> None:
        self.socket.close()

    def _wait(self, poll: Callable[[float], _T | None], timeout: float | None) -> _T:
        """It counts turns, not the clock, so that this process's own pause costs the peer one."""
        left = timeout = self.timeout if timeout is None else timeout
        while (found := poll(min(left, _TURN) if left < math.inf else left)) is None:
            if (left := left - _TURN) <= 0:
                raise self.timeout_error(timeout)
        return found

    def _write(self, line: str) -> None:
        try:
            self.socket.sendall(f"{line}\n".encode(), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._end(error) from None

    def _read(self, timeout: float) -> str | None:
        deadline, searched = time.monotonic() + timeout, 0
        while (end := self._unread.find(b"\n", searched, self._limit + 1)) < 0:
            if (searched := len(self._unread)) > self._limit:
                raise LimitReached(
                    f"a message from {self.peer} may have at most {self._limit:,} bytes"
                )
            if not self.is_ready(select.POLLIN, deadline - time.monotonic()):
                return None
            try:
                more = self.socket.recv(1 << 16)
            except OSError as error:
                raise self._end(error) from None
            if not more:
                raise self._end()
            self._unread += more
        line = self._unread[:end].decode(errors="replace")
        del self._unread[: end + 1]
        return line

    def _end(self, cause: OSError | None = None) -> Error:
        self._ended = True
        if isinstance(cause, TimeoutError):
            return self.timeout_error(self.timeout)
        return Disconnected(f"{self.peer} has exited or closed the connection")
