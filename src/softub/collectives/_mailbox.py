"""Short messages between ranks, and noticing that a rank has gone."""

import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

from softub._base import AccessDenied, Error, PeerLost, Timeout
from softub._core import Completion, Data, Device, RemoteJetty, RemoteSegment
from softub.collectives._calls import ReduceOp

# The most data that travels in a message, which saves reading it and saying so.
INLINE = 4096
AGREE, OFFER, DONE, _EMPTY, _ABORT, READ = range(6)

_HEAD = struct.Struct("<HHHq")  # sender, kind, piggybacked DONEs, tag
_MESSAGE = INLINE + 512
_RECEIVES = 256
_PROBE_EVERY = 0.1
_ABORT_TIMEOUT = 0.5

_Key: TypeAlias = tuple[int, int, int]


class Mailbox:
    """Any number of threads may wait. One collects completions, and dispatches them to all."""

    def __init__(self, device: Device, rank: int, size: int, timeout: float | None) -> None:
        self.rank = rank
        self.timeout = timeout
        self._completions = device.create_completion_queue()
        self.jetty = device.create_jetty(depth=4096, completions=self._completions)
        # On the other Jetty, a direct read would wait for the acks of earlier messages.
        self._reader = device.create_jetty(depth=2 * size, completions=self._completions)
        # The ranks on the direct path.
        self.direct: set[int] = set()
        self._linger = device.timeout
        self._peers: dict[int, tuple[RemoteJetty, RemoteSegment]] = {}
        self._lock = threading.Lock()
        self._dispatched = threading.Condition(self._lock)
        self._collecting = False
        self._waiters = 0
        self._messages: dict[_Key, deque[bytes]] = {}
        # By rank, the tags of the DONEs that nobody waits for any more.
        self._abandoned: list[set[int]] = [set() for _ in range(size)]
        self._unacknowledged = [0] * size
        self._owed: dict[int, int] = {}
        self._last_served = rank
        self._probed: set[int] = set()
        self._lost: dict[int, str] = {}
        self.abandoned: Error | None = None
        self._probe_byte = bytearray(1)
        for _ in range(_RECEIVES + size):
            buffer = memoryview(bytearray(_MESSAGE))
            self.jetty.post_recv(buffer, wr_id=buffer)

    def connect(self, peer: int, jetty: RemoteJetty, outbox: RemoteSegment) -> None:
        self._peers[peer] = jetty, outbox
        if outbox.path == "direct":
            self.direct.add(peer)

    def send(self, peer: int, kind: int, tag: int = 0, body: bytes = b"") -> None:
        with self._lock:
            self._send(peer, kind, tag, body)

    def owe_done(self, peer: int) -> None:
        """Send a DONE with the next message to `peer`, or alone before this rank next waits."""
        self._owed[peer] = self._owed.get(peer, 0) + 1

    def take(self, peer: int, kind: int, tag: int = 0) -> bytes:
        """The oldest such message from `peer`, once there is one."""
        key = peer, kind, tag
        with self._lock:
            if key not in self._messages:
                self._await((key,))
            return self._pop(key)

    def take_any(self, kind: int, tag: int) -> tuple[int, bytes]:
        """The same from any rank, with that rank. Ranks are served round-robin."""
        with self._lock:
            peers = sorted(self._peers, key=lambda peer: (peer <= self._last_served, peer))
            key = self._await([(peer, kind, tag) for peer in peers])
            self._last_served = key[0]
            return key[0], self._pop(key)

    def abandon(self, peer: int, tag: int) -> None:
        """Drop that DONE, now or when it comes."""
        with self._lock:
            if self._messages.pop((peer, DONE, tag), None) is None:
                self._abandoned[peer].add(tag)

    def count_abandoned(self, peer: int) -> int:
        """How many of those have yet to come."""
        if self._abandoned[peer]:
            with self._lock:
                while self._collect(0):
                    pass
        return len(self._abandoned[peer])

    def read(self, peer: int, out: Data, offset: int, how: ReduceOp | None) -> None:
        """Start to read from the outbox of `peer`. `take(peer, READ)` waits for it."""
        outbox, about = self._peers[peer][1], (peer, READ)
        op, dtype, _ = how or (None, None, None)
        self._reader.post_read(outbox, out, offset, wr_id=about, reduce=op, dtype=dtype, order="no")

    def drain(self, peer: int | None = None, timeout: float | None = None) -> None:
        """Wait until what was sent has arrived, so that this process may exit at once.

        A peer that has gone is no error here: it may have finished, with its last ack lost.
        """
        counts = self._unacknowledged
        deadline = time.monotonic() + (timeout or self._linger)
        with self._lock:
            self._flush_dones()
            while any(counts) if peer is None else counts[peer]:
                if (left := deadline - time.monotonic()) <= 0:
                    return
                self._collect(min(left, _PROBE_EVERY))

    def abort(self, why: str, *, late: bool) -> None:
        """Tell the others, who could otherwise only guess why this rank has gone."""
        for peer in self._peers.keys() - self._lost.keys():
            self.send(peer, _ABORT, late, why.encode()[:INLINE])
        self.drain(timeout=_ABORT_TIMEOUT)

    def close(self) -> None:
        self._completions.close()
        for jetty, _ in self._peers.values():
            jetty.close()

    def _send(self, peer: int, kind: int, tag: int = 0, body: bytes = b"") -> None:
        message = _HEAD.pack(self.rank, kind, self._owed.pop(peer, 0), tag) + body
        self.jetty.post_send(self._peers[peer][0], message, wr_id=(peer, kind))
        self._unacknowledged[peer] += 1

    def _flush_dones(self) -> None:
        while self._owed:
            self._send(next(iter(self._owed)), _EMPTY)

    def _pop(self, key: _Key) -> bytes:
        messages = self._messages[key]
        if len(messages) == 1:
            del self._messages[key]
        return messages.popleft()

    def _await(self, keys: Sequence[_Key]) -> _Key:
        """The first of `keys` to have a message. It fails when none of their ranks is left."""
        self._flush_dones()
        started = probed = time.monotonic()
        timeout = _PROBE_EVERY if self.timeout is None else min(self.timeout, _PROBE_EVERY)
        while True:
            for key in keys:
                if key in self._messages:
                    return key
            if self.abandoned is not None:
                raise type(self.abandoned)(*self.abandoned.args)
            if self._lost and all(peer in self._lost for peer, _, _ in keys):
                raise PeerLost(self._lost[keys[0][0]])
            now = time.monotonic()
            if self.timeout is not None and now - started > self.timeout:
                who = f"rank {keys[0][0]}" if len(keys) == 1 else "every other rank"
                raise Timeout(
                    f"{who} kept rank {self.rank} waiting for {self.timeout:g} s; check that it "
                    "makes the matching call, or raise the group's timeout"
                )
            if now - probed >= _PROBE_EVERY:
                probed = now
                for peer, _, _ in keys:
                    self._probe(peer)
            self._collect(timeout)

    def _probe(self, peer: int) -> None:
        # A read needs no receive, so it succeeds however long the peer computes between calls.
        if peer not in self._probed and peer not in self._lost:
            self._probed.add(peer)
            self._reader.post_read(self._peers[peer][1], self._probe_byte, wr_id=(peer, None))

    def _collect(self, timeout: float) -> bool:
        """Call it with the lock, which it releases while it waits. True if a completion came."""
        if self._collecting:
            self._waiters += 1
            try:
                self._dispatched.wait(timeout)
            finally:
                self._waiters -= 1
            return False
        self._collecting = True
        self._lock.release()
        try:
            completions = self._completions.wait(1, timeout)
        except Timeout:
            completions = []
        finally:
            self._lock.acquire()
            self._collecting = False
            if self._waiters:
                self._dispatched.notify_all()
        for completion in completions:
            self._dispatch(completion)
        return bool(completions)

    def _dispatch(self, completion: Completion) -> None:
        about = completion.wr_id
        if type(about) is memoryview:
            sender, kind, dones, tag = _HEAD.unpack_from(about)
            body = about[_HEAD.size : completion.nbytes].tobytes()
            self.jetty.post_recv(about, wr_id=about)
            if not completion.ok:
                return
            for _ in range(dones):
                self._enqueue((sender, DONE, 0), b"")
            if kind == DONE and tag in self._abandoned[sender]:
                self._abandoned[sender].remove(tag)
            elif kind <= DONE:
                self._enqueue((sender, kind, tag), body)
            elif kind == _ABORT and self.abandoned is None:
                self.abandoned = (Timeout if tag else PeerLost)(body.decode(errors="replace"))
            return

        peer, kind = about
        if kind is None:
            self._probed.discard(peer)
        elif kind != READ:
            self._unacknowledged[peer] -= 1
        elif completion.ok:
            self._enqueue((peer, READ, 0), b"")
        if completion.error is not None:
            self._lost.setdefault(peer, loss(peer, completion.error))

    def _enqueue(self, key: _Key, body: bytes) -> None:
        self._messages.setdefault(key, deque()).append(body)


def loss(peer: int, error: Error) -> str:
    if isinstance(error, AccessDenied):
        return f"rank {peer} has closed the group"
    return f"rank {peer} is lost ({error})"
