"""The order of a named region's writes, which handles keep through the lenders' write intents.

A writer stores its intent and then reads the others', so of two that overlap at least one sees the
other. A stripe with a copy on a lender of softub 0.1, which has no table, is written with none.
"""

import itertools
import secrets
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from softub._base import AccessDenied, Error, Opcode, PeerLost, Stopwatch, Timeout
from softub._coord import StoreError, in_background
from softub._core import Failure, Plan, RemoteSegment, execute, opcodes, plan_of
from softub.memory._pool._borrower import _batch
from softub.memory._pool._borrower._client import AttachedTable, RegionClient
from softub.memory._pool._borrower._ordering import Order, T
from softub.memory._pool._peers._calls import MAX_SILENCE
from softub.memory._pool._records._intents import (
    ABANDONED,
    AGE,
    ATOMIC,
    HEADER,
    MAX_AGE,
    NOTICE,
    SERIAL,
    SERIALS,
    SLOTS,
    STANDING,
    USED,
    Ranges,
    conflicts,
)
from softub.memory._pool._records._state import Replica

_SHORTEST_SLEEP, _LONGEST_SLEEP = 1e-5, 0.02
# The seconds for which a read waits for a write, before it looks whether the copies differ at all.
_COMPARE_AFTER = 0.05
_WORD, _SWAP_ROW = struct.Struct("<Q"), struct.Struct("<Q16x")

# A slot in each table.
_Slots: TypeAlias = dict[AttachedTable, int]
# Intents, by their table and slot.
_Found: TypeAlias = dict[tuple[AttachedTable, int], int]
_Step: TypeAlias = tuple[Plan, dict[int, RemoteSegment]]


class SharedOrder(Order):
    def __init__(self, client: RegionClient) -> None:
        super().__init__(client)
        self._ranges = Ranges(client.record.size)
        self._serials = itertools.count(secrets.randbelow(SERIALS))
        self._lock = threading.Lock()
        # The windows that may evict stores, and the tables that say so.
        self._evicting: set[object] = set()
        self._standing: set[AttachedTable] = set()
        self._standing_lock = threading.Lock()
        # How many notices it has followed.
        self._notices = 0

    def run(self, plan: Plan, indexes: Sequence[int], start: int, end: int) -> None:
        is_early = self.client.is_opening and plan.opcode == opcodes.READ
        if not (is_early and self._read_early(plan, indexes, start, end)):
            super().run(plan, indexes, start, end)

    def _read_early(self, plan: Plan, indexes: Sequence[int], start: int, end: int) -> bool:
        """Read the copies that it has so far. False if the others are needed after all."""
        client = self.client
        sources = {index: next(iter(client.stripes[index].copies.items())) for index in indexes}
        lenders = {replica.lender for replica, _ in sources.values()}
        imports = {index: copy for index, (_, copy) in sources.items()}
        failures = execute([(plan, imports)], max_silence=MAX_SILENCE)
        if failures or not lenders <= client.tables.keys():
            return False
        tables, wanted = [client.tables[key] for key in lenders], self._ranges.encode(start, end)
        while (outcome := self._read(tables, [], wanted, {}, MAX_SILENCE)) == (None, []):
            pass
        listed = client.listed(client.read_directory()).stripes
        return outcome == ({}, []) and all(p in listed[i].copies for i, (p, _) in sources.items())

    def write(
        self,
        indexes: Sequence[int],
        start: int,
        end: int,
        work: Callable[[], T],
        *,
        atomic: bool = False,
    ) -> T:
        serial = next(self._serials) % SERIALS * SERIAL
        intent = self._ranges.encode(start, end) | serial | (ATOMIC if atomic else 0)
        slots: _Slots = {}
        try:
            waits, age = self._waits(start), 0
            while not self._take_slots(self._tables(indexes), slots):
                next(waits)
                self._scan(indexes, 0, {})  # which drops a lost lender that keeps the slots
            while found := self._scan(indexes, intent, slots, store=True):
                if self._outwait(indexes, intent, slots, found, waits):
                    break
                if age < MAX_AGE:
                    intent, age = intent + AGE, age + 1
            result = work()
            self._finish(indexes, slots)
            return result
        finally:
            # What is left is not known to be clear, and its lender may be silent.
            for table, slot in slots.items():
                in_background(self._abandon, table, slot, intent)

    def confirm(
        self, indexes: Sequence[int], start: int, end: int, sources: Mapping[int, Replica]
    ) -> bool:
        wanted, stripes = self._ranges.encode(start, end), self.client.stripes
        notices, waits, compare_at = self._notices, self._waits(start), _COMPARE_AFTER
        pending: _Found | None = None
        while (found := self._scan_for_read(indexes, wanted, sources)) is not None:
            is_dropped = any(source not in stripes[i].copies for i, source in sources.items())
            # A notice may follow a resync, which changes the second copy.
            if is_dropped or notices != self._notices:
                break
            if not (pending := found if pending is None else _still(pending, found)):
                return True
            if (waited := next(waits)) > compare_at:
                compare_at = 2 * waited
                if self._are_alike(indexes, start, end, pending.values()):
                    return True
        return False

    def has_other_writers(self) -> bool:
        """Whether another handle could have written, before this one last had its turn."""
        return any(table.used > HEADER + SLOTS for table in list(self.client.tables.values()))

    def announce_evictions(self, window: object, indexes: Sequence[int]) -> None:
        """Called before a window that evicts stores can reach these stripes' copies."""
        intent = self._ranges.encode(0, self.client.record.size) | STANDING
        tables = self._tables(indexes)
        with self._standing_lock:
            self._evicting.add(window)
            self._standing.update(tables)
        self._store(indexes, [(table, table.standing, intent) for table in tables])

    def end_evictions(self, window: object) -> None:
        """Where this fails, the lenders settle the whole region once the handle has closed."""
        with self._standing_lock, suppress(Error):
            self._evicting.discard(window)
            if not self._evicting:
                tables, self._standing = self._standing, set()
                execute([_swap(t, t.standing, 0) for t in tables], max_silence=MAX_SILENCE)

    def _tables(self, indexes: Sequence[int]) -> list[AttachedTable]:
        found: dict[str, AttachedTable] = {}
        tables = self.client.tables
        for index in indexes:
            with suppress(KeyError):
                found |= {p.lender: tables[p.lender] for p in self.client.stripes[index].copies}
        return list(found.values())

    def _take_slots(self, tables: list[AttachedTable], slots: _Slots) -> bool:
        with self._lock:
            if not all(table.free for table in tables):
                return False
            for table in tables:
                slots[table] = table.free.pop()
            return True

    def _outwait(
        self,
        indexes: Sequence[int],
        intent: int,
        slots: _Slots,
        found: _Found,
        waits: Iterator[float],
    ) -> bool:
        """True once it has its turn. False if it has given way, and those ahead have finished."""
        while found and max(found.values()) < intent:
            next(waits)
            found = self._scan(indexes, intent, slots)
        if not found:
            return True
        self._store(indexes, [(t, slots[t], 0) for t in self._tables(indexes) if t in slots])
        ahead = {place: other for place, other in found.items() if other >= intent}
        while ahead:
            next(waits)
            ahead = _still(ahead, self._scan(indexes, intent, slots))
        return False

    def _finish(self, indexes: Sequence[int], slots: _Slots) -> None:
        """Clear the intent. If a copy is gone, first have its readers look in the directory."""
        client = self.client
        stripes = (client.stripes[index] for index in indexes)
        alone = [(s, c) for s in stripes if len(c := s.copies) == 1 and s.announced is not c]
        told = {client.tables.get(replica.lender) for _, copies in alone for replica in copies}
        stores = [(table, NOTICE, secrets.randbits(64)) for table in told if table]
        tables = [table for table in self._tables(indexes) if table in slots]
        failed = self._store(indexes, stores + [(table, slots[table], 0) for table in tables])
        for stripe, copies in alone:
            stripe.announced = copies
        with self._lock:
            self.writes += 1
            for table in tables:
                if table not in failed:
                    table.free.append(slots.pop(table))

    def _abandon(self, table: AttachedTable, slot: int, intent: int) -> None:
        """Leave an intent to its lender, and have the slot back once that has settled it."""
        with suppress(Error):
            _insist(lambda: table.remote.atomic("swap", 8 * slot, intent | ABANDONED))
            while _insist(lambda: table.remote.atomic("or", 8 * slot, 0)):
                time.sleep(_LONGEST_SLEEP)
        table.free.append(slot)

    def _store(
        self, indexes: Sequence[int], stores: list[tuple[AttachedTable, int, int]]
    ) -> Collection[AttachedTable]:
        """Set words of tables. Returns those that have failed, whose copies it has dropped."""
        steps = [_swap(*each) for each in stores]
        if failures := execute(steps, max_silence=self.client.patience.seconds):
            return self._fail_over(indexes, [table for table, _, _ in stores], failures)
        return ()

    def _scan(
        self, indexes: Sequence[int], intent: int, slots: _Slots, *, store: bool = False
    ) -> _Found:
        """The intents that are in the way of this one, which with `store` goes in first."""
        while True:
            tables = self._tables(indexes)
            stored = [table for table in tables if table in slots] if store else []
            steps = [_swap(table, slots[table], intent) for table in stored]
            found, failures = self._read(tables, steps, intent, slots, self.client.patience.seconds)
            if failures:
                self._fail_over(indexes, stored + tables, failures)
            elif found is not None:
                return found

    def _scan_for_read(
        self, indexes: Sequence[int], wanted: int, sources: Mapping[int, Replica]
    ) -> _Found | None:
        """As `_scan`, but the directory stands in for a silent lender that the read did not need.

        None means that the read should go to another copy.
        """
        client = self.client
        while True:
            tables = self._tables(indexes)
            answering = [table for table in tables if table.lender not in client.health.silent]
            if len(answering) < len(tables):
                heard = {table.lender for table in answering}
                if any(
                    heard.isdisjoint(p.lender for p in client.stripes[i].copies) for i in indexes
                ):
                    break
                if not heard.issuperset(source.lender for source in sources.values()):
                    return None
            found, failures = self._read(answering, [], wanted, {}, MAX_SILENCE)
            if not all(isinstance(failure.error, Timeout) for failure in failures):
                break
            for failure in failures:
                client.health.note_silence(client.lenders[answering[failure.step].lender])
            if found is not None:
                try:
                    if len(answering) < len(tables):
                        client.follow_drops(indexes)
                except StoreError:
                    break
                return found
        return self._scan(indexes, wanted, {})

    def _read(
        self,
        tables: list[AttachedTable],
        steps: list[_Step],
        intent: int,
        own: _Slots,
        max_silence: float,
    ) -> tuple[_Found | None, list[Failure]]:
        """Read the tables after `steps`. With None, they must be read again."""
        buffers = [bytearray(8 * table.used) for table in tables]
        for table, buffer in zip(tables, buffers, strict=True):
            steps.append((plan_of(opcodes.READ, ((0, buffer),)), table.imports))
        if failures := execute(steps, max_silence=max_silence):
            return None, failures
        found: _Found = {}
        for table, buffer in zip(tables, buffers, strict=True):
            words = memoryview(buffer).cast("Q")
            if words[USED] > len(words):
                table.used = words[USED]
                return None, []
            if words[NOTICE] != table.notice:
                self.client.follow_drops()
                self._notices += 1
                table.notice = words[NOTICE]
                return None, []
            words[NOTICE] = words[USED] = words[own.get(table, USED)] = 0
            if buffer.count(0) != len(buffer):
                others = enumerate(words.tolist())
                found |= {(table, n): w for n, w in others if w and conflicts(intent, w)}
        return found, []

    def _fail_over(
        self, indexes: Sequence[int], tables: list[AttachedTable], failures: list[Failure]
    ) -> set[AttachedTable]:
        """`tables` has that of each step."""
        errors = {tables[failure.step].lender: failure.error for failure in failures}
        for error in errors.values():
            if not isinstance(error, PeerLost | AccessDenied):
                raise error
        for index in indexes:
            copies = self.client.stripes[index].copies
            if failed := {p: errors[p.lender] for p in copies if p.lender in errors}:
                self.client.fail_over(index, failed, copies.keys() - failed.keys())
        return {tables[failure.step] for failure in failures}

    def _are_alike(
        self, indexes: Sequence[int], start: int, end: int, intents: Collection[int]
    ) -> bool:
        """Whether both copies have the same there, so that a stopped writer is no obstacle."""
        client = self.client
        # The lender may still be reading from a copy that has been dropped.
        if max(intents) & ABANDONED and any(len(client.stripes[i].copies) == 1 for i in indexes):
            return False
        starts, ends = zip(*map(self._ranges.decode, intents), strict=True)
        start, end = max(start, min(starts)), min(end, max(ends))
        return all(_batch.are_alike(client, index, start, end) for index in indexes)

    def _waits(self, offset: int) -> Iterator[float]:
        """Each step sleeps, and gives the seconds so far."""
        client, stopwatch = self.client, Stopwatch()
        limit = min(max(client.rpc.timeout, 2 * client.holder.lease), client.patience.seconds)
        while (waited := stopwatch.read()) < limit:
            time.sleep(min(max(waited / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP))
            client.check()
            yield waited
        raise Timeout(
            f"region {client.record.label!r}: another write near offset {offset:,} has been "
            f"unfinished for {limit:g} s; resume or end its process, or the lender that is stopped"
        )


def _swap(table: AttachedTable, slot: int, word: int) -> _Step:
    """An atomic, so that no later read of the table can pass it."""
    row = bytearray(_SWAP_ROW.pack(word))
    return Plan.of_rows(Opcode.SWAP, _WORD.pack(8 * slot), row), table.imports


def _still(before: _Found, now: _Found) -> _Found:
    """Those of `now` that are the same writes as `before`."""
    return {at: w for at, w in now.items() if before.get(at, 0) | ABANDONED == w | ABANDONED}


def _insist(request: Callable[[], int]) -> int:
    """Repeat it until its lender answers or has ended, since one that was given up may return."""
    while True:
        try:
            return request()
        except PeerLost as error:
            if error._has_ended:
                raise
        time.sleep(MAX_SILENCE)
