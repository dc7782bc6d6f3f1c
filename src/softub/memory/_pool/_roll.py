"""Asking lenders whether they are there, and recording those that are not."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from softub._base import Error, PeerLost
from softub.memory._pool._calls import RpcEndpoint
from softub.memory._pool._directory import Directory
from softub.memory._pool._site import Site
from softub.memory._pool._state import LenderRecord

_MOST_AT_ONCE = 32


@dataclass(frozen=True)
class Roll:
    """Lenders that are lost or out of reach are passed over."""

    site: Site
    directory: Directory
    rpc: RpcEndpoint

    def probe(self, lender: LenderRecord) -> None:
        """Mark it lost unless it answers, which cancels its moves."""
        try:
            self.rpc.find(lender.peer)
        except PeerLost:
            self.directory.mark_lost(lender.peer.id)

    def check(self, lender: LenderRecord) -> None:
        if self._is_in_reach(lender):
            self.probe(lender)

    def check_all(self) -> None:
        self._ask_all(self.check)

    def nudge(self, lender: LenderRecord) -> None:
        """Have it read the directory now. One that does not hear this does so within a second."""
        if self._is_in_reach(lender):
            with suppress(Error):
                self.rpc.call(lender.peer, "tidy")

    def moving(self) -> set[str]:
        """The regions whose borrowers are following a move, which the directory does not say."""
        regions: set[str] = set()
        self._ask_all(lambda each: regions.add(self.rpc.call(each.peer, "status")["moving"]))
        return regions

    def _is_in_reach(self, lender: LenderRecord) -> bool:
        return not lender.lost and self.site.distance(self.rpc.me, lender.peer) is not None

    def _ask_all(self, ask: Callable[[LenderRecord], object]) -> None:
        """Failures are dropped."""
        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            for lender in filter(self._is_in_reach, self.directory.read().lenders.values()):
                threads.submit(ask, lender)
