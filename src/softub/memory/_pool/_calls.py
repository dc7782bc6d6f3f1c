"""Requests between lenders and borrowers, as UB messages.

Each peer publishes the ticket of its Jetty under its id. A device hands that out by itself, without
the interpreter, so fetching it is also how a peer is known to be alive.
"""

import json
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    InvalidSetting,
    PathUnavailable,
    PeerLost,
    ReceiverNotReady,
    Timeout,
)
from softub._coord import Message, keepers
from softub._core import MAX_SEND, Completion, Device, Jetty, Ticket, pidfd_open
from softub.memory._pool._errors import Later, LeaseExpired
from softub.memory._pool._state import Peer

VERSION = 1
# The seconds that a peer which is alive has to answer.
PATIENCE = 60.0
_RECEIVES = 8
_MOST_AT_ONCE = 256
_KINDS = {kind.__name__: kind for kind in (Later, LeaseExpired)}


class Gone(PeerLost):
    """The peer has certainly ended: it is not merely silent."""


def in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="softub-pool", daemon=True)
    thread.start()
    return thread


class Line:
    """One peer's end. Each request that comes runs its handler on a thread of its own."""

    def __init__(
        self, device: Device, me: Peer, handlers: Mapping[str, Callable[..., Message]]
    ) -> None:
        self.device = device
        self.me = me
        self._handlers = handlers
        self._room = threading.Semaphore(_MOST_AT_ONCE)
        self._jetty = device.create_jetty(depth=_RECEIVES)
        for _ in range(_RECEIVES):
            buffer = bytearray(MAX_SEND)
            self._jetty.post_recv(buffer, wr_id=buffer)
        device.publish(_label(me), self._jetty.grant())
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = in_background(self._serve)

    def find(self, peer: Peer) -> Ticket:
        """Raises PeerLost unless the peer answers."""
        try:
            if not self.has_exited(peer):
                return self.device.fetch(peer.eid, _label(peer))
        except AccessDenied:
            pass
        except (PeerLost, Timeout, PathUnavailable, ReceiverNotReady) as error:
            raise PeerLost(f"{_name(peer)} does not answer ({error})") from None
        raise Gone(f"{_name(peer)} has ended")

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

    def call(self, peer: Peer, op: str, /, patience: float = PATIENCE, **fields: Any) -> Message:
        """Raises PeerLost if the peer ends or falls silent, and what its handler raised."""
        ticket = self.find(peer)
        deadline = time.monotonic() + patience
        answer = bytearray(MAX_SEND)
        with self.device.import_jetty(ticket) as remote, self.device.create_jetty(depth=1) as jetty:
            jetty.post_recv(answer)
            request = {"softub": VERSION, "op": op, "to": str(jetty.grant()), "fields": fields}
            # Unsignalled, so that the first completion is the answer or why there is none.
            jetty.post_send(remote, _encode(request), signalled=False)
            while not (done := _next(jetty, 0.5)):
                self.find(peer)
                if time.monotonic() > deadline:
                    raise Timeout(
                        f"{op} at {_name(peer)}: it is alive, but gave no answer in {patience:g} "
                        "s; check the load on its host"
                    )
        if done.error is not None:
            self.find(peer)
            raise Later(f"{op} at {_name(peer)}: {done.error}")
        found: Message = json.loads(answer[: done.nbytes])
        if kind := _KINDS.get(found.get("error", "")):
            raise kind(found["message"])
        return keepers.checked(found)

    def close(self) -> None:
        with suppress(Closed):
            self.device.publish(_label(self.me), None)
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        self._jetty.close()

    def _serve(self) -> None:
        # Not Jetty.wait, which would take the device's work away from the program's own threads.
        with suppress(Closed):
            poll = select.poll()
            poll.register(self._jetty, select.POLLIN)
            poll.register(self._stop, select.POLLIN)
            while True:
                self._jetty.arm()
                if any(ready == self._stop for ready, _ in poll.poll()):
                    return
                for done in self._jetty.poll():
                    if done.ok:
                        self._begin(bytes(done.wr_id[: done.nbytes]))
                    self._jetty.post_recv(done.wr_id, wr_id=done.wr_id)

    def _begin(self, data: bytes) -> None:
        self._room.acquire()
        try:
            in_background(self._answer, data)
        except RuntimeError:  # there is no thread to be had, so later requests wait for this one
            self._answer(data)

    def _answer(self, data: bytes) -> None:
        # The asker may have gone, and what cannot be read cannot be answered.
        with suppress(Error, ValueError, KeyError, TypeError, RecursionError):
            try:
                request = json.loads(data)
                answer = _encode(self._handle(request))
                with (
                    self.device.import_jetty(request["to"]) as remote,
                    self.device.create_jetty(depth=1) as jetty,
                ):
                    jetty.post_send(remote, answer)
                    jetty.wait()
            finally:
                self._room.release()

    def _handle(self, request: Message) -> Message:
        try:
            if request["softub"] != VERSION:
                raise InvalidSetting(
                    f"{_name(self.me)} speaks version {VERSION} of the pool's messages, not "
                    f"{request['softub']!r:.20}; use one softub throughout"
                )
            return self._handlers[request["op"]](**request["fields"])
        except Exception as error:
            return keepers.failure(error)


def _next(jetty: Jetty, timeout: float) -> Completion | None:
    try:
        return jetty.wait(timeout=timeout)[0]
    except Timeout:
        return None


def _encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def _label(peer: Peer) -> str:
    return f"softub-pool/{peer.id}"


def _name(peer: Peer) -> str:
    return f"process {peer.pid} on {peer.node or peer.hostname}"
