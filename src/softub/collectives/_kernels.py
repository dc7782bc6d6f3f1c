"""Reductions on local memory."""

from typing import Any

import numpy as np

from softub import _reductions
from softub._remote import RemoteSegment
from softub.collectives._calls import Bytes

_NAMES = {code: name for name, code in _reductions._ELEMENTS.items() if name != "bool"}
_UFUNCS: list[Any] = [np.add, np.multiply, np.minimum, np.maximum]
_UFUNCS += [np.bitwise_and, np.bitwise_or, np.bitwise_xor]


def _apply(ufunc: Any, out: Bytes, other: Any, name: str) -> None:
    with np.errstate(all="ignore"):
        if name != "bfloat16":
            values = out.view(name)
            ufunc(values, other if isinstance(other, int) else other.view(name), out=values)
            return

        def widen(x: Any) -> Any:
            return (x.view("u2").astype("u4") << 16).view("f4")

        result = ufunc(widen(out), other if isinstance(other, int) else widen(other))
        bits = result.view("u4")
        out.view("u2")[:] = np.where(
            np.isnan(result), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        )


def reduce(out: Bytes, data: Bytes, code: int) -> None:
    _apply(_UFUNCS[code & 15], out, data, _NAMES[code >> 4])


def divide(out: Bytes, code: int, by: int) -> None:
    _apply(np.divide, out, by, _NAMES[code >> 4])


def read_reduce(remote: RemoteSegment, out: list[Bytes], offset: int, code: int) -> None:
    for piece in out:
        reduce(piece, np.frombuffer(remote.read(len(piece), offset), np.uint8), code)
        offset += len(piece)
