"""The replicas that a lender stores, and who has tickets to them."""

import ctypes
import mmap
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from softub._base import Closed, Timeout
from softub._coord import in_background
from softub._core import Segment, Ticket
from softub.memory._pool._state import Peer

_libc = ctypes.CDLL(None)


class Holder(NamedTuple):
    """One handle on a region."""

    id: str
    borrower: Peer
    lease: float


@dataclass
class LocalReplica:
    segment: Segment
    region: str
    # The region's pages that it stores.
    pages: range
    tickets: dict[Holder, Ticket] = field(default_factory=dict)
    # By page of the region.
    touches: Counter[int] = field(default_factory=Counter)


class ReplicaTable:
    """Each replica has a new memfd, so it starts as zeros and never was another tenant's.

    A stopped borrower holds up a revocation, so none is waited for.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_id: dict[str, LocalReplica] = {}

    def holders(self) -> set[Holder]:
        with self.lock:
            return {holder for local in self.by_id.values() for holder in local.tickets}

    def revoke(self, unwanted: Callable[[Holder], bool]) -> None:
        with self.lock:
            for local in self.by_id.values():
                for holder in list(filter(unwanted, local.tickets)):
                    in_background(_revoke, local.segment, local.tickets.pop(holder))

    def discard(self, replica: str) -> threading.Thread:
        with self.lock:
            return in_background(_free, self.by_id.pop(replica).segment)


def _revoke(segment: Segment, ticket: Ticket) -> None:
    with suppress(Closed, Timeout):
        segment.revoke(ticket)


def _free(segment: Segment) -> None:
    with suppress(Closed):
        memory = segment._memory()
        while True:
            try:
                segment.close()
                return
            except Timeout:
                pass
            finally:
                # A borrower's mapping would keep the pages, which are now to be lent again.
                span = ctypes.c_void_p(memory.address), ctypes.c_size_t(memory.size)
                _libc.madvise(*span, mmap.MADV_REMOVE)
