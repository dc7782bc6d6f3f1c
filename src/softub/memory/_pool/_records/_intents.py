"""The format of write intents, which say where a region's two copies may differ.

Each lender of a named region with two copies has a table of words for it. A handle puts an intent
in the tables of both lenders before it changes either copy, and clears it once both have the
change. So an intent keeps other writers off its range, tells a reader that what it has read may be
on one copy only, and outlives a writer that dies.
"""

from typing import Final

# The header has a word that changes when handles must read the directory, since a copy may have
# been dropped, and the number of words that have ever been in use.
NOTICE, USED, HEADER = 0, 1, 2
# A writing handle has a word for each write that it may have under way, after one for STANDING.
SLOTS: Final = 5

# Its writer can change nothing more, so the lenders make the second copy the same as the first.
ABANDONED: Final = 1 << 63
# Of two intents that conflict, the lesser word gives way. Each time, its age goes up.
AGE, MAX_AGE = 1 << 59, 15
# It tells one write from the next.
SERIAL, SERIALS = 1 << 50, 1 << 9
# Atomics keep the copies alike among themselves, so theirs do not conflict with each other.
ATOMIC: Final = 1 << 49
# A window may evict stores at any time. This holds nobody up unless it is abandoned.
STANDING: Final = 1 << 48
_BITS = 24
_MASK = (1 << _BITS) - 1
# A lender's own, which covers any region, and to which every writer gives way.
FOREMOST: Final = MAX_AGE * AGE | (SERIALS - 1) * SERIAL | _MASK


class Ranges:
    """The low bits of an intent: a range of a region, rounded out to units that fit."""

    def __init__(self, size: int) -> None:
        self._shift = max(size.bit_length() + 1 - _BITS, 0)

    def encode(self, start: int, end: int) -> int:
        return start >> self._shift << _BITS | -(-end >> self._shift)

    def decode(self, intent: int) -> tuple[int, int]:
        return (intent >> _BITS & _MASK) << self._shift, (intent & _MASK) << self._shift


def conflicts(intent: int, other: int) -> bool:
    """Whether `other` is in the way of `intent`, which for a read is only a range."""
    if not other & ABANDONED and (other & STANDING or other & intent & ATOMIC):
        return False
    return intent >> _BITS & _MASK < other & _MASK and other >> _BITS & _MASK < intent & _MASK
