"""Atomics on two copies, each of which takes effect exactly once or raises.

One runs on the first copy. Two borrowers' atomics may reach the second in another order, so that is
given the first's value and not the operation. It follows that another holder may carry this one's
effect across, and an atomic that loses the first copy halfway cannot simply be repeated.
"""

from collections.abc import Callable
from contextlib import suppress

from softub._base import AccessDenied, Error, PeerLost
from softub._coord import StoreError
from softub._core import RemoteSegment
from softub.memory._pool._hold import Hold
from softub.memory._pool._state import Piece

# Past this many, others are changing the word too, and the last of them will finish the job.
_ROUNDS = 4


class _CopyFailed(Exception):
    pass


def run(
    hold: Hold, index: int, offset: int, width: int, apply: Callable[[RemoteSegment], int]
) -> int:
    """A region with no name has no other holder, provided that its atomics take turns."""
    while True:
        with hold.using([index]):
            hold.check()
            if (old := _Attempt(hold, index, offset, width).make(apply)) is not None:
                return old


class _Attempt:
    def __init__(self, hold: Hold, index: int, offset: int, width: int) -> None:
        self._hold = hold
        self._index = index
        self._offset = offset
        self._width = width
        self._copies = hold.stripes[index].copies
        self._failed: dict[Piece, Error] = {}
        # Whether another holder may pass its effect on, and its result once that is safe.
        self._exposed = False
        self._result: int | None = None

    def make(self, apply: Callable[[RemoteSegment], int]) -> int | None:
        """None means that a copy has been given up, and that the other is untouched."""
        first, *others = self._copies
        with suppress(_CopyFailed):
            return self._on_both(first, others[0], apply) if others else self._on(first, apply)
        # A copy is given up only for one that answers.
        for piece in self._copies.keys() - self._failed.keys():
            with suppress(_CopyFailed):
                self._load(piece)
        self._hold.give_up(self._index, self._failed, self._copies.keys() - self._failed.keys())
        if self._result is None and self._exposed:
            offset = self._hold.stripes[self._index].offset + self._offset
            raise PeerLost(
                f"atomic at offset {offset:,} in region {self._hold.record.label!r}: a lender was "
                "lost while it ran, so it took effect once or not at all. The region goes on with "
                "its other copy; read the word to see which"
            )
        return self._result

    def _on_both(self, first: Piece, second: Piece, apply: Callable[[RemoteSegment], int]) -> int:
        shared = self._hold.record.name is not None
        if shared:
            self._load(first)  # so that a loss from before the call leaves no doubt
            self._exposed = True
        old = fresh = self._on(first, apply)
        try:
            for _ in range(_ROUNDS):
                stale = self._load(second)
                if shared and stale != fresh:
                    self._check_listed(first)
                if (fresh := self._load(first)) == stale:
                    break
                if self._swap(second, stale, fresh):
                    # The next round is for a word that others have changed and changed back.
                    self._result = old
        finally:
            if second in self._failed:
                self._result = old
        return old

    def _check_listed(self, first: Piece) -> None:
        """If another holder has struck it and gone on, its value would undo that one's atomics."""
        with suppress(StoreError):  # then nothing has been struck lately
            listed = self._hold.listed(self._hold.directory.read()).stripes[self._index].copies
            if first not in listed:
                self._failed[first] = PeerLost("another borrower got no answer from it")
                raise _CopyFailed

    def _load(self, piece: Piece) -> int:
        return self._on(piece, lambda copy: copy.atomic("or", self._offset, 0, width=self._width))

    def _swap(self, piece: Piece, expected: int, desired: int) -> bool:
        def swap(copy: RemoteSegment) -> int:
            at, width = self._offset, self._width
            return copy.atomic("compare_swap", at, desired, expected=expected, width=width)

        return self._on(piece, swap) == expected

    def _on(self, piece: Piece, work: Callable[[RemoteSegment], int]) -> int:
        try:
            return work(self._copies[piece])
        except (PeerLost, AccessDenied) as error:
            self._failed[piece] = error
            raise _CopyFailed from None
