"""A barrier in remote memory.

Each member has a word, which counts its arrivals. A death freezes that count, so all who remain
agree on the first round that the member missed.
"""

import operator
import os
import secrets
import struct
from contextlib import suppress
from typing import Self

from softub._base import Closed, Error, LimitReached, LockLost, MemberLost, Timeout, headers, public
from softub._core import HEADER, Hold, Holder, Memory, Table, Wait, checked_range

_MAX_PARTIES = 4096
_JOINED, _DEAD, _LEFT = 1 << 12, 1 << 13, 1 << 14
_GONE = _DEAD | _LEFT
_ARRIVAL = 1 << 16
# In the header: a random number, which with a rank added is that member's hold.
_FIRST_HOLD = 16


@public("softub.memory")
class Barrier:
    """One member's handle on a reusable barrier, in `size_for(parties)` zeroed bytes.

    Making it joins, as `rank` or as the lowest that is free. A member that dies, or is stopped or
    cut off for `lease` seconds, is out for good, and the others go on without it.
    """

    def __init__(
        self,
        memory: Memory,
        offset: int = 0,
        *,
        parties: int,
        rank: int | None = None,
        lease: float | None = None,
    ) -> None:
        size = self.size_for(parties)
        self._parties = operator.index(parties)
        ranks = range(parties) if rank is None else [self._checked(rank)]
        self._table = table = Table("Barrier", memory, offset, size, lease, parties)
        drawn = secrets.randbits(63) + 1
        self._first_hold = table.swap(_FIRST_HOLD, 0, drawn) or drawn
        words = self._words()
        free = (n for n in ranks if not words[n] and not table.swap(_position(n), 0, _JOINED))
        if (taken := next(free, None)) is None:
            what = f"all {parties} ranks have" if rank is None else f"rank {rank} has"
            raise LimitReached(
                f"cannot join {table.name}: {what} been taken, and a rank is never given again; "
                "make a new barrier in zeroed memory"
            )
        self._rank = taken
        self._word = _JOINED
        self._round = 0
        self._pid: int | None = os.getpid()
        self._heartbeat = table.heartbeat(_position(taken), _JOINED, _GONE)
        self._hold = Hold(table.device._native, self._first_hold + taken)
        table.homes.enrol(self._hold)

    @staticmethod
    def size_for(parties: int) -> int:
        """The bytes that a barrier for `parties` takes."""
        return _position(checked_range("parties", parties, 1, _MAX_PARTIES))

    @property
    def rank(self) -> int:
        return self._rank

    def arrive(self) -> None:
        """Count as having come to this round, without waiting. `wait` then ends the round."""
        self._check_open()
        if self._word // _ARRIVAL > self._round:
            return
        self._table.homes.enrol(self._hold)  # its memory may have moved
        position, arrived = _position(self._rank), self._word + _ARRIVAL
        # The second finds an arrival that took effect in a call that then failed.
        if not any(self._table.change(position, word, arrived) for word in (self._word, arrived)):
            raise self._loss()
        self._word = arrived

    def wait(self, timeout: Wait = ...) -> int:
        """Arrive, wait for the rest, and return the round's number, from 0.

        In the first round that a dead member misses, the others all get MemberLost in place of
        its number; that round is over all the same. After Timeout, it is not.
        """
        table, number = self._table, self._round
        seconds = table.seconds(timeout)
        late: list[int] = []
        dead: list[int] = []

        def look() -> int:
            words = self._words()
            if words[self._rank] & _GONE:
                raise self._loss()
            absent = [n for n, word in enumerate(words) if word // _ARRIVAL <= number]
            late[:] = [n for n in absent if not words[n] & _GONE]
            dead[:] = [n for n in absent if words[n] & _DEAD and words[n] // _ARRIVAL == number]
            for n in late:
                if words[n] and self._is_dead(n, words[n], len(late)):
                    table.swap(_position(n), words[n], words[n] | _DEAD)
            return len(late)

        with table.limited(timeout):
            self.arrive()
            has_ended = table.poll(look, seconds)
        if not has_ended:
            raise Timeout(
                f"waited {seconds:g} s in round {number} of {table.name}: {_named(late)} did not "
                "come; wait again, or drop() a rank that will never join"
            )
        self._round += 1
        if dead:
            error = MemberLost(
                f"round {number} of {table.name} ended without {_named(dead)}, taken for dead; "
                "later rounds go on among the rest"
            )
            error.ranks = tuple(dead)
            raise error
        return number

    def drop(self, rank: int) -> None:
        """Mark `rank` as dead now. A rank that has not joined is never evicted otherwise."""
        self._check_open()
        self._mark(self._checked(rank), _DEAD)

    def close(self) -> None:
        """Leave. Later rounds go on without this member, and with no error."""
        self._leave(_LEFT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # The others must not take a member that failed for one that has done its part.
        with self._table.cleaning_up(error):
            self._leave(_LEFT if kind is None else _DEAD)

    def _leave(self, how: int) -> None:
        if self._pid != os.getpid():
            return
        self._pid = None
        self._heartbeat.stop()
        # A Home that is itself a member may have left first.
        with suppress(Error):
            self._mark(self._rank, how)
        self._hold.end()

    def _is_dead(self, rank: int, word: int, crowd: int) -> bool:
        table, position = self._table, _position(rank)
        if table.silence(position, word, table.lease) >= table.lease:
            return True
        return (
            table.is_time_to_ask(position, crowd)
            and table.homes.judge(Holder(0, self._first_hold + rank)) != headers.HoldAnswer.NO_NEWS
        )

    def _mark(self, rank: int, how: int) -> None:
        seen = 0
        while not seen & _GONE:
            expected, seen = seen, self._table.swap(_position(rank), seen, seen | how)
            if seen == expected:
                return

    def _words(self) -> tuple[int, ...]:
        return struct.unpack(f"<{self._parties}Q", self._table.read(8 * self._parties, HEADER))

    def _checked(self, rank: int) -> int:
        if not 0 <= operator.index(rank) < self._parties:
            raise ValueError(f"rank must be from 0 to {self._parties - 1}, got {rank}")
        return operator.index(rank)

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise Closed("the barrier is closed, or was inherited through fork()")

    def _loss(self) -> LockLost:
        return LockLost(
            f"rank {self._rank} has lost its place in {self._table.name}: it was dropped, or was "
            f"stopped or cut off for {self._table.lease:g} s. The rest have gone on without it"
        )

    def __repr__(self) -> str:
        return f"<rank {self._rank} of {self._table.name}>"


def _position(rank: int) -> int:
    return HEADER + 8 * rank


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}"
