"""Set-up messages between the two ends of `softub perf`, which take turns."""

import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from softub._base import Error
from softub._coord import Connection, Envelope, Message, checked, failure, in_background
from softub.cli._failure import EXPECTED, Failure

PERF = Envelope("perf", version=2, max_request=8192, max_answer=8192)
_HEARTBEAT = 2.0

_T = TypeVar("_T")


def field(message: Message, name: str, kind: type[_T]) -> _T:
    """A value from the other end, with its type checked."""
    if type(value := message.get(name)) is not kind:
        raise invalid(name)
    return value


def invalid(name: str) -> Failure:
    return Failure(f"the other end sent a set-up message without a valid {name!r}")


class Channel:
    def __init__(self, connection: Connection) -> None:
        self.peer = connection.peer
        self._connection = connection
        self._next: Message | None = None
        self._last_heard = time.monotonic()

    def send(self, op: str, **fields: object) -> None:
        try:
            self._connection.send({"op": op, **fields})
        except ConnectionError:
            self.check()  # raises the peer's own error, if it sent one
            raise

    def receive(self, *ops: str, timeout: float | None = None) -> Message:
        """The next message, which must be one of `ops`."""
        while self._next is None:
            # Only "finished" follows work of any length, so only before it are there heartbeats.
            self._on_message(
                self._connection.receive(timeout), expects_heartbeats="finished" in ops
            )
        message, self._next = self._next, None
        if message.get("op") not in ops:
            raise Failure(f"{self.peer} sent a set-up message out of turn")
        return message

    def check(self) -> None:
        """Raise if the other end has failed, left or gone silent. It does not wait."""
        while self._next is None and (message := self._connection.poll(0)) is not None:
            self._on_message(message, expects_heartbeats=True)
        if time.monotonic() - self._last_heard > self._connection.timeout:
            raise self._connection.timeout_error(self._connection.timeout)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Send heartbeats while the block runs, however long that is, and then "finished"."""
        over = threading.Event()

        def beat() -> None:
            with suppress(Error):
                while not over.wait(_HEARTBEAT):
                    # The other end does not read while messages keep it busy.
                    if self._connection.is_ready(select.POLLOUT):
                        self._connection.send({"op": "heartbeat"})

        thread = in_background(beat)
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
            with suppress(Error):
                self._connection.send(failure(error))
            raise

    def _on_message(self, message: Message, *, expects_heartbeats: bool) -> None:
        self._last_heard = time.monotonic()
        checked(message, f"{self.peer} failed: ")
        if not (expects_heartbeats and message.get("op") == "heartbeat"):
            self._next = message
