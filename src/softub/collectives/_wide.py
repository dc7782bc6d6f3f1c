"""Averages whose sums might overflow their own type, and so are made in a wider one.

A type of 64 bits has none wider, so each of its elements becomes two, which are summed apart.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]

_WIDER = {
    **dict.fromkeys(["int8", "uint8", "int16", "uint16"], "int32"),
    **dict.fromkeys(["int32", "uint32"], "int64"),
    **dict.fromkeys(["bfloat16", "float32"], "float64"),
    "float16": "float32",
}
# A power of two, so scaling is exact, and more than any group's ranks.
_SCALE = 1024.0


def sum_type(dtype: str) -> str:
    return _WIDER.get(dtype, dtype)


def widen(memory: Bytes, dtype: str, ranks: int) -> Bytes:
    if dtype == "bfloat16":
        values = (memory.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = memory.view(dtype)
    with np.errstate(all="ignore"):
        if dtype in _WIDER:
            wide = values.astype(_WIDER[dtype])
        elif dtype == "float64":
            # Scaling the small ones would lose their last bits.
            small = np.abs(values) < 1
            wide = np.stack([np.where(small, 0, values / _SCALE), np.where(small, values, 0)], 1)
        else:
            wide = np.stack(np.divmod(values, values.dtype.type(ranks)), 1)
    return wide.reshape(-1).view(np.uint8)


def average(sums: Bytes, dtype: str, ranks: int) -> Bytes:
    """From the sums of what `widen` gave."""
    wide = sums.view(sum_type(dtype))
    count = wide.dtype.type(ranks)
    with np.errstate(all="ignore"):
        if dtype == "float64":
            result = wide[::2] / count * _SCALE + wide[1::2] / count
        elif "float" in dtype:
            result = wide / count
        else:
            floor, rest = np.divmod(wide if dtype in _WIDER else wide[1::2], count)
            if dtype not in _WIDER:
                floor += wide[::2]
            result = floor + ((floor < 0) & (rest != 0))
        narrow = _bfloat16(result) if dtype == "bfloat16" else result.astype(dtype)
    return narrow.view(np.uint8)


def _bfloat16(values: NDArray[np.float64]) -> NDArray[np.uint16]:
    """Rounds to nearest even. A NaN that came from bfloat16 has no low bits that could carry."""
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
