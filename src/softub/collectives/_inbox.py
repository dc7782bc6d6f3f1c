"""The segment into which the other ranks write, and the imports of theirs."""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from softub._base import TICK, AccessDenied, Closed, Error, PeerLost, Stopwatch, Timeout
from softub._core import Buffer, Device, RemoteSegment, inbox_size


def ring_size(ranks: int) -> int:
    """The most bytes of collectives that are on their way from one rank to another."""
    return min(max(8 << 20 >> (ranks - 1).bit_length(), 128 << 10), 2 << 20)


class Inbox:
    """It has a ring of `ring` bytes for each other rank, and then `extra` bytes."""

    def __init__(self, device: Device, rank: int, size: int, ring: int, extra: int = 0) -> None:
        self.device = device
        self.rank = rank
        self.ring = ring
        self.identity = secrets.randbits(64)
        self.imports: list[RemoteSegment | None] = [None] * size
        self._segment = device.alloc(inbox_size(size, ring, extra))
        self._ticket = self._segment.grant()
        self._members = 0
        # Whoever can read the group's store may be another user, so no ticket goes through it.
        device.publish(_label(self.identity, 0), self._ticket)

    def admit(self, identities: Iterable[int]) -> None:
        """Let in only the ranks that have found these same identities in the store.

        A later group of the same name may find this one's entries there, and must write nothing.
        """
        self._members = sum(identities)
        self.device.publish(_label(self.identity, self._members), self._ticket)

    def connect(self, peer: int, eid: str, identity: int, timeout: float | None) -> None:
        device, stopwatch, pause = self.device, Stopwatch(), 0.001
        while True:
            with suppress(AccessDenied):
                ticket = device.fetch(eid, _label(identity, self._members), timeout=timeout)
                break
            # This raises if it has closed. Otherwise it may still be reading the store.
            device.fetch(eid, _label(identity, 0), timeout=timeout)
            if timeout is not None and stopwatch.read() > timeout:
                raise self.late(peer, timeout)
            time.sleep(pause := min(1.5 * pause, TICK))
        self.imports[peer] = device.import_segment(ticket, timeout=timeout)

    def native(self) -> tuple[Any, Buffer, list[RemoteSegment | None], int]:
        """What native code makes its rings from."""
        return self.device._native, self._segment._memory(), self.imports, self.ring

    def close(self) -> None:
        for remote in filter(None, self.imports):
            remote.close()
        self._segment._close(wait=False)
        with suppress(Closed):
            for members in {0, self._members}:
                self.device.publish(_label(self.identity, members), None)

    def late(self, peer: int | None, timeout: float) -> Timeout:
        who = "every other rank" if peer is None else f"rank {peer}"
        return Timeout(
            f"{who} kept rank {self.rank} waiting for {timeout:g} s; check that it makes the "
            "matching call, or raise the group's timeout"
        )


def lost(peer: int, error: Error) -> PeerLost:
    """For a request to that rank's inbox that has failed with `error`."""
    what = "has closed the group" if isinstance(error, AccessDenied) else f"is lost ({error})"
    return PeerLost(f"rank {peer} {what}")


def _label(identity: int, members: int) -> str:
    return f"softub-collectives/{identity:x}/{members:x}"
