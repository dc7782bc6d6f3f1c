"""A call's arguments as bytes, and what ranks that disagree on them are told."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from softub._base import Error, public
from softub._core import Buffer, Data, Reduction, choose, reductions

Bytes: TypeAlias = NDArray[np.uint8]

NOTHING: Bytes = np.empty(0, np.uint8)
_OPS: dict[str, Reduction] = {**{op: op for op in get_args(Reduction)}, "average": "sum"}


class ReduceOp(NamedTuple):
    """A reduction as requests name it, and as the kernels number it."""

    op: Reduction
    dtype: str
    code: int
    # The number of ranks for an average, and otherwise 1.
    divisor: int


@public("softub.collectives")
class Mismatch(Error, ValueError):
    """Ranks disagree on a call. No data has moved, and the group can still be used."""


def flatten(data: Data, *, writable: bool) -> tuple[Bytes, str]:
    """The memory of `data`, and the type of its elements."""
    return np.frombuffer(Buffer.borrow(data, writable).view(), np.uint8), reductions.type_of(data)


def describe(memory: Bytes, dtype: str) -> str:
    return f"{len(memory):,} bytes of {name_of(dtype)}"


def name_of(dtype: str) -> str:
    """The name of the type as ranks compare it, cut to fit in a message."""
    return "uint8" if dtype == reductions.UNTYPED else dtype[:100]


def reduction(op: str, dtype: str, ranks: int) -> ReduceOp:
    function = choose("op", _OPS, op)
    if op == "average" and dtype == "bool":
        raise TypeError("'average' is for numbers, and these elements are bool; convert them first")
    code = reductions.encode(function, dtype)
    return ReduceOp(function, dtype, code, ranks if op == "average" else 1)


def explained(call: str, group: str, cause: Error) -> Error:
    return type(cause)(f"{call} in group {group!r}: {cause}")


def one_for_each(name: str, data: Data, like: tuple[Bytes, str], ranks: int) -> list[Bytes]:
    """The parts of `data`, which must be one `like` for each rank. Only "out" is written."""
    whole, dtype = flatten(data, writable=name == "out")
    each = len(like[0])
    if (len(whole), name_of(dtype)) != (each * ranks, name_of(like[1])):
        raise ValueError(
            f"{name} must hold {describe(*like)} for each of {ranks} ranks, "
            f"and it has {describe(whole, dtype)}"
        )
    return [whole[rank * each : (rank + 1) * each] for rank in range(ranks)]


def split(
    name: str, data: Data, memory: Bytes, splits: Sequence[int] | None, ranks: int
) -> list[Bytes]:
    """The parts of `data` that have `splits` of its rows each."""
    rows = len(data) if getattr(data, "ndim", 1) else 1
    if splits is None:
        if rows % ranks:
            raise ValueError(f"{rows:,} rows do not divide among {ranks} ranks; give {name}")
        splits = [rows // ranks] * ranks
    counts = [operator.index(count) for count in splits]
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(
            f"{name} must be {ranks} counts, none negative, that add up to {rows:,}; got {counts}"
        )
    row = len(memory) // max(rows, 1)
    ends = itertools.accumulate(counts, initial=0)
    return [memory[start * row : end * row] for start, end in itertools.pairwise(ends)]
