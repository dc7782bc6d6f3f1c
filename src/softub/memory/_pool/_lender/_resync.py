"""A lender's tables of write intents, and its part in settling those that are abandoned.

The lender of a stripe's second copy reads the range from the first, once neither takes the writer's
bytes any more. Only the memory's owner writes, so a resync that is held up cannot land late. Each
lender clears its intent when it and the other have no reading left to do.
"""

import logging
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from typing import Any

from softub._base import Closed, Error, LimitReached
from softub._coord import Message, in_background, logged
from softub._core import Plan, Segment, Ticket, execute, opcodes
from softub.memory._pool._lender._replicas import LocalReplica, ReplicaTable
from softub.memory._pool._peers._calls import MAX_SILENCE, Holder
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._intents import (
    ABANDONED,
    FOREMOST,
    HEADER,
    NOTICE,
    SLOTS,
    USED,
    Ranges,
    conflicts,
)
from softub.memory._pool._records._state import LenderRecord, RegionRecord, Replica, State, Stripe

# Twice the ranks of a large job, since a handle that has gone keeps its seat for a while.
_MAX_SEATS = 16_384
_POLL_INTERVAL, _RETRY_INTERVAL = 0.25, 0.02
# The seconds for which a move waits for the intents that overlap its stripe.
_MOVE_WAIT = 1.0

_log = logging.getLogger("softub.pool")


@dataclass(eq=False)
class _Seat:
    """A handle's ticket to a table, and its words there."""

    holder: Holder
    ticket: Ticket
    slots: range
    # Its tickets to the region's bytes, by replica.
    grants: dict[str, tuple[LocalReplica, Ticket]] = field(default_factory=dict)
    revoked: bool = False


class _Table:
    def __init__(self, segment: Segment, size: int) -> None:
        self.segment = segment
        self.words = segment.buffer.cast("Q")
        self.words[USED] = HEADER
        self.ranges = Ranges(size)
        self.seats: list[_Seat] = []
        self.free: list[range] = []
        # The slots of the abandoned intents that this lender has no reading left to do for.
        self.resynced: set[int] = set()
        # The other lenders' tickets, by replica.
        self.sources: dict[str, tuple[Segment, Ticket]] = {}

    def take_slots(self) -> range:
        if self.free:
            return self.free.pop()
        if (first := self.words[USED]) == len(self.words):
            raise LimitReached(f"{_MAX_SEATS:,} handles on a region are open, or not yet fenced")
        self.words[USED] = first + SLOTS
        return range(first, first + SLOTS)

    def in_the_way(self, intent: int) -> set[tuple[int, int]]:
        found = enumerate(self.words[HEADER : self.words[USED]].tolist(), HEADER)
        return {(slot, other) for slot, other in found if other and conflicts(intent, other)}


class IntentTables:
    """A region has one for as long as a handle has a seat in it. A thread runs while any does."""

    def __init__(self, health: HealthCheck, replicas: ReplicaTable) -> None:
        self._health, self._directory, self._rpc = health, health.directory, health.rpc
        self._replicas = replicas
        self._lock = replicas.lock
        self._tables: dict[str, _Table] = {}
        self._thread: threading.Thread | None = None

    def seat(self, region: RegionRecord, who: Holder, access: str, replicas: list[str]) -> Message:
        """What to add to the answer that gives `who` its tickets to `replicas`."""
        if region.copies == 1 or region.name is None:
            return {}
        with self._lock:
            self._thread = self._thread or in_background(self._run)
            if (table := self._tables.get(region.id)) is None:
                segment = self._rpc.device.alloc(8 * (HEADER + _MAX_SEATS * SLOTS))
                table = self._tables[region.id] = _Table(segment, region.size)
            seat = next((s for s in table.seats if s.holder == who and not s.revoked), None)
            if seat is None:
                slots = range(0) if access == "r" else table.take_slots()
                seat = _Seat(who, table.segment.grant("rwa" if slots else "r"), slots)
                table.seats.append(seat)
            for replica in replicas:
                local = self._replicas.by_id[replica]
                seat.grants[replica] = local, local.tickets[who]
            return {"intents": [str(seat.ticket), list(seat.slots)]}

    def ask_intent(self, region: str, holder: str, intent: int, replicas: list[str]) -> Message:
        """Tell the other copy's lender what has become of an intent here, with tickets to read."""
        with self._lock:
            if (table := self._tables.get(region)) is None:
                return {}
            slots = (slot for s in table.seats if s.holder.id == holder for slot in s.slots)
            slot = next((n for n in slots if table.words[n] | ABANDONED == intent), None)
            if slot is None:
                return {}
            if not table.words[slot] & ABANDONED:
                raise Later("its writer may still write here")
            for replica in set(replicas) - table.sources.keys():
                if (local := self._replicas.by_id.get(replica)) is None:
                    raise Later("the stripe has moved")
                table.sources[replica] = local.segment, local.segment.grant("r")
            tickets = [str(table.sources[replica][1]) for replica in replicas]
            return {"tickets": tickets, "reading": slot not in table.resynced}

    def await_settled(self, region: str, stripe: Stripe) -> None:
        """For a mover whose holders have paused. An intent would not follow the stripe."""
        with self._lock:
            if (table := self._tables.get(region)) is None:
                return
            self._fence_the_gone(table)
            whole = table.ranges.encode(stripe.offset, stripe.offset + stripe.nbytes)
            waiting = table.in_the_way(whole)
            unfenced = [n for seat in table.seats if seat.revoked for n in seat.slots]
        deadline = time.monotonic() + _MOVE_WAIT
        while any(table.words[slot] for slot in unfenced) or any(
            table.words[slot] | ABANDONED == intent | ABANDONED for slot, intent in waiting
        ):
            if time.monotonic() > deadline:
                raise Later("a write to it has not finished, so its copies may differ")
            time.sleep(_RETRY_INTERVAL)

    def hold_writers(self) -> None:
        """Hold writers off for a moment, so that no atomic is halfway as this lender leaves."""
        with self._lock:
            held = []
            for table in self._tables.values():
                with suppress(LimitReached):
                    held.append((table, table.take_slots()))
            for table, slots in held:
                table.words[slots[0]] = FOREMOST

        def release() -> None:
            with self._lock:
                while held:
                    table, slots = held.pop()
                    if table.seats:
                        table.words[slots[0]] = 0
                        table.free.append(slots)

        def is_writing() -> bool:
            with self._lock:
                return any(len(t.in_the_way(FOREMOST)) > 1 for t, _ in held if t.seats)

        deadline = time.monotonic() + _MOVE_WAIT
        while is_writing() and time.monotonic() < deadline:
            time.sleep(_RETRY_INTERVAL)
        timer = threading.Timer(_MOVE_WAIT, release)
        timer.daemon = True
        timer.start()

    def _run(self) -> None:
        with suppress(Closed):
            while True:
                with self._lock:
                    if not self._tables:
                        self._thread = None
                        return
                    tables = list(self._tables.items())
                settled = [self._tend(region, table) for region, table in tables]
                time.sleep(_POLL_INTERVAL if all(settled) else _RETRY_INTERVAL)

    def _tend(self, region: str, table: _Table) -> bool:
        """Return whether no abandoned intent is left."""
        with self._lock:
            self._fence_the_gone(table)
            if not table.seats:
                del self._tables[region]
                for segment, ticket in table.sources.values():
                    segment._try_revoke(ticket)
                table.segment._close(wait=False)
            slots = [(seat.holder, slot) for seat in table.seats for slot in seat.slots]
        for holder, slot in slots:
            if table.words[slot] & ABANDONED:
                with logged("make a region's copies alike", Error, RuntimeError), suppress(Later):
                    self._settle(region, table, holder, slot)
        self._rpc.device._native.check_open()
        return not any(table.words[slot] & ABANDONED for _, slot in slots)

    def _fence_the_gone(self, table: _Table) -> None:
        """Abandon the intents of handles that have lost their tickets, and free their seats."""
        held = self._replicas.by_id
        for seat in list(table.seats):
            grants = seat.grants.items()
            if not seat.revoked and any(
                key in held and seat.holder in local.tickets for key, (local, _) in grants
            ):
                continue
            seat.revoked = True
            # A process that is stopped in mid-copy may yet finish that copy.
            if not table.segment._try_revoke(seat.ticket) or not all(
                key not in held or local.segment._try_revoke(t) for key, (local, t) in grants
            ):
                continue
            intents = [slot for slot in seat.slots if table.words[slot]]
            for slot in intents:
                table.words[slot] |= ABANDONED
            if not intents:
                table.seats.remove(seat)
                table.free += [seat.slots] if seat.slots else []

    def _settle(self, region: str, table: _Table, holder: Holder, slot: int) -> None:
        intent = table.words[slot]
        start, end = table.ranges.decode(intent)
        # The intent may never have had its turn, and then the write that has it goes on.
        if any(not other & ABANDONED for _, other in table.in_the_way(intent)):
            raise Later("another write is under way")
        question = {"region": region, "holder": holder.id, "intent": intent}
        state, is_read = self._directory.read(), False
        for lender, pairs in self._shared_with(state, region, start, end).items():
            if state.is_lost(lender):
                self._directory.change(partial(_drop_partners, region, pairs))
                raise Later("the other lender is lost")
            seconds = [(s, own) for s, own in pairs if own != s.copies[0]]
            seconds = [] if slot in table.resynced else seconds
            firsts = [stripe.copies[0].id for stripe, _ in seconds]
            answer = self._ask(state.lenders[lender], question | {"replicas": firsts})
            for (stripe, own), ticket in zip(seconds, answer.get("tickets", ()), strict=False):
                self._read(ticket, own, start - stripe.offset, end - stripe.offset)
            is_read |= answer.get("reading", False)
        table.resynced.add(slot)
        if is_read:
            raise Later("the other lender has yet to finish")
        with self._lock:
            # A copy may have been dropped, and its writer has not told the readers.
            table.words[NOTICE] = secrets.randbits(64)
            table.words[slot] = 0
            table.resynced.discard(slot)
        _log.info("settled a write that %s left unfinished in %s", holder.borrower.label, region)

    def _shared_with(
        self, state: State, region: str, start: int, end: int
    ) -> dict[str, list[tuple[Stripe, Replica]]]:
        """By the other lender, the stripes in a range that have a copy here, and that copy."""
        if (record := state.regions.get(region)) is None:
            if self._replicas.of_region(region):
                raise Later("the directory does not list the region")
            return {}
        shared: dict[str, list[tuple[Stripe, Replica]]] = {}
        for stripe in record.stripes:
            if stripe.offset < end and start < stripe.offset + stripe.nbytes:
                for own, other in permutations(stripe.copies, 2):
                    if own.lender == self._rpc.me.id:
                        shared.setdefault(other.lender, []).append((stripe, own))
        return shared

    def _ask(self, lender: LenderRecord, question: dict[str, Any]) -> Message:
        """The answer is empty if the other lender has no such intent, so the copies are alike."""
        try:
            return self._rpc.call(lender.peer, "ask_intent", max_silence=MAX_SILENCE, **question)
        except Error as error:
            if "'ask_intent'" in str(error):
                return {}  # it runs softub 0.1, and has no intents
            self._health.check(lender)
            raise

    def _read(self, ticket: str, own: Replica, start: int, end: int) -> None:
        if (local := self._replicas.by_id.get(own.id)) is None:
            raise Later("the stripe has moved")
        memory, start = local.segment._memory(), max(start, 0)
        length = min(end, memory.size) - start
        plan = Plan.of_addresses(opcodes.READ, (memory.address + start,), (start,), (length,))
        with self._rpc.device.import_segment(ticket, timeout=MAX_SILENCE) as remote:
            if failures := execute([(plan, {0: remote})], max_silence=MAX_SILENCE):
                raise failures[0].error


def _drop_partners(region: str, pairs: list[tuple[Stripe, Replica]], state: State) -> None:
    """Drop the other copy of each stripe, which cannot be made alike."""
    listed = state.regions[region].stripes if region in state.regions else ()
    unchanged = {stripe.copies for stripe in listed}
    for stripe, own in pairs:
        if stripe.copies in unchanged:
            (other,) = set(stripe.copies) - {own}
            state.drop_replica(region, other)
