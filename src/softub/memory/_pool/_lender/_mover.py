"""Copying a lender's stripes to others: to drain it, and to replace a copy that was lost.

A move is entered in the directory, which keeps new holders out. The existing holders pause, their
coherent windows leave, the bytes are copied, and one transaction lists the new copy. Until then
anyone may cancel the move. Moves go in batches, which share those transactions.

A window that has left may keep its process from running Python. So from then until the verdict,
nothing here waits for a borrower's answer.
"""

import logging
import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse
from typing import Any, TypeAlias

from softub._base import AcceleratorError, Error, LimitReached, OutOfMemory, Stopwatch
from softub._coord import in_background, logged
from softub._core import RemoteSegment, Segment, execute, has_stores, opcodes, plan_of, poisoned
from softub.memory._pool._directory._snapshot import Selection, Snapshot
from softub.memory._pool._lender._descriptors import shortage
from softub.memory._pool._lender._replicas import ReplicaTable
from softub.memory._pool._lender._resync import IntentTables
from softub.memory._pool._lender._signals import MoveSignals
from softub.memory._pool._peers import _access_counts
from softub.memory._pool._peers._calls import MAX_SILENCE, Holder
from softub.memory._pool._peers._description import log_changes
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._peers._placement import destination, plan_moves
from softub.memory._pool._records._errors import Later, LeaseExpired
from softub.memory._pool._records._state import (
    PAGE,
    LenderRecord,
    Move,
    Peer,
    RegionRecord,
    Replica,
    State,
    Stripe,
    new_id,
    remembers,
)

# The seconds between a change and the round of work that it causes, which later changes share.
GATHER_INTERVAL = 0.04
_POLL_INTERVAL = 0.05
_MAX_BACKOFF = 1.6
# The seconds for which a lender must stay lost before its copies are replaced. One that is alive
# clears the mark sooner. There is no delay for one that has exited on this host.
_REPAIR_DELAY = 1.0
# How long a holder has to pause, and so how long it can keep the others waiting.
_PAUSE_TIMEOUT = 10.0
# The seconds between two looks at a window that is leaving, and between two probes of its process.
_LEAVE_INTERVAL, _PROBE_INTERVAL = 0.001, 0.25
# As many poisoned runs as are sure to fit in a message.
_POISON_BATCH = 1024
_MAX_THREADS = 32
# The most that a batch has: stripes, bytes unless it is one stripe, and copies under way.
_BATCH_STRIPES, _BATCH_BYTES, _BATCH_THREADS = 128, 128 << 20, 4
# The seconds for which a stripe that has been copied waits for others to share its transaction.
_COMMIT_INTERVAL = 0.05

_Stripes: TypeAlias = list[tuple[RegionRecord, int, Stripe]]

_log = logging.getLogger("softub.pool")


@dataclass(eq=False)
class _Job:
    """One stripe's move."""

    region: RegionRecord
    index: int
    source: Replica
    nbytes: int
    # That of the directory in which it was planned. Holders may have resumed in a rebuilt one.
    identity: str
    # Those that have been asked to pause.
    holders: list[Holder] = field(default_factory=list)


class Mover:
    """A party that falls silent calls its move off, since the others would be waiting for it."""

    def __init__(
        self,
        health: HealthCheck,
        replicas: ReplicaTable,
        intents: IntentTables,
        signals: MoveSignals,
        read: Callable[[], Snapshot],
    ) -> None:
        """read: gives the state, once the directory has all that this lender knows."""
        self._read = read
        # The regions of the replicas that are being copied, which stay until their holders have
        # left them. It is replaced and never changed.
        self.sources: dict[str, str] = {}
        self.counters = Counter(moves=0, moved_bytes=0, failed_moves=0, expired_leases=0)
        # What holds up a move, until a round of moves succeeds.
        self.problem = ""
        # Set when the directory has changed, or the lender has ended.
        self.wakeup = threading.Event()
        self._health = health
        self._site, self._directory, self._rpc = health.site, health.directory, health.rpc
        self._replicas = replicas
        self._intents = intents
        self._signals = signals
        self._me = health.rpc.me
        self._lost_since: dict[str, float] = {}
        self._repair_pending = False
        self._unsettled = Selection(self._is_unsettled)
        self._lenders: dict[str, LenderRecord] | None = None
        # Of this round, by the region's id; and the borrowers that have not answered in it.
        self._problems: dict[str, str] = {}
        self._absent: dict[Peer, Error] = {}
        # The lenders that have lately had less memory than the directory says. They come last.
        self._short: set[str] = set()
        self._refused: set[str] = set()
        # To the targets of this batch, by the replica's id.
        self._tickets: dict[str, str] = {}
        # They tell the holders of this batch that their moves are over.
        self._resuming: list[threading.Thread] = []
        # The holders of replicas here that have been told that the other copy was dropped.
        self._notified: set[tuple[Replica, Holder]] = set()

    def run(self, ended: threading.Event, on_round: Callable[[], None]) -> None:
        wait = _POLL_INTERVAL
        while not ended.is_set():
            self.wakeup.clear()
            succeeded = False
            with logged("move or repair regions", Error, RuntimeError):
                succeeded = self._round()
            on_round()
            if succeeded:
                wait = _POLL_INTERVAL
                self.wakeup.wait(wait if self._repair_pending else None)
                ended.wait(GATHER_INTERVAL)
            else:
                # Not on `wakeup`, which a failed move sets by changing the directory.
                wait = min(2 * wait, _MAX_BACKOFF)
                ended.wait(wait)

    def _round(self) -> bool:
        """Return whether everything that was tried succeeded."""
        state, now = self._read(), time.monotonic()
        self._lenders = log_changes(self._lenders, state)
        self._lost_since = {
            key: -math.inf if self._rpc.has_exited(lender.peer) else self._lost_since.get(key, now)
            for key, lender in state.lenders.items()
            if lender.lost
        }
        self._repair_pending = any(
            now - since <= _REPAIR_DELAY for since in self._lost_since.values()
        )
        stripes = list(state.stripes(self._unsettled.of(state).get(True, ())))
        notified = self._announce_drops(stripes)
        self._problems, self._absent = {}, {}
        self._move_all(state, stripes)
        problem = next(iter(self._problems.values()), "")
        if not problem:
            self._short.clear()
            if (me := state.lenders.get(self._me.id)) and me.draining:
                problem = self._replicas.kept_by_view(state)
            else:
                problem = shortage(len(self._replicas.by_id))
        if problem and problem != self.problem:
            _log.warning("a problem: %s", problem)
        elif self.problem and not problem:
            _log.info("the problem is over")
        self.problem = problem

        def note(state: State) -> None:
            if record := state.lenders.get(self._me.id):
                state.lenders[self._me.id] = replace(record, problem=problem)

        if self._me.id in state.lenders and state.lenders[self._me.id].problem != problem:
            self._directory.change(note)
        return notified and not problem

    def _is_unsettled(self, state: State, region: RegionRecord) -> bool:
        """Whether a round may have work on it."""
        me = state.lenders.get(self._me.id)
        return self._me.id in region.lenders and any(
            (me and me.draining) or stripe.move or len(state.live_copies(stripe)) < region.copies
            for stripe in region.stripes
        )

    def _announce_drops(self, stripes: _Stripes) -> bool:
        """Announce dropped copies, whose lenders may be cut off and still serve some holders."""
        affected = {
            (replica, holder)
            for region, _, stripe in stripes
            if region.name and region.ready and len(stripe.copies) < region.copies
            for replica in stripe.copies
            if replica.lender == self._me.id
            for holder in self._holders(replica)
        }
        with logged("tell a borrower that a copy was dropped", Error):
            self.call_holders({holder for _, holder in affected - self._notified}, "refresh")
            self._notified = affected
            return True
        return False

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

    def _move_all(self, state: State, stripes: _Stripes) -> None:
        due = [each for each in stripes if self._is_due(state, each[0], each[2])]
        if left_over := [(region.id, index, s.move) for region, index, s in due if s.move]:
            self._directory.change(partial(_cancel, left_over))
            return
        queue = deque(
            _Job(region, index, self._own_copy(stripe), stripe.nbytes, state.identity.id)
            for region, index, stripe, fits in plan_moves(
                state, self._me.id, due, self._site.distance
            )
            if fits
        )
        before, started = self.counters.copy(), time.monotonic()
        with ThreadPoolExecutor(_BATCH_THREADS) as threads:
            while batch := self._next_batch(queue):
                if batch := self._unhindered(batch):
                    self._move(self._directory.change(partial(self._plan, batch)), threads)
                # One that comes up again was the best of those that are short, so each gets a turn.
                self._short = set() if self._refused & self._short else self._short | self._refused
                self._refused = set()
        if (done := self.counters - before)["moves"]:
            _log.info(
                "copied %s bytes in %s stripes to other lenders, in %.2f s",
                *(f"{done[name]:,}" for name in ("moved_bytes", "moves")),
                time.monotonic() - started,
            )

    def _next_batch(self, queue: deque[_Job]) -> list[_Job]:
        """A region that is open has one stripe in it, so that its holders can use the rest."""
        batch: list[_Job] = []
        postponed, regions, room = [], set(), _BATCH_BYTES
        while queue and len(batch) < _BATCH_STRIPES and (not batch or queue[0].nbytes <= room):
            job = queue.popleft()
            if job.region.id in regions and self._holders(job.source):
                postponed.append(job)
            elif job.region.id not in self._problems:
                batch.append(job)
                regions.add(job.region.id)
                room -= job.nbytes
        queue.extendleft(reversed(postponed))
        return batch

    def _unhindered(self, batch: list[_Job]) -> list[_Job]:
        """Better to find a view or a stopped holder now than while the others wait."""
        borrowers = {job: {each.borrower for each in self._holders(job.source)} for job in batch}

        def probe(borrower: Peer) -> None:
            try:
                self._rpc.find(borrower, MAX_SILENCE)
            except Error as error:
                self._absent[borrower] = error.with_traceback(None)

        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            list(threads.map(probe, set().union(*borrowers.values()) - self._absent.keys()))
        for job in batch:
            try:
                self._check_no_view(job.source)
            except Later as error:
                self._fail(job, error)
            for borrower in borrowers[job] & self._absent.keys():
                self._fail(job, self._absent[borrower])
        return [job for job in batch if job.region.id not in self._problems]

    def _move(self, moves: dict[_Job, Move], threads: ThreadPoolExecutor) -> None:
        self.sources = {job.source.id: job.region.id for job in moves}
        unsettled = dict(moves)
        copying: dict[futures.Future[None], _Job] = {}
        try:
            lenders, regions = self._directory.read().lenders, set()
            self._prepare_targets(moves, lenders)
            for job, move in moves.items():
                # A region that has just been opened has its other stripes moved in the next round.
                if not (job.region.id in regions and self._holders(job.source)):
                    target = lenders.get(move.target.lender)
                    copying[threads.submit(self._copy, job, move, target)] = job
                    regions.add(job.region.id)
            while copying:
                done = futures.wait(copying, _COMMIT_INTERVAL).done
                self._settle({copying.pop(each): each.exception() for each in done}, unsettled)
        finally:
            futures.wait([each for each in copying if not each.cancel()])
            if left := [(job.region.id, job.index, move) for job, move in unsettled.items()]:
                with logged("call a move off", Error):
                    self._directory.change(partial(_cancel, left))
                self._resume(unsettled)
            while self._resuming:
                self._resuming.pop().join()
            self.sources = {}

    def _prepare_targets(
        self, moves: dict[_Job, Move], lenders: Mapping[str, LenderRecord]
    ) -> None:
        """Ask each target once for all its small stripes, since a request costs more than a copy.

        Those that get no ticket ask again by themselves, which gives the reason, and is the only
        way that a lender of softub 0.1 knows.
        """
        small = defaultdict(list)
        for job, move in moves.items():
            if job.nbytes <= PAGE:
                small[move.target.lender].append((job.region.id, job.index, move.target.id))
        self._tickets = {}
        for key in small.keys() & lenders.keys():
            if len(pieces := small[key]) > 1:
                peer = lenders[key].peer
                with suppress(Error), self._health.watching(peer, MAX_SILENCE):
                    answer = self._rpc.call(peer, "receive_many", None, MAX_SILENCE, pieces=pieces)
                    self._tickets |= answer["tickets"]

    def _copy(self, job: _Job, move: Move, target: LenderRecord | None) -> None:
        self._check_no_view(job.source)
        if target is None or (local := self._replicas.by_id.get(job.source.id)) is None:
            raise Later("the move has been called off")
        with self._import_target(target.peer, job.region.id, job.index, move) as remote:
            job.holders = self._holders(job.source)
            self.call_holders(job.holders, "pause", index=job.index, target=move.target.id)
            self._intents.await_settled(job.region.id, job.region.stripes[job.index])
            self._recall_windows(move, local.segment)
            copy = plan_of(opcodes.WRITE, [(0, local.segment.buffer)])
            if failures := execute([(copy, {0: remote})], max_silence=MAX_SILENCE):
                raise failures.pop(0).error
        self._copy_poison(job, move, target, poisoned(local.segment))

    def _recall_windows(self, move: Move, source: Segment) -> None:
        """Return once the source's own buffer has every store, and can get no more."""
        waited, probed = Stopwatch(), 0.0
        for holder, signal in self._signals.ask_to_leave(move.target).items():
            while not signal.has_left:
                if waited.read() > _PAUSE_TIMEOUT:
                    raise Later(
                        f"a window in process {holder.borrower.pid} has not let go of it, as when "
                        "a buffer there is registered or posted"
                    )
                if waited.read() > probed + _PROBE_INTERVAL:
                    self._rpc.find(holder.borrower, MAX_SILENCE)
                    probed = waited.read()
                time.sleep(_LEAVE_INTERVAL)
        if has_stores(source):
            raise Later("a window whose handle has ended has yet to write back, or be given up")

    def _copy_poison(
        self, job: _Job, move: Move, target: LenderRecord, runs: list[tuple[int, int]]
    ) -> None:
        if runs and not remembers(move.target.lender):
            raise Later(
                f"it has poisoned bytes, which {target.name!r} would take for good ones, since it "
                "runs softub 0.1; overwrite them, or call the region's heal()"
            )
        where: dict[str, Any] = {
            "region": job.region.id,
            "index": job.index,
            "piece": move.target.id,
        }
        for start in range(0, len(runs), _POISON_BATCH):
            batch = runs[start : start + _POISON_BATCH]
            self._rpc.call(target.peer, "poison", None, MAX_SILENCE, runs=batch, **where)

    def _settle(self, outcomes: dict[_Job, BaseException | None], moves: dict[_Job, Move]) -> None:
        """List the new copies, call off the moves that failed, and take all out of `moves`."""
        if not outcomes:
            return

        def edit(state: State) -> dict[_Job, tuple[Replica, ...] | None]:
            failed = (job for job, error in outcomes.items() if error)
            _cancel([(job.region.id, job.index, moves[job]) for job in failed], state)
            return {job: self._finish(job, moves[job], state) for job in outcomes}

        counts: dict[str, list[tuple[str, int, int]]] = {}
        for job, copies in self._directory.change(edit).items():
            target = moves.pop(job).target
            if copies is None:
                self._fail(job, outcomes[job] or Later("the move has been called off"))
                continue
            self.counters.update(moves=1, moved_bytes=job.nbytes)
            with self._replicas.lock:
                if job.source not in copies and (local := self._replicas.by_id.get(job.source.id)):
                    pages = ((target.id, *each) for each in local.touches.items())
                    counts.setdefault(target.lender, []).extend(pages)
        self._resume(outcomes)
        lenders = self._directory.read().lenders
        for key in counts.keys() & lenders.keys():
            # It must know of its copies before these are freed, in case the directory is lost.
            self._health.notify(lenders[key], "tidy")
            _access_counts.report(self._health, lenders[key], counts[key])

    def _resume(self, jobs: Iterable[_Job]) -> None:
        def resume(job: _Job) -> None:
            # A holder that misses this finds the outcome in the directory.
            with logged("tell a borrower that a move is over", Error):
                self.call_holders(job.holders, "resume", index=job.index)

        paused = [job for job in jobs if job.holders]
        self._notified -= {(job.source, holder) for job in paused for holder in job.holders}
        if paused:
            with logged("tell windows that a move is over", Error):
                self._read()
        self._resuming += [in_background(resume, job) for job in paused]

    def _fail(self, job: _Job, error: BaseException) -> None:
        if not isinstance(error, Error | RuntimeError):
            _log.error("a move has failed", exc_info=error)
        self.counters["failed_moves"] += 1
        problem = f"region {job.region.label!r} cannot move yet: {error}"
        self._problems.setdefault(job.region.id, problem)

    def _check_no_view(self, source: Replica) -> None:
        if viewer := self._replicas.viewer(source.id):
            raise Later(f"{viewer.label} has a view of it; drop that and its tensors")

    def _import_target(self, lender: Peer, region: str, index: int, move: Move) -> RemoteSegment:
        where: dict[str, Any] = {"region": region, "index": index, "piece": move.target.id}
        with self._health.watching(lender, MAX_SILENCE):
            try:
                if (ticket := self._tickets.pop(move.target.id, None)) is None:
                    ticket = self._rpc.call(lender, "receive", None, MAX_SILENCE, **where)["ticket"]
            except (OutOfMemory, LimitReached, AcceleratorError):
                self._refused.add(lender.id)
                raise
            return self._rpc.device.import_segment(ticket, timeout=MAX_SILENCE)

    def _plan(self, batch: list[_Job], state: State) -> dict[_Job, Move]:
        moves, used = {}, Counter(state.used())
        # Neither a coherent window nor poison can go to a lender of softub 0.1.
        last = self._short.union(self._health.silent.copy(), filterfalse(remembers, state.lenders))
        for job in batch:
            key, stripe = job.region.id, state.stripe(job.region.id, job.index)
            if stripe is None or stripe.move or job.source not in stripe.copies:
                continue
            if self._is_due(state, state.regions[key], stripe) and (
                target := destination(
                    state, stripe, self._me, self._site.distance, used, last, state.regions[key]
                )
            ):
                used[target] += stripe.footprint
                moves[job] = Move(job.source, Replica(new_id(), target))
                state.set_stripe(key, job.index, replace(stripe, move=moves[job]))
        return moves

    def _finish(self, job: _Job, move: Move, state: State) -> tuple[Replica, ...] | None:
        """Return the stripe's copies, or None if the move has been called off."""
        key, index = job.region.id, job.index
        if (stripe := state.stripe(key, index)) is None or stripe.move != move:
            return None
        if state.identity.id != job.identity:
            state.set_stripe(key, index, replace(stripe, move=None))
            return None
        kept = [p for p in stripe.copies if p == move.source or p in self._kept(stripe)]
        if len(kept) < state.regions[key].copies:
            copies = (*kept, move.target)
        else:
            copies = tuple(move.target if replica == move.source else replica for replica in kept)
        state.set_stripe(key, index, replace(stripe, copies=copies, move=None))
        return copies

    def _own_copy(self, stripe: Stripe) -> Replica:
        return next(replica for replica in stripe.copies if replica.lender == self._me.id)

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
                self._replicas.revoke(holder.id)

        with ThreadPoolExecutor(_MAX_THREADS) as threads:
            calls = [threads.submit(call, holder) for holder in holders]
        for each in calls:
            each.result()


def _cancel(moves: Iterable[tuple[str, int, Move]], state: State) -> None:
    """Each has its region's id and its stripe's index."""
    for key, index, move in moves:
        if (stripe := state.stripe(key, index)) and stripe.move == move:
            state.set_stripe(key, index, replace(stripe, move=None))
