"""One handle's imports of a region's replicas, kept in step with the directory."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from softub._base import (
    AcceleratorError,
    AccessDenied,
    Closed,
    Error,
    LimitReached,
    OutOfMemory,
    PathUnavailable,
    PeerLost,
    Stopwatch,
    Timeout,
)
from softub._coord import in_background
from softub._core import HOST, RemoteSegment
from softub.memory._pool._peers._calls import MAX_SILENCE, Holder, ending
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._records._errors import Forgotten, Later, LeaseExpired, Silent, Unusable
from softub.memory._pool._records._intents import HEADER
from softub.memory._pool._records._state import (
    LenderRecord,
    Peer,
    RegionRecord,
    Replica,
    State,
    Stripe,
    new_id,
    remembers,
)

# As many tickets as are sure to fit in a message.
_BATCH = 256
_POLL_INTERVAL = 0.02
# The most bytes that a lender may still be freeing when `close` returns.
_SMALL = 16 << 20

_T = TypeVar("_T")


@dataclass
class AttachedStripe:
    """A stripe. `copies` is replaced and never changed, so reading it needs no lock."""

    offset: int
    nbytes: int
    copies: dict[Replica, RemoteSegment] = field(default_factory=dict)
    users: int = 0
    paused: bool = False
    # The `copies` of which its other readers have been told, once one was dropped.
    announced: object = None


class _Patience(threading.local):
    """For how long this thread's calls wait for a silent lender, before they raise Timeout."""

    seconds = math.inf


class AttachedTable:
    """A lender's table of write intents."""

    def __init__(self, lender: str, ticket: str, remote: RemoteSegment, slots: list[int]) -> None:
        self.lender, self.ticket, self.remote = lender, ticket, remote
        self.imports = {0: remote}
        # This handle's slots: that of its windows, and those that no write has now.
        self.standing, *self.free = slots or [0]
        # The header as it was last read.
        self.notice, self.used = 0, max(slots, default=HEADER - 1) + 1


class RegionClient:
    def __init__(
        self,
        health: HealthCheck,
        record: RegionRecord,
        lease: float,
        access: str,
        max_silence: float | None = None,
    ) -> None:
        """With `max_silence`, calls raise `Silent` where they would wait longer for a lender."""
        self.health = health
        self.site, self.directory, self.rpc = health.site, health.directory, health.rpc
        self.record = record
        self.access = access
        # A write that stopped waiting for one of two copies would leave them different.
        self.max_silence = max_silence if record.copies == 1 else None
        self.holder = Holder(new_id(), self.rpc.me, lease)
        self.stripes = [AttachedStripe(stripe.offset, stripe.nbytes) for stripe in record.stripes]
        self.ready = self.is_opening = False
        self.patience = _Patience()
        # Why it can no longer be used.
        self.ended: Error | None = None
        self.on_failure: Callable[[Error], None] = lambda error: None
        self._lock = threading.RLock()
        self.changed = threading.Condition(self._lock)
        # Those that have been asked for tickets.
        self.lenders: dict[str, Peer] = {}
        self.tables: dict[str, AttachedTable] = {}
        # The record has just been read or written, so the first `attach` need not read it.
        self._is_fresh = True
        # Those that have failed a call, and have not answered since.
        self._given_up: set[str] = set()

    def attach(self, indexes: Iterable[int], max_silence: float | None = None) -> None:
        """Get tickets to the copies that these stripes now have. Nobody may be using them."""
        waiting, waited = set(indexes), Stopwatch()
        while True:
            with suppress(Later):
                waiting -= self._try_to_attach(waiting, max_silence)
            if not waiting:
                return
            if waited.read() > self.rpc.timeout:
                raise Timeout(
                    f"region {self.record.label!r} has been moving for {self.rpc.timeout:g} s; see "
                    "`softub pool list`"
                )
            time.sleep(_POLL_INTERVAL)

    def open(self) -> None:
        """`attach` every stripe, but leave it to a thread to wait for a second copy's lender.

        Until that ends the stripes are paused, and only reads can do without it.
        """
        indexes = range(len(self.stripes))
        try:
            self.attach(indexes, MAX_SILENCE)
        except Silent:
            if not all(any(p.lender in self.tables for p in s.copies) for s in self.stripes):
                self.attach(indexes)
                return
            self._set_opening(True)
            in_background(self._finish_opening)

    def _finish_opening(self) -> None:
        try:
            self.attach(range(len(self.stripes)))
        except Error as error:
            self.fail(error)
        finally:
            self._set_opening(False)
        if isinstance(self.ended, Closed):
            self.release()

    def _set_opening(self, is_opening: bool) -> None:
        with self.changed:
            self.is_opening = is_opening
            for stripe in self.stripes:
                stripe.paused = is_opening
            self.changed.notify_all()

    def _try_to_attach(self, indexes: set[int], max_silence: float | None) -> set[int]:
        read = self.directory.recent if self._is_fresh else self.directory.read
        state, self._is_fresh = read(self.max_silence), False
        stripes = self.listed(state).stripes
        moves = {index: move for index in indexes if (move := stripes[index].move)}
        for mover in {move.source.lender for move in moves.values()}:
            self.health.probe(state.lenders[mover].peer, max_silence)
        settled = indexes - moves.keys()
        wanted: dict[str, list[tuple[int, Replica]]] = defaultdict(list)
        for index in sorted(settled):
            for replica in stripes[index].copies:
                if replica not in self.stripes[index].copies:
                    wanted[replica.lender].append((index, replica))

        making = not (self.record.ready or self.ready)
        lost, silence = {}, None
        for lender, replicas in wanted.items():
            given_up = self._is_lost(state, lender)
            try:
                limit = max_silence or (MAX_SILENCE if given_up else None)
                self._get_tickets(state, lender, replicas, limit)
            except (PeerLost, Silent) as error:
                if given_up or not isinstance(error, Silent):
                    lost[lender] = error
                elif making or self.record.copies == 1:
                    raise
                else:
                    silence = error
            except (OutOfMemory, LimitReached, AcceleratorError) as error:
                if making:
                    raise Unusable(lender, error) from None
                raise
        if silence:
            raise silence
        for lender, cause in lost.items():
            self.directory.mark_lost(lender)
            if making:
                raise Unusable(lender, cause)
            # A copy may be dropped only if another has answered.
            if any({p.lender for p in stripes[i].copies} <= lost.keys() for i in settled):
                raise self._lost(state, lender, cause)
        if lost:
            self._drop_replicas(replica for lender in lost for _, replica in wanted[lender])
            return set()
        for index in settled:
            had = self.stripes[index].copies
            self.stripes[index].copies = {
                replica: had[replica] for replica in stripes[index].copies
            }
        return settled

    def _get_tickets(
        self,
        state: State,
        lender: str,
        replicas: list[tuple[int, Replica]],
        max_silence: float | None,
    ) -> None:
        peer, stripes = state.lenders[lender].peer, self.listed(state).stripes
        if self.site.distance(self.rpc.me, peer) is None:
            raise PathUnavailable(
                f"region {self.record.label!r}: its lender {state.lenders[lender].name!r} is on "
                f"{peer.hostname}, and one of the two listens on loopback; open both devices with "
                "address=<the host's address>, key=FILE"
            )
        # Only where it is needed, since a lender of softub 0.1 takes no further field.
        extras: dict[str, Any] = {} if self.record.kind == HOST else {"gpu": True}
        # Only a store makes such a region, and never on one of those.
        if self.max_silence is not None and not self.record.ready:
            extras["populate"] = True
        with self.health.watching(peer, max_silence):
            self.lenders[lender] = peer
            for start in range(0, len(replicas), _BATCH):
                batch = replicas[start : start + _BATCH]
                answer = self.rpc.call(
                    peer,
                    "attach",
                    max_silence=max_silence,
                    region=self.record.id,
                    stripes=[(i, [replica.id for replica in stripes[i].copies]) for i, _ in batch],
                    holder=self.holder,
                    access=self.access,
                    **extras,
                )
                if "intents" in answer:
                    self._import_table(lender, max_silence, *answer["intents"])
                for (index, replica), ticket in zip(batch, answer["tickets"], strict=True):
                    copy = self.rpc.device.import_segment(ticket, timeout=max_silence)
                    self.stripes[index].copies = self.stripes[index].copies | {replica: copy}

    def _import_table(
        self, lender: str, max_silence: float | None, ticket: str, slots: list[int]
    ) -> None:
        remote = self.rpc.device.import_segment(ticket, timeout=max_silence)
        with self._lock:
            if lender not in self.tables or self.tables[lender].ticket != ticket:
                self.tables[lender] = AttachedTable(lender, ticket, remote, slots)

    @contextmanager
    def using(self, indexes: Sequence[int]) -> Iterator[None]:
        """Keep these stripes from moving during the block."""
        self.enter(indexes)
        try:
            yield
        finally:
            self.leave(indexes)

    def enter(self, indexes: Sequence[int]) -> None:
        """With `leave`, the same as `using`, whose generator costs more than a direct copy."""
        stripes = self.stripes
        with self._lock:
            for index in indexes:
                if stripes[index].paused:
                    self._await_moves(indexes)
            for index in indexes:
                stripes[index].users += 1

    def leave(self, indexes: Sequence[int]) -> None:
        with self._lock:
            for index in indexes:
                self.stripes[index].users -= 1
                if self.stripes[index].paused:
                    self.changed.notify_all()

    def _await_moves(self, indexes: Sequence[int]) -> None:
        """It needs no limit, since every `Pause` has one."""
        if self.is_opening and self.patience.seconds < math.inf:
            raise Timeout(f"region {self.record.label!r}: one of its lenders does not answer")
        interval = self.max_silence and _POLL_INTERVAL
        while not self.changed.wait_for(
            lambda: not any(self.stripes[index].paused for index in indexes), interval
        ):
            state = self.directory.read(self.max_silence)
            stripes = self.listed(state).stripes
            for key in {replica.lender for index in indexes for replica in stripes[index].reserved}:
                self.health.probe(state.lenders[key].peer, self.max_silence)

    def run(self, index: int, work: Callable[[RemoteSegment], _T]) -> _T:
        """Do `work` on a stripe that has one copy."""
        self.enter([index])
        try:
            self.check_answering([index])
            ((replica, copy),) = self.stripes[index].copies.items()
            try:
                return work(copy)
            except (PeerLost, AccessDenied) as error:
                self.fail_over(index, {replica: error}, set())
                raise
        finally:
            self.leave([index])

    def fail_over(self, index: int, failed: dict[Replica, Error], working: set[Replica]) -> None:
        """Drop a stripe's failed copies and continue with the rest, or raise if none is left."""
        state = self.read_directory()
        listed = self.listed(state).stripes[index].copies
        lost: dict[str, Error] = {}
        for replica in failed.keys() & listed:
            lost[replica.lender] = failed[replica]
            if isinstance(failed[replica], AccessDenied):
                # On a managed fabric, another device may have a dead lender's EID.
                with suppress(PeerLost):
                    self.rpc.find(state.lenders[replica.lender].peer)
                    raise self.expire()
        for lender in lost:
            self.directory.mark_lost(lender, self.max_silence)
            self._given_up.add(lender)
        if lost and working:
            # In every stripe at once, since each would otherwise wait for the same timeout.
            state = self.read_directory()
            self._drop_replicas(
                replica
                for number, stripe in enumerate(self.listed(state).stripes)
                for replica in stripe.copies
                if replica.lender in lost and (number == index or state.live_copies(stripe))
            )

        stripes = self.follow_drops()
        if not working.intersection(stripes[index].copies) and lost:
            raise self._lost(state, *lost.popitem())
        # The stripe has moved without waiting for this handle.
        if not (self.stripes[index].paused or working.issuperset(stripes[index].copies)):
            raise self.expire()
        if not working:
            raise self.expire()

    def drop_lost_lenders(self, index: int) -> None:
        """For a stripe whose mover answers, so that its pause does not wait the grace again."""
        state, copies = self.directory.read(self.max_silence), self.stripes[index].copies
        failed: dict[Replica, Error] = {
            p: PeerLost("it has been given up") for p in copies if state.is_lost(p.lender)
        }
        if 0 < len(failed) < len(copies):
            self.fail_over(index, failed, copies.keys() - failed.keys())

    def follow_drops(self, needed: Iterable[int] = ()) -> tuple[Stripe, ...]:
        """Stop using the copies that are not listed, and return what is.

        needed: stripes that are in use, and must have a copy left.
        """
        imported = [set(stripe.copies) for stripe in self.stripes]
        stripes = self.listed(self.read_directory()).stripes
        with self.changed:
            for stripe, before, now in zip(self.stripes, imported, stripes, strict=True):
                gone = before - set(now.copies)
                if gone and (kept := {p: c for p, c in stripe.copies.items() if p not in gone}):
                    stripe.copies = kept
        if any(
            self.stripes[index].copies.keys().isdisjoint(stripes[index].copies) for index in needed
        ):
            raise self.expire()
        return stripes

    def _drop_replicas(self, replicas: Iterable[Replica]) -> None:
        unwanted = set(replicas)

        def edit(state: State) -> list[LenderRecord]:
            pairs = [s.copies for s in self.listed(state).stripes if unwanted & set(s.copies)]
            for replica in unwanted:
                state.drop_replica(self.record.id, replica)
            keys = {each.lender for copies in pairs for each in copies if each not in unwanted}
            return [state.lenders[key] for key in keys & state.lenders.keys()]

        # Before the other copy changes alone, or a rebuilt directory would list the stale one.
        for lender in self.directory.change(edit):
            self.health.notify(lender, "tidy")

    def read_directory(self) -> State:
        """The state now. If that lacks the region, the one after its lenders have been asked."""
        try:
            self.listed(state := self.directory.read(self.max_silence))
        except Forgotten:
            return self.directory.read(self.max_silence)
        return state

    def listed(self, state: State) -> RegionRecord:
        if self.record.id not in state.regions:
            self.health.reports.check_ended(state, self.record, self.lenders)
            raise self.expire()
        return state.regions[self.record.id]

    def _is_lost(self, state: State, lender: str) -> bool:
        """With `max_silence`, the caller deletes what is lost, so another's word is not enough.

        A lender of softub 0.1 lists its neighbour as lost after a few seconds of silence.
        """
        return state.is_lost(lender) and (
            self.max_silence is None or lender in self.health.given_up
        )

    def _lost(self, state: State, lender: str, cause: Error) -> PeerLost:
        name = state.lenders[lender].name if lender in state.lenders else lender
        return PeerLost(
            f"region {self.record.label!r}: its lender {name!r} is lost, "
            f"and no other has those bytes ({cause}); bring it back if it is only stopped or cut "
            "off, or else allocate again, perhaps with copies=2"
        )

    def expire(self) -> Error:
        return self.fail(self.expiry())

    def expiry(self) -> LeaseExpired:
        return LeaseExpired(
            f"region {self.record.label!r}: it was deleted, or this process was silent for its "
            f"lease of {self.holder.lease:g} s; "
            f"{'open' if self.record.name else 'allocate'} it again"
        )

    def fail(self, error: Error) -> Error:
        """Make this client unusable, and return what to raise."""
        with self.changed:
            first, self.ended = self.ended is None, self.ended or error
            ended = self.ended
        if first:
            self.on_failure(ended)
        return type(ended)(*ended.args)

    def check(self) -> None:
        if (ended := self.ended) is not None:
            raise type(ended)(*ended.args)

    def check_answering(self, indexes: Iterable[int]) -> None:
        """`check`, and raise if these stripes need a lender that is not to be waited for."""
        self.check()
        impatient = self.max_silence is not None and self.health.silent
        if not (impatient or self._given_up):
            return
        for index in indexes:
            copies = self.stripes[index].copies
            on_wire = [replica.lender for replica, copy in copies.items() if copy.path != "direct"]
            if len(on_wire) == len(copies) == 1:
                if on_wire[0] in self._given_up:
                    self._check_back(on_wire[0])
                if impatient:
                    self.health.raise_if_silent(self.lenders[on_wire[0]])

    def _check_back(self, lender: str) -> None:
        """One that has been given up does not get the grace a second time."""
        try:
            self.health.probe(self.lenders[lender], self.max_silence or MAX_SILENCE)
        except Silent as silence:
            if self._is_lost(state := self.directory.read(self.max_silence), lender):
                raise self._lost(state, lender, silence) from None
        self._given_up.discard(lender)

    def follow(self, state: State) -> None:
        """End it if its region is deleted or lost, which a silent lender cannot tell it."""
        if (record := state.regions.get(self.record.id)) is None:
            with suppress(Error):
                self.listed(state)
            return
        for lender in {s.copies[0].lender for s in record.stripes if not state.live_copies(s)}:
            with suppress(Silent):
                self.health.probe(state.lenders[lender].peer, self.max_silence)
            if self._is_lost(state, lender):
                self.fail(self._lost(state, lender, PeerLost("it has died or been given up")))

    def release(self) -> None:
        """Give the tickets back. A lender that misses this ends them with the lease."""
        self.ended = Closed(f"region {self.record.label!r} is closed")
        record = self.record
        # The program may be about to use the memory that this frees.
        waits = not record.name and (record.kind != HOST or record.size > _SMALL)
        waits |= not all(map(remembers, self.lenders))
        with suppress(Error):
            # A lender's answer takes a read of the directory, so that must not be silent.
            lenders = (self.directory.read if waits else self.directory.recent)(MAX_SILENCE).lenders
            for key in self.lenders.keys() & lenders.keys():
                fields = {"holder": self.holder.id} | (
                    {} if record.name else ending(key, record.id)
                )
                self.health.notify(
                    lenders[key], "detach", self.max_silence, one_way=not waits, **fields
                )
        for stripe in self.stripes:
            for copy in stripe.copies.values():
                copy.close()
        for table in list(self.tables.values()):
            table.remote.close()
