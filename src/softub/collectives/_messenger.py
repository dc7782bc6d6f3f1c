"""Short messages between ranks, and noticing that a rank has gone."""

import secrets
import struct
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from typing import Any

from softub._base import AccessDenied, Closed, Error, Timeout
from softub._core import Completion, Device, Jetty, RemoteJetty, RemoteSegment

# The most data that travels in a message, which saves reading it.
INLINE = 4096

_HEAD = struct.Struct("<QHIq")  # the sender's identity, a kind, a number and a tag
_MESSAGE = INLINE + 512
_RECEIVES = 256
_DEPTH = 4096
_KINDS = "jetty", "segment"
_SENT, _PROBED = object(), object()


class Messenger(ABC):
    """A Jetty and a segment of this rank, and the imports of their like at every other rank.

    A rank that does not collect its messages runs out of receives. Further ones then wait at their
    senders, in order, for as long as it takes.
    """

    def __init__(self, device: Device, rank: int, size: int, nbytes: int, access: str) -> None:
        self.rank = rank
        self._device = device
        self._size = size
        self.identity = secrets.randbits(64)
        self._ranks: dict[int, int] = {}
        self._peers: dict[int, tuple[RemoteJetty, RemoteSegment]] = {}
        # One for each rank, so that no read waits for a silent rank, or for the ack of a message.
        self._readers: dict[int, Jetty] = {}
        self._unacknowledged = [0] * size
        # Each rank has a share of the Jetty's depth, and its other messages wait here.
        self._share = _DEPTH // size
        self._backlog: dict[int, deque[bytes]] = {}
        self._probed: set[int] = set()
        self._lost: dict[int, str] = {}
        self._probe_byte = bytearray(1)
        self._completions = device.create_completion_queue()
        self._jetty = Jetty(
            device, _DEPTH, "rol", completions=self._completions, retry_for_ever=True
        )
        self.segment = device.alloc(nbytes, access)
        for _ in range(_RECEIVES + size):
            buffer = memoryview(bytearray(_MESSAGE))
            self._jetty.post_recv(buffer, wr_id=buffer)
        # Whoever can read the group's store may be another user, so no ticket goes through it.
        for ticket in (self._jetty.grant(), self.segment.grant()):
            device.publish(_label(self.identity, ticket.kind), ticket)

    def connect(self, peer: int, eid: str, identity: int, timeout: float | None) -> None:
        device = self._device
        jetty, segment = (
            device.fetch(eid, _label(identity, kind), timeout=timeout) for kind in _KINDS
        )
        self._ranks[identity] = peer
        self._peers[peer] = (
            device.import_jetty(jetty, timeout=timeout),
            device.import_segment(segment, timeout=timeout),
        )

    def close(self) -> None:
        """Once this returns, no read that it has started changes anything."""
        self._completions.close()
        for jetty, segment in self._peers.values():
            jetty.close()
            segment.close()
        self.segment._close(wait=False)
        with suppress(Closed):
            for kind in _KINDS:
                self._device.publish(_label(self.identity, kind), None)

    @abstractmethod
    def _on_message(self, sender: int, kind: int, number: int, tag: int, body: bytes) -> None: ...

    @abstractmethod
    def _on_completion(self, peer: int, about: Any, completion: Completion) -> None:
        """For a request that was posted on `_reader(peer)` with the wr_id `(peer, about)`."""

    def _send(self, peer: int, kind: int, number: int, tag: int, body: bytes) -> None:
        if peer in self._lost:
            return
        message = _HEAD.pack(self.identity, kind, number, tag) + body
        if self._unacknowledged[peer] < self._share:
            self._jetty.post_send(self._peers[peer][0], message, wr_id=(peer, _SENT))
            self._unacknowledged[peer] += 1
        else:
            self._backlog.setdefault(peer, deque()).append(message)

    def _reader(self, peer: int) -> Jetty:
        if peer not in self._readers:
            depth = self._size + 1
            self._readers[peer] = self._device.create_jetty(
                depth=depth, completions=self._completions
            )
        return self._readers[peer]

    def _cancel_reads(self, peer: int) -> None:
        if reader := self._readers.pop(peer, None):
            reader.close()
        self._probed.discard(peer)

    def _probe(self, peer: int) -> None:
        # A read needs no receive, so it succeeds however long the peer computes between calls.
        if peer not in self._probed and peer not in self._lost:
            self._probed.add(peer)
            segment = self._peers[peer][1]
            self._reader(peer).post_read(segment, self._probe_byte, wr_id=(peer, _PROBED))

    def _wait(self, timeout: float) -> list[Completion]:
        try:
            return self._completions.wait(1, timeout)
        except Timeout:
            return []

    def _dispatch(self, completion: Completion) -> None:
        about = completion.wr_id
        if type(about) is memoryview:
            identity, kind, number, tag = _HEAD.unpack_from(about)
            body = about[_HEAD.size : completion.nbytes].tobytes()
            self._jetty.post_recv(about, wr_id=about)
            # A later group of the same name may have found this one's entries in the store.
            if completion.ok and identity in self._ranks:
                self._on_message(self._ranks[identity], kind, number, tag, body)
            return

        peer, about = about
        if about is _PROBED:
            self._probed.discard(peer)
        elif about is not _SENT:
            self._on_completion(peer, about, completion)
            return
        elif completion.ok and (backlog := self._backlog.get(peer)):
            self._jetty.post_send(self._peers[peer][0], backlog.popleft(), wr_id=(peer, _SENT))
            if not backlog:
                del self._backlog[peer]
        else:
            self._unacknowledged[peer] -= 1
        if completion.error is not None:
            self._lose(peer, completion.error)

    def _lose(self, peer: int, error: Error) -> None:
        what = "has closed the group" if isinstance(error, AccessDenied) else f"is lost ({error})"
        self._lost.setdefault(peer, f"rank {peer} {what}")
        self._backlog.pop(peer, None)

    def _late(self, peer: int | None, timeout: float) -> Timeout:
        who = "every other rank" if peer is None else f"rank {peer}"
        return Timeout(
            f"{who} kept rank {self.rank} waiting for {timeout:g} s; check that it makes the "
            "matching call, or raise the group's timeout"
        )


def _label(identity: int, kind: str) -> str:
    return f"softub-collectives/{identity:x}/{kind}"
