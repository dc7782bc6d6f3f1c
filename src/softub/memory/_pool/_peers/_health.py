"""Telling lenders that answer from those that are silent, and marking the rest as lost.

A call that can do without a lender waits `max_silence` for it. From then on a thread waits in its
place, until the lender answers, dies or is given up, and such calls raise `Silent` at once.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from softub._base import Closed, Error, PeerLost, Timeout
from softub._coord import Message, in_background, logged
from softub.memory._pool._directory._directory import Directory
from softub.memory._pool._peers._calls import MAX_SILENCE, RpcEndpoint
from softub.memory._pool._peers._reports import Reports
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._errors import Silent
from softub.memory._pool._records._state import LenderRecord, Peer, remembers

_MAX_THREADS = 32
_MAX_BACKLOG = 4096


@dataclass
class _Silence:
    over: threading.Event = field(default_factory=threading.Event)
    # The notifications to send when it answers. The oldest give way.
    backlog: deque[tuple[str, dict[str, Any]]] = field(
        default_factory=lambda: deque(maxlen=_MAX_BACKLOG)
    )


class HealthCheck:
    def __init__(self, site: Site, directory: Directory, rpc: RpcEndpoint) -> None:
        self.site, self.directory, self.rpc = site, directory, rpc
        # By the peer's id.
        self.silent: dict[str, _Silence] = {}
        # Those that this process has itself found dead, or waited the grace for, until they answer.
        self.given_up: set[str] = set()
        self.reports = Reports(site, directory, rpc, self.silent)
        self._lock = threading.Lock()

    def raise_if_silent(self, peer: Peer) -> None:
        if silence := self.silent.get(peer.id):
            raise Silent(peer.label, silence.over, peer.id)

    def note_silence(self, peer: Peer) -> Silent:
        """Start to wait for it in the background, and return what to raise."""
        with self._lock:
            if (silence := self.silent.get(peer.id)) is None:
                in_background(self._await_answer, peer)
                silence = self.silent[peer.id] = _Silence()
        return Silent(peer.label, silence.over, peer.id)

    @contextmanager
    def watching(self, peer: Peer, max_silence: float | None) -> Iterator[None]:
        """For requests to `peer` that have this `max_silence`. With None they wait the grace."""
        if max_silence is None:
            yield
            return
        self.raise_if_silent(peer)
        try:
            yield
        except Timeout:
            raise self.note_silence(peer) from None
        self.given_up.discard(peer.id)

    def probe(self, peer: Peer, max_silence: float | None) -> None:
        """Mark a lender as lost if it is dead or given up, which cancels its moves."""
        try:
            with self.watching(peer, max_silence):
                self.rpc.find(peer, max_silence)
        except PeerLost:
            self.given_up.add(peer.id)
            self.directory.mark_lost(peer.id, max_silence)

    def check(self, lender: LenderRecord, max_silence: float = MAX_SILENCE) -> None:
        if self._is_reachable(lender):
            with suppress(Silent):
                self.probe(lender.peer, max_silence)

    def check_all(self, max_silence: float = MAX_SILENCE) -> None:
        self._ask_all(lambda lender: self.check(lender, max_silence))

    def notify(
        self, lender: LenderRecord, op: str, /, max_silence: float | None = None, **fields: Any
    ) -> None:
        """A request that has no result. A silent lender gets it when it answers again."""
        if not self._is_reachable(lender):
            return
        with logged("notify a lender", Error):
            try:
                self._call(lender.peer, op, max_silence or MAX_SILENCE, **fields)
            except Silent:
                with self._lock:
                    if silence := self.silent.get(lender.peer.id):
                        silence.backlog.append((op, fields))
                        return
                self._call(lender.peer, op, MAX_SILENCE, **fields)

    def announce(self) -> None:
        """Have one lender read a change that none holds, so that a rebuild brings it back."""
        able = (
            lender
            for key, lender in self.directory.recent().lenders.items()
            if remembers(key) and self._is_reachable(lender) and key not in self.silent
        )
        # That of this host, or all the ranks of a job would ask the same.
        if lender := min(able, key=lambda each: each.peer.host != self.rpc.me.host, default=None):
            self.notify(lender, "tidy")

    def moving(self) -> set[str]:
        """The regions whose borrowers are following a move, which the directory does not say."""
        statuses = self.statuses().values()
        return {region for each in statuses for region in each.get("regions", [each["moving"]])}

    def statuses(self) -> dict[str, Message]:
        """What each lender that answers is doing, by its id."""
        found: dict[str, Message] = {}

        def ask(lender: LenderRecord) -> None:
            found[lender.peer.id] = self._call(lender.peer, "status", MAX_SILENCE)

        self._ask_all(ask)
        return found

    def _call(self, peer: Peer, op: str, max_silence: float, /, **fields: Any) -> Message:
        with self.watching(peer, max_silence):
            return self.rpc.call(peer, op, max_silence=max_silence, **fields)

    def _await_answer(self, peer: Peer) -> None:
        with suppress(Closed), logged("reach a silent peer", Error):
            try:
                self.rpc.find(peer)
                self.given_up.discard(peer.id)
            except PeerLost:
                if not self.rpc.closed:
                    self.given_up.add(peer.id)
                    self.directory.mark_lost(peer.id)
                raise
            finally:
                with self._lock:
                    silence = self.silent.pop(peer.id)
                silence.over.set()
            for op, fields in silence.backlog:
                self.rpc.call(peer, op, **fields)

    def _is_reachable(self, lender: LenderRecord) -> bool:
        return not lender.lost and self.site.distance(self.rpc.me, lender.peer) is not None

    def _ask_all(self, ask: Callable[[LenderRecord], object]) -> None:
        """Lenders that are lost or out of reach are skipped, and failures are dropped."""
        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            for lender in filter(self._is_reachable, self.directory.read().lenders.values()):
                threads.submit(ask, lender)
