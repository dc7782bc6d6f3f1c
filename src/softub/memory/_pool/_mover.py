"""Copying a lender's stripes to others: to drain it, and to replace a copy that was lost.

A move is entered in the directory, which keeps new holders out. The existing holders pause, the
bytes are copied, and one transaction lists the new copy. Until then anyone may cancel the move.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from softub._base import AcceleratorError, Error, OutOfMemory
from softub._core import RemoteSegment, execute, opcodes, plan_of
from softub.memory._pool import _access_counts
from softub.memory._pool._calls import MAX_SILENCE
from softub.memory._pool._errors import Later, LeaseExpired
from softub.memory._pool._health import HealthCheck
from softub.memory._pool._placement import destination
from softub.memory._pool._replicas import Holder, ReplicaTable
from softub.memory._pool._state import Move, Peer, RegionRecord, Replica, State, Stripe, new_id

_POLL_INTERVAL = 0.05
_MAX_BACKOFF = 1.6
# The seconds for which a lender must stay lost before its copies are replaced. One that is alive
# clears the mark sooner. There is no delay for one that has exited on this host.
_REPAIR_DELAY = 1.0
# How long a holder has to pause, and so how long it can keep the others waiting.
_PAUSE_TIMEOUT = 10.0
_MAX_THREADS = 32


class Mover:
    """A party that falls silent calls its move off, since the others would be waiting for it."""

    def __init__(self, health: HealthCheck, replicas: ReplicaTable) -> None:
        # The replica that is being copied. It must stay until its holders have left it.
        self.source: str | None = None
        # Set when the directory has changed, or the lender has ended.
        self.wakeup = threading.Event()
        self._health = health
        self._site, self._directory, self._rpc = health.site, health.directory, health.rpc
        self._replicas = replicas
        self._me = health.rpc.me
        self._lost_since: dict[str, float] = {}
        self._repair_pending = False
        # The lenders that have lately had less memory than the directory says. They come last.
        self._short: set[str] = set()
        # The holders of replicas here that have been told that the other copy was dropped.
        self._notified: set[tuple[Replica, Holder]] = set()

    def run(self, ended: threading.Event, on_round: Callable[[], None]) -> None:
        wait = _POLL_INTERVAL
        while not ended.is_set():
            self.wakeup.clear()
            succeeded = False
            with suppress(Error, RuntimeError):
                succeeded = self._round()
            on_round()
            if succeeded:
                wait = _POLL_INTERVAL
                self.wakeup.wait(wait if self._repair_pending else None)
            else:
                # Not on `wakeup`, which a failed move sets by changing the directory.
                wait = min(2 * wait, _MAX_BACKOFF)
                ended.wait(wait)

    def _round(self) -> bool:
        """Return whether everything that was tried succeeded."""
        state, now = self._directory.read(), time.monotonic()
        self._lost_since = {
            key: -math.inf if self._rpc.has_exited(lender.peer) else self._lost_since.get(key, now)
            for key, lender in state.lenders.items()
            if lender.lost
        }
        self._repair_pending = any(
            now - since <= _REPAIR_DELAY for since in self._lost_since.values()
        )
        notified = self._announce_drops(state)
        problems: dict[str, str] = {}
        due = [each for each in state.stripes() if self._is_due(state, each[0], each[2])]
        used = state.used() if due else None
        # The longest first, while there is most room.
        for region, index, stripe in sorted(due, key=lambda each: -each[2].nbytes):
            target = destination(state, stripe, self._me, self._site.distance, used)
            if (target or stripe.move) and region.id not in problems:
                try:
                    self._move(region.id, index, stripe)
                except Error as error:
                    problems[region.id] = f"region {region.label!r} cannot move yet: {error}"
        problem = next(iter(problems.values()), "")
        if not problem:
            self._short.clear()
            if (me := state.lenders.get(self._me.id)) and me.draining:
                problem = self._replicas.kept_by_view(state)

        def note(state: State) -> None:
            if record := state.lenders.get(self._me.id):
                state.lenders[self._me.id] = replace(record, problem=problem)

        if self._me.id in state.lenders and state.lenders[self._me.id].problem != problem:
            self._directory.change(note)
        return notified and not problem

    def _announce_drops(self, state: State) -> bool:
        """Announce dropped copies, whose lenders may be cut off and still serve some holders."""
        affected = {
            (replica, holder)
            for region, _, stripe in state.stripes()
            if region.name and region.ready and len(stripe.copies) < region.copies
            for replica in stripe.copies
            if replica.lender == self._me.id
            for holder in self._holders(replica)
        }
        try:
            self.call_holders({holder for _, holder in affected - self._notified}, "refresh")
        except Error:
            return False
        self._notified = affected
        return True

    def _is_due(self, state: State, region: RegionRecord, stripe: Stripe) -> bool:
        if stripe.move:
            # One of ours is left over from a time when the directory was unreachable.
            return stripe.move.source.lender == self._me.id
        if not region.ready or all(replica.lender != self._me.id for replica in stripe.copies):
            return False
        return state.lenders[self._me.id].draining or len(self._kept(stripe)) < region.copies

    def _kept(self, stripe: Stripe) -> list[Replica]:
        limit = time.monotonic() - _REPAIR_DELAY
        return [p for p in stripe.copies if self._lost_since.get(p.lender, limit) >= limit]

    def _move(self, region: str, index: int, stripe: Stripe) -> None:
        (source,) = (replica for replica in stripe.copies if replica.lender == self._me.id)
        if stripe.move:
            self._directory.change(partial(State.cancel_move, move=stripe.move))
            return
        # Better to find a view or a stopped holder now than while the others wait.
        self._check_no_view(source)
        for borrower in {holder.borrower for holder in self._holders(source)}:
            self._rpc.find(borrower, MAX_SILENCE)
        if (move := self._directory.change(partial(self._plan, region, index))) is None:
            return

        self.source = source.id
        holders = self._holders(source)
        try:
            self._check_no_view(source)
            target = self._directory.read().lenders.get(move.target.lender)
            if target is None or (local := self._replicas.by_id.get(source.id)) is None:
                raise Later("the move has been called off")
            with self._import_target(target.peer, region, index, move) as remote:
                self.call_holders(holders, "pause", index=index, target=move.target.id)
                copy = plan_of(opcodes.WRITE, [(0, local.segment.buffer)])
                if failures := execute([(copy, {0: remote})], max_silence=MAX_SILENCE):
                    raise failures[0].error
            if source not in self._directory.change(partial(self._finish, region, index, move)):
                with self._replicas.lock:
                    counts = [(move.target.id, *each) for each in local.touches.items()]
                _access_counts.report(self._health, target, counts)
        finally:
            with suppress(Error):
                self._directory.change(partial(State.cancel_move, move=move))
            # A holder that misses this finds the outcome in the directory.
            with suppress(Error):
                self.call_holders(holders, "resume", index=index)
            self.source = None
            self._notified -= {(source, holder) for holder in holders}

    def _check_no_view(self, source: Replica) -> None:
        if viewer := self._replicas.viewer(source.id):
            raise Later(f"{viewer.label} has a view of it; drop that and its tensors")

    def _import_target(self, lender: Peer, region: str, index: int, move: Move) -> RemoteSegment:
        where: dict[str, Any] = {"region": region, "index": index, "piece": move.target.id}
        with self._health.watching(lender, MAX_SILENCE):
            try:
                answer = self._rpc.call(lender, "receive", max_silence=MAX_SILENCE, **where)
            except (OutOfMemory, AcceleratorError):
                # One that comes up again was the best of those that are short, so each gets a turn.
                self._short = set() if lender.id in self._short else self._short | {lender.id}
                raise
            return self._rpc.device.import_segment(answer["ticket"], timeout=MAX_SILENCE)

    def _plan(self, key: str, index: int, state: State) -> Move | None:
        stripe = state.stripe(key, index)
        if stripe is None or stripe.move or not self._is_due(state, state.regions[key], stripe):
            return None
        last = self._short.union(self._health.silent.copy())
        target = destination(state, stripe, self._me, self._site.distance, silent=last)
        if target is None:
            return None
        (source,) = (replica for replica in stripe.copies if replica.lender == self._me.id)
        move = Move(source, Replica(new_id(), target))
        state.set_stripe(key, index, replace(stripe, move=move))
        return move

    def _finish(self, key: str, index: int, move: Move, state: State) -> tuple[Replica, ...]:
        stripe = state.stripe(key, index)
        if stripe is None or stripe.move != move:
            raise Later("the move has been called off")
        kept = [p for p in stripe.copies if p == move.source or p in self._kept(stripe)]
        if len(kept) < state.regions[key].copies:
            copies = (*kept, move.target)
        else:
            copies = tuple(move.target if replica == move.source else replica for replica in kept)
        state.set_stripe(key, index, replace(stripe, copies=copies, move=None))
        return copies

    def _holders(self, replica: Replica) -> list[Holder]:
        with self._replicas.lock:
            local = self._replicas.by_id.get(replica.id)
            return list(local.tickets) if local else []

    def call_holders(self, holders: Iterable[Holder], op: str, **fields: Any) -> None:
        """Call all in parallel, and raise the first failure when all have finished."""

        def call(holder: Holder) -> None:
            try:
                self._rpc.call(
                    holder.borrower, op, _PAUSE_TIMEOUT, MAX_SILENCE, holder=holder.id, **fields
                )
            except Later as error:
                raise Later(f"in process {holder.borrower.pid}, {error}") from None
            except LeaseExpired:
                # The handle has been closed, and its detach did not arrive.
                self._replicas.revoke(lambda each: each == holder)

        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            calls = [threads.submit(call, holder) for holder in holders]
        for each in calls:
            each.result()
