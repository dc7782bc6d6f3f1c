"""How long peers have been silent, by this process's own clock."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass

from softub._base import Error, Stopwatch
from softub._coord import Gone, in_background
from softub.memory._pool._peers._calls import RpcEndpoint
from softub.memory._pool._records._state import Peer

# A longer gap between two polls means that this process was stopped.
_MAX_GAP = 1.5
_MAX_PROBE_INTERVAL = 5.0

_log = logging.getLogger("softub.pool")


@dataclass
class _Status:
    silence: float = 0.0
    probing: bool = False
    answered: bool = True
    ended: bool = False
    probed_at: float = 0.0


class FailureDetector:
    def __init__(self, rpc: RpcEndpoint) -> None:
        self._rpc = rpc
        self._peers: dict[Peer, _Status] = {}
        self._stopwatch, self._polled_at = Stopwatch(_MAX_GAP), 0.0

    def overdue(self, timeouts: Iterable[tuple[Peer, float]]) -> set[Peer]:
        """Those that have ended, or left probes unanswered for their timeout. Call it often."""
        now, running = time.monotonic(), self._stopwatch.read()
        step, self._polled_at = running - self._polled_at, running
        allowed = dict(timeouts)
        self._peers = {peer: self._peers.get(peer) or _Status() for peer in allowed}
        for peer, status in self._peers.items():
            status.silence = 0.0 if status.answered else status.silence + step
            if self._rpc.has_exited(peer):
                status.ended = True
            interval = min(allowed[peer] / 2, _MAX_PROBE_INTERVAL) if status.answered else 0
            if not (status.probing or status.ended) and now - status.probed_at > interval:
                status.probing, status.answered, status.probed_at = True, False, now
                try:
                    in_background(self._probe, peer, status)
                except RuntimeError as error:  # no thread, which is not the peer's fault
                    _log.warning("could not probe %s: %s", peer.label, error)
                    status.probing, status.answered = False, True
        return {p for p, each in self._peers.items() if each.ended or each.silence > allowed[p]}

    def _probe(self, peer: Peer, status: _Status) -> None:
        try:
            self._rpc.find(peer)
            status.answered, status.silence = True, 0.0
        except Gone:
            status.ended = True
        except Error as error:
            if not self._rpc.closed:
                _log.info("a probe has failed: %s", error)
        finally:
            status.probing = False
