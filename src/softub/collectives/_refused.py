"""What ranks do together once a call has been refused. Every rank learns that, so all come here."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from softub.collectives import _wide
from softub.collectives._calls import Mismatch
from softub.collectives._planner import Call, Planner, Shape

# Runs a call, and returns False if it is an average that might overflow.
Attempt: TypeAlias = Callable[[Call], bool]

_LONGEST_TEXT = 4096


def mismatch(planner: Planner, attempt: Attempt, shape: Shape) -> Mismatch:
    """Ranks have only compared digests, so they now tell each other what they called."""
    size = planner.size
    fields = np.dtype([("text", f"S{_LONGEST_TEXT}"), ("splits", "<u8", (2, size))])
    mine, everyone = np.zeros(1, fields), np.zeros(size, fields)
    mine["text"] = shape.text.encode()
    if shape.splits:
        mine["splits"] = np.reshape(shape.splits, (2, size))
    attempt(planner.all_gather(everyone.view(np.uint8), mine.view(np.uint8)))

    calls = [(text.decode(errors="replace"), rank) for rank, text in enumerate(everyone["text"])]
    (low, low_rank), (high, high_rank) = min(calls), max(calls)
    if low != high:
        return Mismatch(
            f"rank {low_rank} called {low}, but rank {high_rank} called {high}; "
            "all ranks must make the same calls in the same order"
        )
    expected, sent = everyone["splits"][:, 0].T, everyone["splits"][:, 1]
    sender, receiver = np.argwhere(sent != expected)[0]
    return Mismatch(
        f"in all_to_all, rank {sender} sends {sent[sender, receiver]:,} bytes to rank {receiver}, "
        f"which expects {expected[sender, receiver]:,}; make their splits match"
    )


def average_widely(planner: Planner, attempt: Attempt, call: Call) -> None:
    """Slice by slice, and in a wider type only those where some rank has a large value."""
    shape, out, data = call
    assert shape.reduces is not None
    assert data is not None
    pattern, dtype, root = shape.reduces
    parts = planner.size if pattern == "reduce-scatter" else 1
    terms = np.frombuffer(data, np.uint8).reshape(parts, -1)
    nbytes, length = terms.shape[1], planner.piece * planner.size // parts
    for at in range(0, nbytes, length):
        some = np.ascontiguousarray(terms[:, at : at + length]).reshape(-1)
        result = None if out is None else np.frombuffer(out, np.uint8)[at : at + length]
        narrow = planner.reduction(pattern, len(some) // parts, dtype, "average", root)
        if nbytes > length and attempt((narrow, result, some)):
            continue
        wide = _wide.widen(some, dtype, planner.size)
        sums = np.empty(len(wide) // parts, np.uint8)
        summing = planner.reduction(pattern, len(sums), _wide.sum_type(dtype), "sum", root)
        attempt((summing, sums, wide))
        if result is not None:
            result[:] = _wide.average(sums, dtype, planner.size)
