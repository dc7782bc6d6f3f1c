"""How long peers have been silent, by this process's own clock."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from softub._base import Error
from softub._coord import Gone, in_background
from softub.memory._pool._calls import RpcEndpoint
from softub.memory._pool._state import Peer

# A longer gap between two looks means that this process was stopped, which is not the peer's fault.
_LONGEST_STEP = 1.5
_LONGEST_BETWEEN_QUESTIONS = 5.0


@dataclass
class _Watched:
    silence: float = 0.0
    asking: bool = False
    answered: bool = True
    ended: bool = False
    asked_at: float = 0.0


class Watch:
    def __init__(self, rpc: RpcEndpoint) -> None:
        self._rpc = rpc
        self._peers: dict[Peer, _Watched] = {}
        self._looked = time.monotonic()

    def overdue(self, allowances: Iterable[tuple[Peer, float]]) -> set[Peer]:
        """Those that have ended, or left questions unanswered for their seconds. Call it often."""
        now = time.monotonic()
        step, self._looked = min(now - self._looked, _LONGEST_STEP), now
        allowed = dict(allowances)
        self._peers = {peer: self._peers.get(peer) or _Watched() for peer in allowed}
        for peer, watched in self._peers.items():
            watched.silence = 0.0 if watched.answered else watched.silence + step
            if self._rpc.has_exited(peer):
                watched.ended = True
            interval = min(allowed[peer] / 2, _LONGEST_BETWEEN_QUESTIONS) if watched.answered else 0
            if not (watched.asking or watched.ended) and now - watched.asked_at > interval:
                watched.asking, watched.answered, watched.asked_at = True, False, now
                try:
                    in_background(self._ask, peer, watched)
                except RuntimeError:  # no thread to ask with, which is not the peer's fault
                    watched.asking, watched.answered = False, True
        return {p for p, each in self._peers.items() if each.ended or each.silence > allowed[p]}

    def _ask(self, peer: Peer, watched: _Watched) -> None:
        try:
            self._rpc.find(peer)
            watched.answered, watched.silence = True, 0.0
        except Gone:
            watched.ended = True
        except Error:
            pass
        finally:
            watched.asking = False
