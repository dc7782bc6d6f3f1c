"""Set-up messages between two processes: one line of JSON each, bounded and versioned."""

import json
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from softub._core import Conversation, Key
from softub.cli._failure import EXPECTED, Failure, describe

VERSION = 1
MAX_MESSAGE = 8192
# Long enough for a busy host to start Python, or to fill the largest buffer.
PATIENCE = 30.0
_HEARTBEAT = 2.0

_T = TypeVar("_T")


class Message:
    """Fields from the other end, whose types are checked as they are taken."""

    def __init__(self, fields: dict[str, Any], sender: str) -> None:
        self.kind = fields.get("kind")
        self._fields = fields
        self._sender = sender

    def get(self, name: str, kind: type[_T]) -> _T:
        value = self._fields.get(name)
        if type(value) is not kind:
            raise self.invalid(name)
        return value

    def invalid(self, name: str) -> Failure:
        return Failure(f"{self._sender} sent a set-up message without a valid {name!r}")


class Channel:
    """A connection to `peer`, which is how messages name the other end."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.peer = peer
        self._socket = connection
        self._socket.settimeout(PATIENCE)
        self._unread = b""
        self._next: Message | None = None
        self._last_heard = time.monotonic()
        self._talk = Conversation(Key(), "perf", peer, calling=False)

    def protect(self, key: Key, patience: float, *, calling: bool) -> None:
        """If there is a key, hear that the other end has it too, and seal all that follows."""
        if not key:
            return
        self._talk = Conversation(key, "perf", self.peer, calling=calling)
        self._send_line(self._talk.greeting())
        if (line := self._read_line(time.monotonic() + patience)) is None:
            raise self._silent(patience)
        self._talk.hear_greeting(line)

    def send(self, kind: str, **fields: object) -> None:
        self._send_line(self._talk.seal(json.dumps({"softub": VERSION, "kind": kind, **fields})))

    def receive(self, *kinds: str, patience: float = PATIENCE) -> Message:
        """The next message, which must be of one of `kinds`."""
        deadline = time.monotonic() + patience
        while self._next is None:
            if time.monotonic() > deadline or not self._take_line(deadline):
                raise self._silent(patience)
            if "finished" in kinds:
                # Only that message follows work of any length, so only there do heartbeats count.
                deadline = time.monotonic() + patience
        message, self._next = self._next, None
        if message.kind not in kinds:
            raise Failure(f"{self.peer} sent a set-up message out of turn")
        return message

    def check(self) -> None:
        """Raise if the other end has failed, left or gone silent. It does not wait."""
        while self._next is None and self._take_line(time.monotonic()):
            pass
        if time.monotonic() - self._last_heard > PATIENCE:
            raise self._silent(PATIENCE)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Send heartbeats while the block runs, however long that is, and then "finished"."""
        over = threading.Event()

        def beat() -> None:
            with suppress(OSError):
                while not over.wait(_HEARTBEAT):
                    # The other end does not read while messages keep it busy.
                    if self._ready(select.POLLOUT, 0):
                        self._socket.sendall(b"\n")

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
        self.send("finished")

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Tell the other end why the block failed, so that it need not guess."""
        try:
            yield
        except EXPECTED as error:
            with suppress(*EXPECTED):
                self.send("failed", why=describe(error)[:500])
            raise

    def _send_line(self, line: str) -> None:
        try:
            self._socket.sendall(f"{line}\n".encode())
        except OSError:
            self.check()  # it may have said why it left
            raise self._gone() from None

    def _take_line(self, deadline: float) -> bool:
        line = self._read_line(deadline)
        if line:
            self._next = self._parse(self._talk.unseal(line))
        return line is not None

    def _read_line(self, deadline: float) -> str | None:
        while b"\n" not in self._unread:
            if len(self._unread) >= MAX_MESSAGE:
                raise Failure(f"{self.peer} sent a set-up message of over {MAX_MESSAGE} bytes")
            if not self._ready(select.POLLIN, deadline - time.monotonic()):
                return None
            try:
                more = self._socket.recv(MAX_MESSAGE - len(self._unread))
            except OSError:
                more = b""
            if not more:
                raise self._gone()
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        self._last_heard = time.monotonic()
        return line.decode(errors="replace")

    def _parse(self, line: str) -> Message:
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict) or type(fields.get("softub")) is not int:
            raise Failure(f"{self.peer} does not speak softub's set-up protocol")
        if fields["softub"] != VERSION:
            raise Failure(
                f"{self.peer} speaks set-up version {fields['softub']}, not {VERSION}; "
                "run the same softub at both ends"
            )
        message = Message(fields, self.peer)
        if message.kind == "failed":
            why = "".join(c if c.isprintable() else "?" for c in message.get("why", str))
            raise Failure(f"{self.peer} failed: {why}")
        return message

    def _ready(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, event)
        return bool(poller.poll(max(seconds, 0) * 1000))

    def _gone(self) -> Failure:
        return Failure(f"{self.peer} left before the end")

    def _silent(self, seconds: float) -> Failure:
        return Failure(f"{self.peer} has not answered for {seconds:g} s")
