"""A call's arguments as bytes, and what ranks that disagree on them are told."""

import operator
from collections.abc import Sequence
from typing import get_args

from softub._base import Error, public
from softub._core import Buffer, Data, Reduction, choose, reductions

_OPS: dict[str, Reduction] = {**{op: op for op in get_args(Reduction)}, "average": "sum"}


@public("softub.collectives")
class Mismatch(Error, ValueError):
    """Ranks disagree on a call. No buffer has changed, and the group can still be used."""


def flatten(data: Data, writable: bool) -> tuple[Buffer, str]:
    """The memory of `data`, and the type of its elements."""
    return Buffer.borrow(data, writable), reductions.type_of(data)


def describe(nbytes: int, dtype: str) -> str:
    return f"{nbytes:,} bytes of {name_of(dtype)}"


def name_of(dtype: str) -> str:
    """The name of the type as ranks compare it, cut to fit in a message."""
    return "uint8" if dtype == reductions.UNTYPED else dtype[:96]


def reduction(op: str, dtype: str) -> int:
    """As the kernels number it."""
    function = choose("op", _OPS, op)
    if op == "average" and dtype == "bool":
        raise TypeError("'average' is for numbers, and these elements are bool; convert them first")
    return reductions.encode(function, dtype)


def explained(call: str, group: str, cause: Error) -> Error:
    return type(cause)(f"{call} in group {group!r}: {cause}")


def one_for_each(name: str, data: Data, part: Buffer, like: str, ranks: int) -> Buffer:
    """The memory of `data`, which must be one `part` for each rank. Only "out" is written."""
    whole, dtype = flatten(data, name == "out")
    if whole.size != part.size * ranks or (dtype != like and name_of(dtype) != name_of(like)):
        raise ValueError(
            f"{name} must hold {describe(part.size, like)} for each of {ranks} ranks, "
            f"and it has {describe(whole.size, dtype)}"
        )
    return whole


def overlap(one: Buffer, other: Buffer) -> bool:
    return -other.size < other.address - one.address < one.size


def apart(data: Buffer, out: Buffer, in_place: int) -> Data:
    """`data`, or a copy if results could overwrite it before it has been used.

    They cannot if it begins `in_place` bytes after `out`, so that this rank's part is shared.
    """
    if overlap(data, out) and data.address - out.address != in_place:
        return data.view().tobytes()
    return data


def split(
    name: str, data: Data, nbytes: int, splits: Sequence[int] | None, ranks: int
) -> tuple[int, ...]:
    """The bytes in the parts of `data` that have `splits` of its rows each."""
    rows = len(data) if getattr(data, "ndim", 1) else 1
    if splits is None:
        if rows % ranks:
            raise ValueError(f"{rows:,} rows do not divide among {ranks} ranks; give {name}")
        return (nbytes // ranks,) * ranks
    counts = [operator.index(count) for count in splits]
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(
            f"{name} must be {ranks} counts, none negative, that add up to {rows:,}; got {counts}"
        )
    row = nbytes // max(rows, 1)
    return tuple([count * row for count in counts])
