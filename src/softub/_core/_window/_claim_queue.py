"""A queue of claims to ranges, in remote memory. A Lock is one whose claims all overlap.

It is Lamport's bakery with an atomic ticket. A claim takes a free slot for each of its ranges,
marked as choosing; draws one ticket; and puts that in its slots. It then waits for the slots that
conflict and have an earlier ticket, and for those that were choosing and so may yet get one.
Tickets are a total order, so nobody starves and no cycle of waits can form.
"""

import hashlib
import secrets
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from softub._core._window._table import BEATS, HEADER, Heartbeat, Memory, Table

# A slot's word: its ticket above these flags and the heartbeat. It is 0 while the slot is free.
HELD: Final = 1 << 12
# Left by a writer that died, until a later writer has held all of its range.
DEAD: Final = 1 << 13
WRITE: Final = 1 << 14
# The range is everything, whatever the rest of the slot says.
WHOLE: Final = 1 << 15
_TICKET_SHIFT = 16
# Set until the slot has a ticket. The ticket's other bits are random meanwhile.
CHOOSING: Final = 1 << 63
_OWNER = (1 << 64) - (1 << _TICKET_SHIFT) | DEAD

# In the header: the last ticket drawn, and how many slots have ever been used.
_TICKETS, _USED = 16, 24
# The word, the range's start and end, and their checksum.
_RANGED_SLOT = struct.Struct("<4Q")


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
    heartbeat: "Heartbeat | None" = None


class ClaimQueue:
    def __init__(
        self, kind: str, memory: Memory, offset: int, size: int, lease: float | None, span: int
    ) -> None:
        """Its ranges lie within `span`. With a span of 1, a slot is only its word."""
        self.table = Table(kind, memory, offset, size, lease)
        self.span = span
        self._stride = 8 if span == 1 else _RANGED_SLOT.size
        self.capacity = (size - HEADER) // self._stride
        self._used = 0
        self._likely_free: int | None = None

    def join(self, ranges: Sequence[Range], slots: list[Slot]) -> int | None:
        """Fill `slots` and return their ticket. After None or an error, `leave` with them."""
        table = self.table
        choosing = CHOOSING | secrets.randbits(47) << _TICKET_SHIFT
        for _ in ranges:
            if (position := self._take(choosing)) is None:
                return None
            slots.append(Slot(position, choosing))
        ticket = table.memory.fetch_add(table.offset + _TICKETS, 1) + 1
        for slot, (start, end, write) in zip(slots, ranges, strict=True):
            word = ticket << _TICKET_SHIFT | (WRITE if write else 0)
            if (start, end) == (0, self.span):
                word |= WHOLE
            else:
                fields = struct.pack("<3Q", start, end, _checksum(ticket, start, end))
                table.memory.write(fields, table.offset + slot.position + 8)
            if table.swap(slot.position, choosing, word) != choosing:
                return None
            slot.word = word
            slot.heartbeat = table.heartbeat(slot.position, word, _OWNER)
        return ticket

    def hold(self, slots: list[Slot]) -> bool:
        """Mark them as held, which also renews them. False if one has been evicted."""
        for slot in slots:
            if not self.table.change(slot.position, slot.word, slot.word | HELD):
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
        # First, so that their leases expire if the Home cannot be told.
        for slot in leaving:
            if slot.heartbeat:
                slot.heartbeat.stop()
        kept = [
            self.table.change(slot.position, slot.word, _after_death(slot.word) if died else 0)
            for slot in leaving
        ]
        return all(kept)

    def scan(self) -> list[Entry]:
        while True:
            count = self._used
            data = self.table.read(8 + count * self._stride, _USED)
            used = min(int.from_bytes(data[:8], "little"), self.capacity)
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

    def evict_if_expired(self, entry: Entry) -> None:
        if self.table.has_expired(entry.position, entry.word):
            self.table.swap(entry.position, entry.word, _after_death(entry.word))

    def forget(self, dead: Entry) -> None:
        self.table.swap(dead.position, dead.word, 0)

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
            if used == self.capacity:
                self._make_room(entries)
                return None
            # Before the slot is used, so that every later scan reaches it.
            self.table.swap(_USED, used, used + 1)
            self._used = max(self._used, used + 1)
        self._likely_free = position
        return position

    def _make_room(self, entries: list[Entry]) -> None:
        for entry in entries:
            if not entry.word & DEAD:
                self.evict_if_expired(entry)
        dead = sorted((each for each in entries if each.word & DEAD), key=lambda each: each.ticket)
        if len(dead) < 2:
            return
        # Widen the newest to the whole span before freeing the rest, so no death goes unreported.
        newest = dead.pop()
        if self.table.swap(newest.position, newest.word, newest.word | WHOLE) == newest.word:
            for entry in dead:
                self.forget(entry)


def _after_death(word: int) -> int:
    """A slot's word after its owner dies. Only a writer that held it can leave partial work."""
    return word & ~BEATS | DEAD if word & HELD and word & WRITE else 0


def _checksum(ticket: int, start: int, end: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3Q", ticket, start, end), digest_size=8).digest()
    return int.from_bytes(digest, "little")
