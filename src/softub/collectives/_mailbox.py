"""The messages and reads of collectives, for one thread at a time."""

from collections import deque
from typing import Any

from softub._base import TICK, Error, PeerLost, Stopwatch, Timeout
from softub._core import Completion, Data, Device
from softub.collectives._calls import ReduceOp
from softub.collectives._messenger import INLINE, Messenger

AGREE, OFFER, DONE, READ, _EMPTY, _ABORT = range(6)

_ABORT_TIMEOUT = 0.5


class Mailbox(Messenger):
    """Its segment is the outbox."""

    def __init__(
        self, device: Device, rank: int, size: int, nbytes: int, timeout: float | None
    ) -> None:
        super().__init__(device, rank, size, nbytes, "r")
        self.timeout = timeout
        # The ranks on the direct path.
        self.direct: set[int] = set()
        self._messages: list[list[deque[bytes]]] = [
            [deque() for _ in range(READ + 1)] for _ in range(size)
        ]
        self._owed: dict[int, int] = {}
        self._aborted: Error | None = None

    def connect(self, peer: int, eid: str, identity: int, timeout: float | None) -> None:
        super().connect(peer, eid, identity, timeout)
        if self._peers[peer][1].path == "direct":
            self.direct.add(peer)

    def send(self, peer: int, kind: int, body: bytes = b"") -> None:
        self._send(peer, kind, self._owed.pop(peer, 0), 0, body)

    def owe_done(self, peer: int) -> None:
        """Send a DONE with the next message to `peer`, or alone before this rank next waits."""
        self._owed[peer] = self._owed.get(peer, 0) + 1

    def take(self, peer: int, kind: int) -> bytes:
        """The oldest such message from `peer`, once there is one."""
        messages = self._messages[peer][kind]
        if messages:
            return messages.popleft()
        self._flush_dones()
        stopwatch, probed, timeout = Stopwatch(), 0.0, self.timeout
        while self._aborted is None and peer not in self._lost:
            self._collect(timeout)
            if messages:
                return messages.popleft()
            waited = stopwatch.read()
            if timeout is not None and waited > timeout:
                raise self._late(peer, timeout)
            if waited - probed >= TICK:
                probed = waited
                self._probe(peer)
        raise self._aborted or PeerLost(self._lost[peer])

    def read(self, peer: int, out: Data, offset: int, how: ReduceOp | None) -> None:
        """Start to read from the outbox of `peer`. `take(peer, READ)` waits for it."""
        outbox, about = self._peers[peer][1], (peer, READ)
        op, dtype = (how.op, how.dtype) if how else (None, None)
        self._reader(peer).post_read(
            outbox, out, offset, wr_id=about, reduce=op, dtype=dtype, order="no"
        )

    def drain(self, timeout: float | None) -> None:
        """Wait until what was sent has arrived, so that this process may exit at once.

        A peer that has gone is no error here: it may have finished, with its last ack lost.
        """
        self._flush_dones()
        stopwatch = Stopwatch()
        while any(self._unacknowledged) and self._aborted is None:
            self._collect(timeout)
            if timeout is not None and stopwatch.read() > timeout:
                return

    def abort(self, why: str, *, late: bool) -> None:
        """Tell the others, who could otherwise only guess why this rank has gone."""
        for peer in self._peers:
            self._send(peer, _ABORT, 0, late, why.encode()[:INLINE])
        self.drain(_ABORT_TIMEOUT)

    def _flush_dones(self) -> None:
        while self._owed:
            self.send(next(iter(self._owed)), _EMPTY)

    def _collect(self, timeout: float | None) -> None:
        for completion in self._wait(TICK if timeout is None else min(timeout, TICK)):
            self._dispatch(completion)

    def _on_message(self, sender: int, kind: int, number: int, tag: int, body: bytes) -> None:
        messages = self._messages[sender]
        for _ in range(number):
            messages[DONE].append(b"")
        if kind < DONE:
            messages[kind].append(body)
        elif kind == _ABORT and self._aborted is None:
            self._aborted = (Timeout if tag else PeerLost)(body.decode(errors="replace"))

    def _on_completion(self, peer: int, about: Any, completion: Completion) -> None:
        if completion.error is None:
            self._messages[peer][READ].append(b"")
        else:
            self._lose(peer, completion.error)
