"""The checker of a store's objects, by the rules of `checks`.

A call other than a "clear" has `keys`, and once it has returned as many `answers`. Those of a "put"
are the names of outcomes, and it has `values`. Those of a "get" are a value or None, and those of
a "look up" a size or None.
"""

from collections import defaultdict
from typing import NamedTuple

from .checks import violation
from .history import OK, Op

# A wait of 0.4 s for a silent lender and one of 1.2 s for its fence, with time to spare.
QUICK = 2.5


class Use(NamedTuple):
    """What one call did to one key."""

    op: Op
    value: object = None
    answer: object = None

    @property
    def erases(self):
        return self.op.kind in ("clear", "remove") or (self.op.kind == "put" and self.op.replace)


def _by_key(ops):
    uses = defaultdict(list)
    for op in ops:
        blank = [None] * len(keys := getattr(op, "keys", ()))
        columns = getattr(op, "values", blank), getattr(op, "answers", blank)
        for key, value, answer in zip(keys, *columns, strict=True):
            uses[key].append(Use(op, value, answer))
    clears = [Use(op) for op in ops if op.kind == "clear"]
    return ((key, its + clears) for key, its in uses.items())


def hits(ops):
    """A hit is of a put for that key, which no finished clear, remove or replace came after."""
    for key, uses in _by_key(ops):
        puts = [it for it in uses if it.op.kind == "put"]
        erased = [
            it.op
            for it in uses
            if it.erases and it.op.outcome == OK and (it.op.kind != "put" or it.answer == "STORED")
        ]
        for op, _, answer in uses:
            if op.kind not in ("get", "look up") or answer is None:
                continue
            alike = [it for it in puts if op.kind != "get" or it.value == answer]
            sources = [it for it in alike if it.op.start < op.end]
            taken = [it.op for it in sources if it.answer not in ("EXISTS", "FULL", "TOO_LARGE")]
            if not sources:
                yield violation("a hit is not bytes that were put for that key", key, op)
            elif not taken:
                yield violation("a hit is of a put that was refused", key, sources[-1].op, op)
            else:
                put = max(taken, key=lambda put: put.end)
                if after := [it for it in erased if put.end < it.start and it.end < op.start]:
                    kind = "replace" if after[0].kind == "put" else after[0].kind
                    yield violation(f"a hit is from before a {kind}", key, put, after[0], op)


def pins(ops):
    """A `patient` get finds what was pinned, unless as many lenders have ended as it has copies.

    A replace keeps a pin. A lender that is terminated hands its shards over, if the run `drains`.
    """
    faults = [op for op in ops if op.who == "conductor" or op.kind == "give up"]
    for key, uses in _by_key(ops):
        undoing = [it.op for it in uses if it.op.kind in ("clear", "remove", "unpin")]
        pinning = [op for op, _, answer in uses if _pins(op, answer)]
        for op, _, answer in uses:
            if getattr(op, "patient", False) and op.outcome == OK and answer is None:
                owed = (pin for pin in pinning if _is_owed(pin, op, undoing, faults))
                if pin := next(owed, None):
                    yield violation("a pinned object was lost", key, pin, op)


def _is_owed(pin, get, undoing, faults):
    def between(ops):
        return [op for op in ops if pin.start < op.end and op.start < get.end]

    if get.start < pin.end or between(undoing):
        return False
    kinds = [op.kind for op in between(faults) if "lender" in getattr(op, "role", "lender")]
    moves = kinds.count("terminate") if get.drains else 0
    ends = sum(kind in ("kill", "terminate", "give up") for kind in kinds) - moves
    # A put makes fewer copies if lenders are out of reach, and a drain may bring two together.
    has_all = pin.kind == "put" and not moves and all(pin.end < op.start for op in faults)
    return ends < (pin.copies if has_all else 1)


def _pins(op, answer):
    return (op.kind == "pin" and answer) or (op.kind == "put" and op.pin and answer == "STORED")


def waits(ops):
    """A call that should be quick tells how long it `waited` while its process could run."""
    for op in ops:
        if getattr(op, "waited", 0) > QUICK:
            yield violation("a call that should be quick waited", op)
