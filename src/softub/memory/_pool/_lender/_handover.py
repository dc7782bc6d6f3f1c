"""A lender's last work after a signal: it drains itself, and decides when to stop waiting.

It stays for as long as stripes keep moving, and for the grace after the last. It leaves sooner once
nothing would be lost, or no lender stays that could ever take what is left.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace

from softub._base import Error, Stopwatch
from softub._coord import in_background
from softub.memory._pool._directory import _history
from softub.memory._pool._lender._mover import Mover
from softub.memory._pool._lender._replicas import ReplicaTable
from softub.memory._pool._lender._resync import IntentTables
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._peers._placement import is_exposed, plan_moves
from softub.memory._pool._records._state import RegionRecord, State, Stripe

_FIRST_INTERVAL, _MAX_INTERVAL = 0.02, 0.5
# The seconds with no move after which it says what it waits for, and after which it gives up if it
# is in a hurry. A mover needs that long to pass over a silent borrower and a silent lender.
_WARN_AFTER, _HURRIED_TIMEOUT = 2.0, 6.0
_MAX_NAMES = 64

_log = logging.getLogger("softub.pool")


class Handover:
    def __init__(
        self,
        health: HealthCheck,
        mover: Mover,
        replicas: ReplicaTable,
        intents: IntentTables,
        ended: threading.Event,
        read: Callable[[], State],
    ) -> None:
        """read: as for a `Mover`."""
        self._read, self._intents = read, intents
        self._health, self._mover, self._replicas, self._ended = health, mover, replicas, ended
        self._directory, self._me = health.directory, health.rpc.me
        # The regions that would lose bytes if it ended, once it has given up.
        self.abandoned: set[str] = set()
        with replicas.lock:
            self._at_risk = {local.region for local in replicas.by_id.values()}
        self._obstacle = "the directory does not answer"
        self._said = ""
        self._is_hopeless = False
        self._moves, self._idle = 0, Stopwatch()
        # On a thread, since the directory and the peers may each block for the grace.
        in_background(self._run)

    def is_over(self, hurry: bool) -> bool:
        """Whether the lender should end. Call it often."""
        if self._ended.is_set():
            return True
        if self._moves != (moves := self._mover.counters["moves"]):
            self._moves, self._idle = moves, Stopwatch()
        limit = self._health.site.timeout
        if hurry or not self._replicas.by_id:
            limit = min(limit, _HURRIED_TIMEOUT)
        idle = self._idle.read()
        if self._is_hopeless or (idle > limit and not self._mover.sources):
            self._give_up()
            return True
        if idle > _WARN_AFTER and self._obstacle not in ("", self._said):
            self._said = self._obstacle
            _log.warning(
                "waiting up to %g s to hand over the rest, since %s. It has the only copy of: %s",
                limit,
                self._obstacle,
                _listed(self._at_risk) or "nothing",
            )
        return False

    def _give_up(self) -> None:
        self.abandoned = self._at_risk
        _log.warning("the drain stops, since %s", self._obstacle or "nothing moves")
        if self.abandoned:
            _log.error("these regions could not move, and are lost: %s", _listed(self.abandoned))

    def _run(self) -> None:
        interval, moves = _FIRST_INTERVAL, self._mover.counters["moves"]
        while not (self._is_hopeless or self._ended.is_set()):
            try:
                # A step goes through every region, and decides nothing while stripes are moving.
                if moves == (moves := self._mover.counters["moves"]):
                    self._step()
            except (Error, RuntimeError) as error:
                self._obstacle = str(error)
            self._ended.wait(interval)
            interval = min(2 * interval, _MAX_INTERVAL)

    def _step(self) -> None:
        state = self._read()
        if (record := state.lenders.get(self._me.id)) is None:
            return
        if not record.draining:
            self._directory.change(self._begin)
            self._mover.wakeup.set()
            return
        own = self._own(state)
        self._at_risk = self._exposed(state, own)
        planned = plan_moves(state, self._me.id, own, self._health.site.distance)
        if any(fits or stripe.move for _, _, stripe, fits in planned):
            self._obstacle = self._mover.problem
        elif self._at_risk and not self._has_heir(state):
            self._obstacle = "no other lender of such memory stays in reach"
            self._is_hopeless = True
        elif view := self._replicas.kept_by_view(state):
            self._obstacle = view
        elif not self._mover.sources:
            if own:
                # The lender of another copy may have died or stopped, unnoticed.
                self._health.check_all()
                self._at_risk = self._exposed(state, own)
                if not self._at_risk:
                    self._intents.hold_writers()
            self._obstacle = "no other lender that answers has room; lend more, under another name"
            if dropped := self._directory.change(self._leave_if_safe):
                _log.warning("with no room to move to, these keep one copy: %s", _listed(dropped))
            self._mover.wakeup.set()

    def _begin(self, state: State) -> None:
        if record := state.lenders.get(self._me.id):
            state.lenders[self._me.id] = replace(record, draining=True)

    def _leave_if_safe(self, state: State) -> set[str]:
        """Return the regions whose second copies that drops."""
        own = self._own(state)
        listed = {replica.id for _, _, stripe in own for replica in stripe.copies}
        # A replica that is not listed may be one that the directory has just lost.
        if self._exposed(state, own) or not listed.issuperset(self._replicas.by_id.copy()):
            return set()
        _history.dismiss(state, self._me.id)
        return {region.label for region, _, _ in own}

    def _own(self, state: State) -> list[tuple[RegionRecord, int, Stripe]]:
        return [
            (region, index, stripe)
            for region, index, stripe in state.stripes()
            if any(replica.lender == self._me.id for replica in stripe.copies)
        ]

    def _exposed(self, state: State, own: Iterable[tuple[RegionRecord, int, Stripe]]) -> set[str]:
        return {
            region.label
            for region, _, stripe in own
            if is_exposed(state, stripe, self._me.id)
            or any(replica.lender in self._health.silent for replica in stripe.copies)
        }

    def _has_heir(self, state: State) -> bool:
        """Whether a lender stays that could take its stripes, given room."""
        return any(
            not (each.lost or each.draining)
            and each.kind == state.lenders[self._me.id].kind
            and self._health.site.distance(self._me, each.peer) is not None
            for each in state.lenders.values()
        )


def _listed(regions: set[str]) -> str:
    more = f", and {len(regions) - _MAX_NAMES:,} more" if len(regions) > _MAX_NAMES else ""
    return ", ".join(sorted(regions)[:_MAX_NAMES]) + more
