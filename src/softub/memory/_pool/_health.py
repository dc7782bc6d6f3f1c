"""Checking that lenders answer, and marking those that do not as lost."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from softub._base import Error, PeerLost
from softub.memory._pool._calls import RpcEndpoint
from softub.memory._pool._directory import Directory
from softub.memory._pool._site import Site
from softub.memory._pool._state import LenderRecord

_MAX_THREADS = 32


@dataclass(frozen=True)
class HealthCheck:
    """Lenders that are lost or unreachable are skipped."""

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
        if self._is_reachable(lender):
            self.probe(lender)

    def check_all(self) -> None:
        self._ask_all(self.check)

    def notify(self, lender: LenderRecord) -> None:
        """Have it read the directory now. One that misses this does so within a second."""
        if self._is_reachable(lender):
            with suppress(Error):
                self.rpc.call(lender.peer, "tidy")

    def moving(self) -> set[str]:
        """The regions whose borrowers are following a move, which the directory does not say."""
        regions: set[str] = set()
        self._ask_all(lambda each: regions.add(self.rpc.call(each.peer, "status")["moving"]))
        return regions

    def _is_reachable(self, lender: LenderRecord) -> bool:
        return not lender.lost and self.site.distance(self.rpc.me, lender.peer) is not None

    def _ask_all(self, ask: Callable[[LenderRecord], object]) -> None:
        """Failures are dropped."""
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            for lender in filter(self._is_reachable, self.directory.read().lenders.values()):
                threads.submit(ask, lender)
