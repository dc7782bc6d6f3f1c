"""One handle's imports of a region's replicas, kept in step with the directory."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    LimitReached,
    OutOfMemory,
    PathUnavailable,
    PeerLost,
    Timeout,
)
from softub._core import RemoteSegment
from softub.memory._pool._calls import CALL_TIMEOUT
from softub.memory._pool._errors import Later, LeaseExpired, Unusable
from softub.memory._pool._health import HealthCheck
from softub.memory._pool._replicas import Holder
from softub.memory._pool._state import RegionRecord, Replica, State, new_id

# As many tickets as are sure to fit in a message.
_BATCH = 256

_T = TypeVar("_T")


@dataclass
class AttachedStripe:
    """A stripe. `copies` is replaced and never changed, so reading it needs no lock."""

    offset: int
    nbytes: int
    copies: dict[Replica, RemoteSegment] = field(default_factory=dict)
    users: int = 0
    paused: bool = False


class RegionClient:
    def __init__(
        self, health: HealthCheck, record: RegionRecord, lease: float, access: str
    ) -> None:
        self.health = health
        self.site, self.directory, self.rpc = health.site, health.directory, health.rpc
        self.record = record
        self.access = access
        self.holder = Holder(new_id(), self.rpc.me, lease)
        self.stripes = [AttachedStripe(stripe.offset, stripe.nbytes) for stripe in record.stripes]
        self.ready = False
        # Why it can no longer be used.
        self.ended: Error | None = None
        self.on_failure: Callable[[Error], None] = lambda error: None
        self._lock = threading.RLock()
        self.changed = threading.Condition(self._lock)
        self._lenders: set[str] = set()

    def attach(self, indexes: Iterable[int]) -> None:
        """Get tickets to the copies that these stripes now have. Nobody may be using them."""
        waiting, deadline = set(indexes), time.monotonic() + CALL_TIMEOUT
        while True:
            with suppress(Later):
                waiting -= self._try_to_attach(waiting)
            if not waiting:
                return
            if time.monotonic() > deadline:
                raise Timeout(
                    f"region {self.record.label!r} has been moving for {CALL_TIMEOUT:g} s; see "
                    "`softub pool list`"
                )
            time.sleep(0.02)

    def _try_to_attach(self, indexes: set[int]) -> set[int]:
        state = self.directory.read()
        stripes = self.listed(state).stripes
        moves = {index: move for index in indexes if (move := stripes[index].move)}
        for mover in {move.source.lender for move in moves.values()}:
            self.health.probe(state.lenders[mover])
        settled = indexes - moves.keys()
        wanted: dict[str, list[tuple[int, Replica]]] = defaultdict(list)
        for index in sorted(settled):
            for replica in stripes[index].copies:
                if replica not in self.stripes[index].copies:
                    wanted[replica.lender].append((index, replica))

        making = not (self.record.ready or self.ready)
        silent = {}
        for lender, replicas in wanted.items():
            try:
                self._get_tickets(state, lender, replicas)
            except PeerLost as error:
                silent[lender] = error
            except (OutOfMemory, LimitReached) as error:
                if making:
                    raise Unusable(lender, error) from None
                raise
        for lender, cause in silent.items():
            self.directory.mark_lost(lender)
            if making:
                raise Unusable(lender, cause)
            # A copy may be dropped only if another has answered.
            if any({p.lender for p in stripes[i].copies} <= silent.keys() for i in settled):
                raise self._lost(state, lender, cause)
        if silent:
            self._drop_replicas(replica for lender in silent for _, replica in wanted[lender])
            return set()
        for index in settled:
            had = self.stripes[index].copies
            self.stripes[index].copies = {
                replica: had[replica] for replica in stripes[index].copies
            }
        return settled

    def _get_tickets(self, state: State, lender: str, replicas: list[tuple[int, Replica]]) -> None:
        peer, stripes = state.lenders[lender].peer, self.listed(state).stripes
        if self.site.distance(self.rpc.me, peer) is None:
            raise PathUnavailable(
                f"region {self.record.label!r}: its lender {state.lenders[lender].name!r} is on "
                f"{peer.hostname}, and one of the two listens on loopback; open both devices with "
                "address=<the host's address>, key=FILE"
            )
        self._lenders.add(lender)
        for start in range(0, len(replicas), _BATCH):
            batch = replicas[start : start + _BATCH]
            answer = self.rpc.call(
                peer,
                "attach",
                region=self.record.id,
                stripes=[(i, [replica.id for replica in stripes[i].copies]) for i, _ in batch],
                holder=self.holder,
                access=self.access,
            )
            for (index, replica), ticket in zip(batch, answer["tickets"], strict=True):
                stripe = self.stripes[index]
                stripe.copies = stripe.copies | {replica: self.rpc.device.import_segment(ticket)}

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
                    self._wait_for(lambda: not any(stripes[each].paused for each in indexes))
            for index in indexes:
                stripes[index].users += 1

    def leave(self, indexes: Sequence[int]) -> None:
        with self._lock:
            for index in indexes:
                self.stripes[index].users -= 1
                if self.stripes[index].paused:
                    self.changed.notify_all()

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        if not self.changed.wait_for(condition, 2 * CALL_TIMEOUT):
            raise Timeout(f"region {self.record.label!r} is still moving; see `softub pool list`")

    def run(self, index: int, work: Callable[[RemoteSegment], _T]) -> _T:
        """Do `work` on a stripe that has one copy."""
        self.enter([index])
        try:
            self.check()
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
        imported = [set(stripe.copies) for stripe in self.stripes]
        state = self.directory.read()
        listed = self.listed(state).stripes[index].copies
        silent: dict[str, Error] = {}
        for replica in failed.keys() & listed:
            silent[replica.lender] = failed[replica]
            if isinstance(failed[replica], AccessDenied):
                # On a managed fabric, another device may have a dead lender's EID.
                with suppress(PeerLost):
                    self.rpc.find(state.lenders[replica.lender].peer)
                    raise self.expire()
        for lender in silent:
            self.directory.mark_lost(lender)
        if silent and working:
            # In every stripe at once, since each would otherwise wait for the same timeout.
            state = self.directory.read()
            self._drop_replicas(
                replica
                for number, stripe in enumerate(self.listed(state).stripes)
                for replica in stripe.copies
                if replica.lender in silent and (number == index or state.live_copies(stripe))
            )

        stripes = self.listed(self.directory.read()).stripes
        with self.changed:
            for stripe, before, now in zip(self.stripes, imported, stripes, strict=True):
                gone = before - set(now.copies)
                if kept := {p: copy for p, copy in stripe.copies.items() if p not in gone}:
                    stripe.copies = kept
        if not working.intersection(stripes[index].copies) and silent:
            raise self._lost(state, *silent.popitem())
        # The stripe has moved without waiting for this handle.
        if not (self.stripes[index].paused or working.issuperset(stripes[index].copies)):
            raise self.expire()
        if not working:
            raise self.expire()

    def _drop_replicas(self, replicas: Iterable[Replica]) -> None:
        unwanted = list(replicas)

        def edit(state: State) -> None:
            self.listed(state)
            for replica in unwanted:
                state.drop_replica(self.record.id, replica)

        self.directory.change(edit)

    def listed(self, state: State) -> RegionRecord:
        if self.record.id not in state.regions:
            raise self.expire()
        return state.regions[self.record.id]

    def _lost(self, state: State, lender: str, cause: Error) -> PeerLost:
        name = state.lenders[lender].name if lender in state.lenders else lender
        return PeerLost(
            f"region {self.record.label!r}: its lender {name!r} is lost, "
            f"and no other has those bytes ({cause}); bring it back if it is only stopped or cut "
            "off, or else allocate again, perhaps with copies=2"
        )

    def expire(self) -> Error:
        return self.fail(
            LeaseExpired(
                f"region {self.record.label!r}: it was deleted, or this process was silent for its "
                f"lease of {self.holder.lease:g} s; "
                f"{'open' if self.record.name else 'allocate'} it again"
            )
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

    def release(self) -> None:
        """Give the tickets back. A lender that misses this ends them with the lease."""
        self.ended = Closed(f"region {self.record.label!r} is closed")
        with suppress(Error):
            lenders = self.directory.read().lenders
            for lender in (lenders[key] for key in self._lenders & lenders.keys()):
                if not lender.lost:
                    with suppress(Error):
                        self.rpc.call(lender.peer, "detach", holder=self.holder.id)
        for stripe in self.stripes:
            for copy in stripe.copies.values():
                copy.close()
