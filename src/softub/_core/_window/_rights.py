"""Which right this node has to each byte of a window."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

Right = Literal["none", "read", "write"]


@dataclass(frozen=True, eq=False)
class OwnedRange:
    """One `own` block."""

    start: int
    end: int
    right: Right


class Change(NamedTuple):
    offset: int
    nbytes: int
    old: Right
    new: Right


class Rights:
    """A byte has the right of the latest claim on it that has not ended, or none.

    That is "the earlier right returns" for nested blocks, and still makes sense for the blocks of
    several threads, which end in any order.
    """

    def __init__(self) -> None:
        # Changed in place and read through copies, since the collector may end a claim at any time.
        self._claims: list[OwnedRange] = []

    def begin(self, claim: OwnedRange) -> list[Change]:
        before = self._claims.copy()
        self._claims.append(claim)
        return _changes(before, [*before, claim], claim)

    def end(self, claim: OwnedRange) -> list[Change]:
        """Nothing, if it has ended or never began."""
        before = self._claims.copy()
        try:
            self._claims.remove(claim)
        except ValueError:
            return []
        return _changes(before, [other for other in before if other is not claim], claim)

    def owned(self, start: int, end: int) -> list[tuple[int, int, bool]]:
        """The offset and size of each part that has a right, and whether that is to write."""
        claims = self._claims.copy()
        parts = [(a, b - a, _right_at(claims, a)) for a, b in _cut(claims, start, end)]
        return [(a, size, right == "write") for a, size, right in parts if right != "none"]


def _changes(before: list[OwnedRange], after: list[OwnedRange], about: OwnedRange) -> list[Change]:
    return [
        Change(a, b - a, _right_at(before, a), _right_at(after, a))
        for a, b in _cut(after, about.start, about.end)
    ]


def _cut(claims: list[OwnedRange], start: int, end: int) -> list[tuple[int, int]]:
    edges = {edge for claim in claims for edge in (claim.start, claim.end) if start < edge < end}
    return list(pairwise(sorted({start, end, *edges})))


def _right_at(claims: list[OwnedRange], at: int) -> Right:
    return next((c.right for c in reversed(claims) if c.start <= at < c.end), "none")
