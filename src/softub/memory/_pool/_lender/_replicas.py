"""The replicas that a lender stores, and who has tickets to them."""

import ctypes
import mmap
import threading
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from softub._base import Closed, Timeout
from softub._coord import in_background, logged
from softub._core import Segment, Ticket
from softub.memory._pool._peers._calls import Holder
from softub.memory._pool._records._devices import kind_of
from softub.memory._pool._records._state import Peer, State, pages

_libc = ctypes.CDLL(None)

_K = TypeVar("_K")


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
        # Indexes, so that no request goes through all replicas: their ids by region, the handles
        # that have tickets with the ids of those replicas, and the handles of each lease.
        self._of_region: dict[str, set[str]] = {}
        self._of_holder: dict[str, tuple[Holder, set[str]]] = {}
        self._of_lease: dict[tuple[Peer, float], set[str]] = {}

    def add(self, replica: str, local: LocalReplica) -> None:
        with self.lock:
            self.by_id[replica] = local
            self._of_region.setdefault(local.region, set()).add(replica)

    def of_region(self, region: str) -> dict[str, LocalReplica]:
        with self.lock:
            return {key: self.by_id[key] for key in self._of_region.get(region, ())}

    def grant(self, replica: str, holder: Holder, access: str) -> None:
        with self.lock:
            local = self.by_id[replica]
            local.tickets[holder] = local.segment.grant(access)
            self._of_holder.setdefault(holder.id, (holder, set()))[1].add(replica)
            self._of_lease.setdefault((holder.borrower, holder.lease), set()).add(holder.id)

    def leases(self) -> list[tuple[Peer, float]]:
        """The borrowers that have tickets, and how long each may be silent."""
        with self.lock:
            return list(self._of_lease)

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

    def revoke(self, holder: str) -> None:
        """End the tickets of the handle that has this id."""
        with self.lock:
            if holder not in self._of_holder:
                return
            who, replicas = self._of_holder[holder]
            for replica in list(replicas):
                local = self.by_id[replica]
                in_background(_revoke, local.segment, self._take_ticket(replica, who))
                local.end_views(local.tickets)

    def end_leases(self, borrowers: Container[Peer]) -> None:
        with self.lock:
            for lease in [each for each in self._of_lease if each[0] in borrowers]:
                for holder in list(self._of_lease[lease]):
                    self.revoke(holder)

    def discard(self, replica: str) -> threading.Thread | None:
        """Start to free it. One that has a view stays, with no holder, until a later call."""
        with self.lock:
            local = self.by_id[replica]
            tickets = [self._take_ticket(replica, holder) for holder in list(local.tickets)]
            if self.viewer(replica) is None:
                del self.by_id[replica]
                _remove(self._of_region, local.region, replica)
                return in_background(_free, local.segment)
            for ticket in tickets:
                local.segment._try_revoke(ticket)
            return None

    def _take_ticket(self, replica: str, holder: Holder) -> Ticket:
        replicas = self._of_holder[holder.id][1]
        replicas.remove(replica)
        if not replicas:
            del self._of_holder[holder.id]
            _remove(self._of_lease, (holder.borrower, holder.lease), holder.id)
        return self.by_id[replica].tickets.pop(holder)


def _remove(index: dict[_K, set[str]], key: _K, member: str) -> None:
    index[key].remove(member)
    if not index[key]:
        del index[key]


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
