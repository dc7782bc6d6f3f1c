"""Atomics on two copies, each of which takes effect exactly once or raises.

An atomic runs on the first copy. Two borrowers' atomics may reach the second in another order, so
the second gets the first's value and not the operation. Another client may therefore replicate this
one's effect, and an atomic that loses the first copy halfway cannot simply be repeated.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from softub._base import AccessDenied, Error, PeerLost
from softub._coord import StoreError
from softub._core import Atomic, Plan, RemoteSegment, encode_atomic, execute
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._records._state import Replica

# Past this many, others are changing the word too, and the last of them will finish the job.
_ROUNDS = 4


class _CopyFailed(Exception):
    pass


def on_copy(
    client: RegionClient,
    op: Atomic,
    offset: int,
    value: int,
    expected: int | None,
    width: int,
    copy: RemoteSegment,
) -> int:
    """Only a plan can stop waiting for a lender without giving it up."""
    if (limit := client.patience.seconds) == math.inf:
        return copy.atomic(op, offset, value, expected=expected, width=width)
    opcode, operands, _, function = encode_atomic(op, 0, offset, value, expected, width)
    # The plan leaves the old value at the end.
    row = bytearray(operands) + bytes(width)
    plan = Plan.of_rows(opcode, offset.to_bytes(8, "little"), row, function)
    if failures := execute([(plan, {0: copy})], max_silence=limit):
        raise failures.pop().error
    return int.from_bytes(row[-width:], "little")


def run(
    client: RegionClient, index: int, offset: int, width: int, apply: Callable[[RemoteSegment], int]
) -> int:
    """In its turn. A region with no name has no other client, and gives each atomic its own."""
    while True:
        client.check()
        if (old := _Attempt(client, index, offset, width).make(apply)) is not None:
            return old


class _Attempt:
    def __init__(self, client: RegionClient, index: int, offset: int, width: int) -> None:
        self._client = client
        self._index = index
        self._offset = offset
        self._width = width
        self._copies = client.stripes[index].copies
        self._failed: dict[Replica, Error] = {}
        # Whether another client may have replicated its effect, and its result once that is safe.
        self._exposed = False
        self._result: int | None = None

    def make(self, apply: Callable[[RemoteSegment], int]) -> int | None:
        """None means that a copy has been dropped and the other is untouched, so try again."""
        first, *others = self._copies
        with suppress(_CopyFailed):
            return self._on_both(first, others[0], apply) if others else self._on(first, apply)
        # A copy is dropped only if another one answers.
        for replica in self._copies.keys() - self._failed.keys():
            with suppress(_CopyFailed):
                self._load(replica)
        self._client.fail_over(self._index, self._failed, self._copies.keys() - self._failed.keys())
        if self._result is None and self._exposed:
            offset = self._client.stripes[self._index].offset + self._offset
            raise PeerLost(
                f"atomic at offset {offset:,} in region {self._client.record.label!r}: a lender "
                "was lost while it ran, so it took effect once or not at all. The region goes on "
                "with its other copy; read the word to see which"
            )
        return self._result

    def _on_both(
        self, first: Replica, second: Replica, apply: Callable[[RemoteSegment], int]
    ) -> int:
        shared = self._client.record.name is not None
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

    def _check_listed(self, first: Replica) -> None:
        """If another client has dropped this copy, its stale value would undo later atomics."""
        with suppress(StoreError):  # then no copy has been dropped lately
            listed = self._client.listed(self._client.read_directory()).stripes[self._index].copies
            if first not in listed:
                self._failed[first] = PeerLost("another borrower got no answer from it")
                raise _CopyFailed

    def _load(self, replica: Replica) -> int:
        return self._atomic(replica, "or", 0, None)

    def _swap(self, replica: Replica, expected: int, desired: int) -> bool:
        return self._atomic(replica, "compare_swap", desired, expected) == expected

    def _atomic(self, replica: Replica, op: Atomic, value: int, expected: int | None) -> int:
        work = partial(on_copy, self._client, op, self._offset, value, expected, self._width)
        return self._on(replica, work)

    def _on(self, replica: Replica, work: Callable[[RemoteSegment], int]) -> int:
        try:
            return work(self._copies[replica])
        except (PeerLost, AccessDenied) as error:
            self._failed[replica] = error
            raise _CopyFailed from None
