"""What engines say to each other over TCP: one line of JSON each way, on a new connection.

With a fabric key, a greeting each way comes first, and every line is sealed.
"""

import json
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from softub._base import Error, PeerLost
from softub._core import Conversation, Key
from softub.transfer._errors import Gone, HandshakeFailed

VERSION = 1
MAX_REQUEST = 1 << 20
_MAX_ANSWER = 64 << 20
_MOST_AT_ONCE = 64
_PATIENCE = 5.0

Message: TypeAlias = dict[str, Any]
Location: TypeAlias = tuple[str, int]

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked worker would keep the port open, and its parent's death would look like a silence.
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_inherited)


def encode(message: Message) -> bytes:
    return f"{_text(message)}\n".encode()


def _text(message: Message) -> str:
    return json.dumps({"softub_transfer": VERSION, **message})


def decode(data: bytes | str, sender: str) -> Message:
    try:
        message = json.loads(data)
        version = message["softub_transfer"]
    except (ValueError, RecursionError, KeyError, TypeError):
        raise HandshakeFailed(
            f"{sender} does not speak softub's handshake; both ends must use softub's engine"
        ) from None
    if version != VERSION:
        raise HandshakeFailed(
            f"{sender} has handshake version {version!r:.20}, not {VERSION}; "
            "run the same softub at both ends"
        )
    return dict(message)


def ask(location: Location, request: Message, deadline: float, key: Key) -> Message:
    """Raises Gone if nothing listens there, and PeerLost if there is no telling."""
    where = "{}:{}".format(*location)
    talk = Conversation(key, "transfer", f"the engine at {where}", calling=True)
    try:
        with socket.socket() as connection:
            connection.settimeout(_left(deadline))
            connection.connect(location)
            if key:
                _send_line(connection, talk.greeting())
                talk.hear_greeting(_read_line(connection, MAX_REQUEST, deadline))
            _send_line(connection, talk.seal(_text(request)))
            line = _read_line(connection, _MAX_ANSWER, deadline)
    except ConnectionRefusedError:
        raise Gone(
            f"nothing listens at {where}; check that the peer runs, and that this is its "
            "get_rpc_port()"
        ) from None
    except (OSError, UnicodeError) as error:
        raise PeerLost(
            f"no handshake with {where} ({error}); check that it runs softub's engine and can be "
            "reached"
        ) from None
    answer = decode(talk.unseal(line), where)
    if "refused" in answer:
        raise HandshakeFailed(f"{where} refused: {answer['refused']!r:.300}")
    return answer


class Listener:
    """Answers each request with `handle`, on a thread of its own."""

    def __init__(self, address: str, key: Key) -> None:
        self._key = key
        self._socket = socket.create_server((address, 0), backlog=1024)
        _listeners.add(self._socket)
        self.location: Location = self._socket.getsockname()
        self._room = threading.Semaphore(_MOST_AT_ONCE)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def serve(self, handle: Callable[[Message], Message]) -> None:
        self._thread = in_background(self._accept, handle)

    def close(self) -> None:
        self._closed.set()
        self._room.release()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which wakes accept()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        self._socket.close()

    def _accept(self, handle: Callable[[Message], Message]) -> None:
        while self._room.acquire() and not self._closed.is_set():
            try:
                in_background(self._answer, self._socket.accept()[0], handle)
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads for now
                self._room.release()
                self._closed.wait(0.05)

    def _answer(self, connection: socket.socket, handle: Callable[[Message], Message]) -> None:
        talk = Conversation(self._key, "transfer", "the caller", calling=False)
        deadline = time.monotonic() + _PATIENCE
        try:
            with connection, suppress(OSError, Error):
                if self._key:
                    # Whatever came, since a greeting tells a caller that the keys differ.
                    line = _read_line(connection, MAX_REQUEST, deadline)
                    _send_line(connection, talk.greeting())
                    talk.hear_greeting(line)
                try:
                    # Sealing makes a line a third longer.
                    line = _read_line(connection, MAX_REQUEST * (2 if self._key else 1), deadline)
                    answer = handle(decode(talk.unseal(line), "the caller"))
                except Error as error:
                    answer = {"refused": str(error)}
                connection.settimeout(_PATIENCE)
                _send_line(connection, talk.seal(_text(answer)))
        finally:
            self._room.release()


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="softub-transfer", daemon=True)
    thread.start()
    return thread


def _send_line(connection: socket.socket, line: str) -> None:
    connection.sendall(f"{line}\n".encode())


def _read_line(connection: socket.socket, limit: int, deadline: float) -> str:
    line = bytearray()
    while not line.endswith(b"\n"):
        connection.settimeout(_left(deadline))
        if not (more := connection.recv(1 << 16)):
            raise ConnectionResetError("it hung up")
        line += more
        if len(line) > limit:
            raise HandshakeFailed(f"a handshake message has at most {limit:,} bytes")
    return line[:-1].decode(errors="replace")


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left
