"""A queue of claims to ranges, in remote memory. A Lock is one whose claims all overlap.

It is Lamport's bakery with an atomic ticket. A claim takes a free slot for each of its ranges,
marked as choosing; draws one ticket; and puts that in its slots. It then waits for the slots that
conflict and have an earlier ticket, and for those that were choosing and so may yet get one.
Tickets are a total order, so nobody starves and no cycle of waits can form.

Each slot's owner is named in a record, and the records run backward from the queue's end. A writer
is evicted in three steps, which any waiter can finish: its word is marked, the Homes fence its
device, and its word becomes that of a dead writer.
"""

import hashlib
import secrets
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple

from softub._core import _native
from softub._core._window._holds import Answer, Holder
from softub._core._window._table import BEATS, HEADER, Heartbeat, Memory, Table

# A slot's word: its ticket above these flags and the heartbeat. It is 0 while the slot is free.
HELD: Final = 1 << 12
# Left by a writer that died, until a later writer has held all of its range. With any of the
# heartbeat's bits, the writer has lost its claim but is yet to be fenced.
DEAD: Final = 1 << 13
WRITE: Final = 1 << 14
# The range is everything, whatever the rest of the slot says.
WHOLE: Final = 1 << 15
_TICKET_SHIFT = 16
# Set until the slot has a ticket. The ticket's other bits are random meanwhile, and the heartbeat's
# say how many times to double `_CHOOSING_TIME`.
CHOOSING: Final = 1 << 63
_OWNER = (1 << 64) - (1 << _TICKET_SHIFT) | DEAD

# In the header: the last ticket drawn, and how many slots have ever been used.
_TICKETS, _USED = 16, 24
# The word, the range's start and end, and their checksum.
_RANGED_SLOT = struct.Struct("<4Q")
# The two halves of the owner's EID, its hold, and a checksum of those and the ticket.
_RECORD = struct.Struct("<2Q2I")
# An owner that is still choosing has no record. Nor has it a place to lose, so it is passed over
# soon. Its slot is marked DEAD and not freed, since it may yet write a record there.
_CHOOSING_TIME, _MAX_DOUBLINGS = 0.25, 16


class Range(NamedTuple):
    start: int
    end: int
    write: bool


class Entry(NamedTuple):
    """A slot that is in use, as it was read."""

    position: int
    word: int
    start: int
    end: int

    @property
    def ticket(self) -> int:
        return self.word >> _TICKET_SHIFT

    @property
    def is_dead(self) -> bool:
        return bool(self.word & DEAD and not self.word & BEATS)

    @property
    def is_dead_writer(self) -> bool:
        return self.is_dead and not self.word & CHOOSING

    def conflicts(self, ranges: Iterable[Range]) -> bool:
        return any(
            (each.write or self.word & WRITE) and each.start < self.end and self.start < each.end
            for each in ranges
        )


@dataclass
class Slot:
    """A slot that this process has taken."""

    position: int
    word: int
    # One for all of a claim's slots.
    hold: _native.Hold
    heartbeat: "Heartbeat | None" = None


class ClaimQueue:
    def __init__(
        self, kind: str, memory: Memory, offset: int, size: int, lease: float | None, span: int
    ) -> None:
        """Its ranges lie within `span`. With a span of 1, a slot is only its word."""
        self.table = Table(kind, memory, offset, size, lease)
        self.span = span
        self._stride = 8 if span == 1 else _RANGED_SLOT.size
        self._size = size
        self.capacity = (size - HEADER) // (self._stride + _RECORD.size)
        self._used = 0
        self._likely_free: int | None = None
        self._doublings = 0

    def join(self, ranges: Sequence[Range], slots: list[Slot]) -> int | None:
        """Fill `slots` and return their ticket. After None or an error, `leave` with them."""
        table, device = self.table, self.table.device._native
        drawn = secrets.randbits(47)
        choosing = CHOOSING | drawn << _TICKET_SHIFT | self._doublings
        hold = _native.Hold(device, drawn % 2**32)
        for _ in ranges:
            if (position := self._take(choosing)) is None:
                return None
            slots.append(Slot(position, choosing, hold))
        ticket = table.add(_TICKETS, 1) + 1
        record = _record(ticket, Holder(device.eid, hold.number))
        for slot, (start, end, write) in zip(slots, ranges, strict=True):
            word = ticket << _TICKET_SHIFT | (WRITE if write else 0)
            if (start, end) == (0, self.span):
                word |= WHOLE
            else:
                fields = struct.pack("<3Q", start, end, _checksum(ticket, start, end))
                table.write(fields, slot.position + 8)
            if at := self._record_of(slot.position):
                table.write(record, at)
            if table.swap(slot.position, choosing, word) != choosing:
                self._doublings = min(self._doublings + 1, _MAX_DOUBLINGS)
                return None
            slot.word = word
            slot.heartbeat = table.heartbeat(slot.position, word, _OWNER)
        self._doublings = max(self._doublings - 1, 0)
        return ticket

    def hold(self, slots: list[Slot]) -> bool:
        """Mark them as held, which also renews them. False if one has been evicted."""
        for slot in slots:
            if not self._change(slot, slot.word | HELD):
                return False
            slot.word |= HELD
        return True

    def is_intact(self, slots: Sequence[Slot]) -> bool:
        """Whether none has been evicted. It changes nothing, so any thread may ask."""
        found = (int.from_bytes(self.table.read(8, slot.position), "little") for slot in slots)
        return not any((word ^ s.word) & _OWNER for word, s in zip(found, slots, strict=True))

    def leave(self, slots: list[Slot], *, died: bool = False) -> bool:
        """Free the slots, and empty the list. False if one had been evicted."""
        leaving, slots[:] = slots[:], []
        try:
            lost = [s for s in leaving if not self._change(s, _after_death(s.word) if died else 0)]
            if any(_may_have_written(slot.word) for slot in lost):
                self.table.homes.acknowledge(lost[0].hold)
        finally:
            self.abandon(leaving)
        return not lost

    def abandon(self, slots: list[Slot]) -> None:
        """Empty the list without a word to the Home, which then takes their owner for dead."""
        while slots:
            slot = slots.pop()
            slot.hold.end()
            if slot.heartbeat:
                slot.heartbeat.stop()

    def scan(self) -> list[Entry]:
        while True:
            count = self._used
            data = self.table.read(8 + count * self._stride, _USED)
            used = min(int.from_bytes(data[:8], "little"), (self._size - HEADER) // self._stride)
            if used <= count:
                break
            self._used = used
        positions = range(HEADER, HEADER + count * self._stride, self._stride)
        if self.span == 1:
            words = zip(positions, struct.unpack_from(f"<{count}Q", data, 8), strict=True)
            return [Entry(position, word, 0, 1) for position, word in words if word]
        entries = []
        rows = zip(positions, _RANGED_SLOT.iter_unpack(data[8:]), strict=True)
        for position, (word, start, end, checksum) in rows:
            if not word:
                continue
            # A range may be read while it changes, or be overwritten late by a slot's last user.
            # Taking it for everything is always safe.
            valid = not word & WHOLE and checksum == _checksum(word >> _TICKET_SHIFT, start, end)
            entries.append(Entry(position, word, *((start, end) if valid else (0, self.span))))
        return entries

    def evict_the_dead(self, entries: Collection[Entry]) -> None:
        """Call it after each scan. It also evicts those that have been silent for a lease."""
        table = self.table
        claims: dict[int, dict[Entry, float]] = defaultdict(dict)
        for entry in entries:
            if not entry.word & CHOOSING:
                claims[entry.ticket][entry] = table.silence(entry.position, entry.word, table.lease)
                continue
            limit = min(_CHOOSING_TIME * 2 ** min(entry.word & BEATS, _MAX_DOUBLINGS), table.lease)
            if table.silence(entry.position, entry.word, limit) >= limit:
                table.swap(entry.position, entry.word, _passed_over(entry.word))
        for silences in claims.values():
            if table.is_time_to_ask(next(iter(silences)).position, len(claims)):
                self._evict_if_dead(list(silences), min(silences.values()))

    def forget(self, dead: Entry) -> None:
        self.table.swap(dead.position, dead.word, 0)

    def _evict_if_dead(self, claim: list[Entry], silence: float) -> None:
        table = self.table
        holder = next(filter(None, map(self._holder_of, claim)), None)
        if holder is None:
            # A program of softub 0.1 leaves no record, so it can be neither asked nor fenced.
            answer = Answer.RELEASED if silence >= table.grace else Answer.NO_NEWS
        else:
            answer = table.homes.judge(holder)
        has_lost = silence >= table.lease or any(entry.word & DEAD for entry in claim)
        if answer == Answer.NO_NEWS and not (holder and has_lost and not table.homes.is_silent()):
            return
        for entry in claim:
            word = entry.word
            if holder and answer != Answer.RELEASED and _may_have_written(word):
                word |= DEAD | 1
                if table.swap(entry.position, entry.word, word) != entry.word:
                    return
                if not table.homes.bar(holder, has_exited=answer == Answer.EXITED):
                    return
            table.swap(entry.position, word, _after_death(word))

    def _holder_of(self, entry: Entry) -> Holder | None:
        if not (at := self._record_of(entry.position)):
            return None
        record = self.table.read(_RECORD.size, at)
        high, low, hold, _ = _RECORD.unpack(record)
        holder = Holder(high << 64 | low, hold)
        return holder if record == _record(entry.ticket, holder) else None

    def _record_of(self, position: int) -> int | None:
        """None if slots are in its place, since softub 0.1 made them up to the queue's end."""
        at = self._size - ((position - HEADER) // self._stride + 1) * _RECORD.size
        return at if at >= HEADER + self._used * self._stride else None

    def _change(self, slot: Slot, desired: int) -> bool:
        change = partial(self.table.change, slot.position, desired=desired)
        # A `hold` may have taken effect in a call that then timed out.
        other = _passed_over(slot.word) if slot.word & CHOOSING else slot.word | HELD
        return change(slot.word) or (other != slot.word and change(other))

    def _take(self, word: int) -> int | None:
        position = self._likely_free
        while position is None or self.table.swap(position, 0, word) != 0:
            entries = self.scan()
            used = self._used
            end = HEADER + used * self._stride
            taken = {entry.position for entry in entries}
            position = next((at for at in range(HEADER, end, self._stride) if at not in taken), end)
            if position < end:
                continue
            if used >= self.capacity:
                self._make_room(entries)
                return None
            # Before the slot is used, so that every later scan reaches it.
            self.table.swap(_USED, used, used + 1)
            self._used = max(self._used, used + 1)
        self._likely_free = position
        return position

    def _make_room(self, entries: list[Entry]) -> None:
        self.evict_the_dead([each for each in entries if not each.is_dead])
        for entry in entries:
            if entry.is_dead and entry.word & CHOOSING:
                self.forget(entry)
        dead = sorted((e for e in entries if e.is_dead_writer), key=lambda each: each.ticket)
        if len(dead) < 2:
            return
        # Widen the newest to the whole span before freeing the rest, so no death goes unreported.
        newest = dead.pop()
        if self.table.swap(newest.position, newest.word, newest.word | WHOLE) == newest.word:
            for entry in dead:
                self.forget(entry)


def _may_have_written(word: int) -> bool:
    return bool(word & HELD and word & WRITE)


def _passed_over(choosing: int) -> int:
    return choosing & ~BEATS | DEAD


def _after_death(word: int) -> int:
    """A slot's word after its owner dies. Only a writer that held it can leave partial work."""
    return word & ~BEATS | DEAD if _may_have_written(word) else 0


def _record(ticket: int, holder: Holder) -> bytes:
    fields = *divmod(holder.eid, 1 << 64), holder.hold
    return _RECORD.pack(*fields, _checksum(ticket, *fields) >> 32)


def _checksum(*words: int) -> int:
    digest = hashlib.blake2b(struct.pack(f"<{len(words)}Q", *words), digest_size=8).digest()
    return int.from_bytes(digest, "little")
