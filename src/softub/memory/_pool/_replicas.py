"""The replicas that a lender stores, and who has tickets to them."""

import ctypes
import mmap
import threading
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from softub._base import Closed, Timeout
from softub._coord import in_background, logged
from softub._core import Segment, Ticket
from softub.memory._pool._devices import kind_of
from softub.memory._pool._state import Peer, State, pages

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
    # The tickets for views of GPU memory. One that is revoked stays until its last view has gone.
    views: dict[Ticket, Holder] = field(default_factory=dict)

    def end_views(self, holders: Container[Holder] = ()) -> None:
        """Let none but `holders` make further views, and forget the tickets that have none."""
        for ticket, holder in list(self.views.items()):
            if holder not in holders and self.segment._try_revoke(ticket):
                del self.views[ticket]


class ReplicaTable:
    """Each replica is a new segment, so it starts as zeros and never was another tenant's.

    A stopped borrower holds up a revocation, so none is waited for.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_id: dict[str, LocalReplica] = {}

    def holders(self) -> set[Holder]:
        with self.lock:
            return {holder for local in self.by_id.values() for holder in local.tickets}

    def pages_held(self) -> int:
        with self.lock:
            segments = [local.segment for local in self.by_id.values()]
            return sum(pages(each.size, kind_of(each.device)) for each in segments)

    def viewer(self, replica: str) -> Peer | None:
        """A process that has a view of it. With None, a new view needs a new ticket."""
        with self.lock:
            if (local := self.by_id.get(replica)) is None:
                return None
            local.end_views()
            return next((holder.borrower for holder in local.views.values()), None)

    def kept_by_view(self, state: State) -> str:
        """Says who keeps memory that `state` no longer lists, if anyone does."""
        with self.lock:
            deleted = (
                key for key, local in self.by_id.items() if local.region not in state.regions
            )
            viewer = next(filter(None, map(self.viewer, deleted)), None)
        return f"{viewer.label} has a view of a deleted region" if viewer else ""

    def revoke(self, unwanted: Callable[[Holder], bool]) -> None:
        with self.lock:
            for local in self.by_id.values():
                for holder in list(filter(unwanted, local.tickets)):
                    in_background(_revoke, local.segment, local.tickets.pop(holder))
                local.end_views(local.tickets)

    def discard(self, replica: str) -> threading.Thread | None:
        """Start to free it. One that has a view stays, with no holder, until a later call."""
        with self.lock:
            if self.viewer(replica) is None:
                return in_background(_free, self.by_id.pop(replica).segment)
            local = self.by_id[replica]
            while local.tickets:
                local.segment._try_revoke(local.tickets.popitem()[1])
            return None


def _revoke(segment: Segment, ticket: Ticket) -> None:
    with suppress(Closed), logged("lock a borrower out", Timeout):
        segment.revoke(ticket)


def _free(segment: Segment) -> None:
    with suppress(Closed):
        memory = segment._memory()
        while True:
            try:
                with logged("free a stripe yet", Timeout):
                    segment.close()
                    return
            finally:
                # A borrower's mapping would keep the pages, which are now to be lent again.
                if not memory.on_accelerator:
                    span = ctypes.c_void_p(memory.address), ctypes.c_size_t(memory.size)
                    _libc.madvise(*span, mmap.MADV_REMOVE)
