"""A block's element type and shape, as a code that is folded into its checksum.

A tag holds the hash of a block's bytes, XOR its code. So a reader that hashes what arrived gets the
writer's code back if the bytes are whole, and otherwise 64 random bits.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from softub._core import Data
from softub.kv._table import Words

_CODES = 1 << 24
# Softub 0.1 folds in nothing, so its blocks may be of any type. Plain bytes claim to be of none.
_UNKNOWN, _PLAIN, _FIRST_TYPED = 0, 1, 2

# An element type, which is None for plain bytes, and a shape.
_Type: TypeAlias = tuple[Any, tuple[int, ...]]
# Faster than `_type_of`, for a block of hundreds of parts.
_type_of_array = attrgetter("dtype", "shape")


def code_of(parts: Sequence[Data]) -> int:
    try:
        return _code(*map(_type_of_array, parts))
    except AttributeError:
        return _code(*map(_type_of, parts))


def compare(put: Words, wanted: Words) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which blocks are hits, and which of the rest are whole but were put with another type."""
    whole = put < _CODES
    hits = (put == wanted) | (put == _PLAIN) | (whole & (wanted == _PLAIN))
    return hits, whole & ~hits & (put != _UNKNOWN)


def _type_of(part: Data) -> _Type:
    if (dtype := getattr(part, "dtype", None)) is not None:
        return dtype, part.shape
    view = memoryview(part)
    if view.ndim == 1 and view.format == "B":
        return None, (view.nbytes,)
    return np.asarray(view).dtype, view.shape or ()


@lru_cache(256)
def _code(*types: _Type) -> int:
    if all(dtype is None for dtype, _ in types):
        return _PLAIN
    # numpy and torch name their types alike.
    named = [
        ("uint8" if dtype is None else str(dtype).removeprefix("torch."), (*shape,))
        for dtype, shape in types
    ]
    if all(name == "uint8" and len(shape) == 1 for name, shape in named):
        named = [("uint8", (sum(shape[0] for _, shape in named),))]
    elif len(named) > 1 and len(set(named)) == 1:
        name, shape = named[0]
        named = [(name, (len(named), *shape))]
    return _FIRST_TYPED + xxhash.xxh3_64_intdigest(repr(named).encode()) % (_CODES - _FIRST_TYPED)
