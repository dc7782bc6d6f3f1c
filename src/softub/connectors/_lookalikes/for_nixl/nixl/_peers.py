"""The agents that this one knows, and the metadata that tells of them."""

import json
import logging
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

import softub
from softub.transfer import TransferEngine, TransferNotify, TransferOpcode

from ._bindings import (
    nixlBackendError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNotFoundError,
    nixlRemoteDisconnectError,
)
from ._memory import Table

_log = logging.getLogger("softub.transfer")

_MAGIC = b"softub-nixl 1\n"
_ON_LOOPBACK = (
    ". It can be reached only from its own host; between hosts, set SOFTUB_KEY at both ends, and "
    "SOFTUB_ADDRESS if a host has several networks"
)
_MAX_REGISTRATIONS = 1_000_000
# The engine gives a timeout only once the peer has been silent for the grace.
_DISCONNECTS = softub.PeerLost, softub.Timeout


def as_text(name: str | bytes) -> str:
    """NIXL takes either wherever it takes a name."""
    if not isinstance(name, str | bytes):
        raise TypeError(f"an agent's name is text or bytes, not {name!r:.40}")
    return name.decode() if isinstance(name, bytes) else name


def as_bytes(message: str | bytes) -> bytes:
    if not isinstance(message, str | bytes):
        raise TypeError(f"a notification is bytes or text, not {message!r:.40}")
    return message.encode() if isinstance(message, str) else message


@dataclass(eq=False)
class Peer:
    """One loading of an agent's metadata. What is prepared for it ends with it."""

    name: str
    # Its engine's name.
    address: str
    table: Table
    # Why it is no longer known, once it is not.
    dropped: str = ""

    def check(self) -> None:
        if self.dropped:
            raise nixlNotFoundError(f"agent {self.name!r} {self.dropped}")

    def note(self, error: BaseException) -> Exception:
        """Drop it if that means that it has gone. Returns the error as NIXL would raise it."""
        if not isinstance(error, _DISCONNECTS):
            return nixlBackendError(f"agent {self.name!r}: {error}")
        self.dropped = f"was dropped: {error}"
        advice = _ON_LOOPBACK if self.address.startswith("127.") else ""
        return nixlRemoteDisconnectError(f"agent {self.name!r}: {error}{advice}")


class Peers:
    def __init__(self, name: str, engine: TransferEngine) -> None:
        """It starts the engine."""
        self._engine = engine
        self._lock = threading.Lock()
        try:
            self.me = Peer(name, engine.listen(), Table(name, np.empty((0, 4), np.uint64)))
        except (softub.Error, OSError) as error:
            raise nixlBackendError(f"softub cannot start: {error}") from error
        self._known = {name: self.me}
        # The notifications that are on their way with no transfer.
        self.sending: set[Future[None]] = set()

    def describe(self, table: Table) -> bytes:
        """It has no ticket or other secret. The engine gives those to whom it trusts."""
        header = json.dumps([self.me.name, self.me.address]).encode()
        return b"".join([_MAGIC, header, b"\n", table.rows.astype("<u8").tobytes()])

    def add(self, metadata: bytes) -> Peer:
        peer = _parse(as_bytes(metadata))
        if peer.name == self.me.name:
            raise nixlInvalidParamError(f"{peer.name!r} is this agent's own name")
        with self._lock:
            if (known := self.find(peer.name)) is None:
                self._known[peer.name] = peer
                return peer
            if known.address != peer.address:
                raise nixlNotAllowedError(
                    f"another agent is known as {peer.name!r}; call remove_remote_agent first"
                )
            # It adds to what is known, since older metadata may be loaded after newer.
            rows = np.unique(np.concatenate([known.table.rows, peer.table.rows]), axis=0)
            known.table = Table(peer.name, rows) if len(rows) <= _MAX_REGISTRATIONS else peer.table
            return known

    def remove(self, name: str | bytes) -> bool:
        if (name := as_text(name)) == self.me.name:
            raise nixlInvalidParamError(f"{name!r} is this agent's own name")
        with self._lock:
            if (peer := self._known.pop(name, None)) is None or peer.dropped:
                return False
            peer.dropped = "was removed, which ends all that was prepared for it"
            return True

    def find(self, name: str | bytes) -> Peer | None:
        peer = self._known.get(as_text(name))
        return None if peer is None or peer.dropped else peer

    def get(self, name: str | bytes) -> Peer:
        if (peer := self._known.get(name := as_text(name))) is None:
            raise nixlNotFoundError(f"no agent {name!r} is known; call add_remote_agent first")
        peer.check()
        return peer

    def submit(
        self,
        peer: Peer,
        message: bytes | None,
        opcode: TransferOpcode = TransferOpcode.Write,
        columns: Iterable[Iterable[int]] = ((), (), ()),
    ) -> Future[None]:
        """`columns` are the local addresses, the peer's, and the lengths."""
        peer.check()
        notify = None if message is None else TransferNotify(self.me.name, message.decode("latin1"))
        local, remote, lengths = columns
        try:
            return self._engine.submit(peer.address, local, remote, lengths, opcode, notify)
        except softub.Error as error:
            raise nixlBackendError(f"agent {peer.name!r}: {error}") from error

    def notify(self, peer: Peer, message: bytes | None) -> None:
        """With no message, it only connects. Having no handle, it logs a failure."""
        sending = self.sending

        def finish(outcome: Future[None]) -> None:
            if (error := outcome.exception()) is not None:
                was_known, failure = not peer.dropped, peer.note(error)
                if was_known:
                    _log.error("softub: cannot notify or connect: %s", failure)
            sending.discard(outcome)

        sending.add(outcome := self.submit(peer, message))
        outcome.add_done_callback(finish)

    def take_notifications(self, into: dict[str, list[bytes]]) -> dict[str, list[bytes]]:
        for each in self._engine.get_notifies():
            into.setdefault(each.name, []).append(each.msg.encode("latin1", "replace"))
        return into


def _parse(metadata: bytes) -> Peer:
    header, _, table = metadata.removeprefix(_MAGIC).partition(b"\n")
    try:
        name, address = json.loads(header)
        rows = np.frombuffer(table, "<u8").reshape(-1, 4)
        if not (metadata.startswith(_MAGIC) and isinstance(name, str) and isinstance(address, str)):
            raise ValueError
    except (TypeError, ValueError):
        raise nixlMismatchError(
            "this is not from softub's get_agent_metadata; start both ends with `softub run --nixl`"
        ) from None
    return Peer(name, address, Table(name, rows))
