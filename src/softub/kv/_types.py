"""A block's element type and shape, as a tag that is stored with it."""

from binascii import crc32
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from softub._core import AcceleratorBuffer, Buffer, Data, Pointer, dlpack_array

# The tag of plain bytes, which matches every other.
_PLAIN = 0

# The element type of plain bytes. None would not do, since numpy's float64 equals it.
_NO_TYPE = "none"

# An element type and a shape.
_Type: TypeAlias = tuple[Any, tuple[int, ...]]
# Faster than `_type_of`, for telling whether thousands of parts are alike.
_type_of_array = attrgetter("dtype", "shape")

# By DLPack's type code, as numpy and torch name them.
_DLPACK_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_FLOAT8 = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
_DLPACK_NAMES |= {code: f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)}
_DLPACK_NAMES[17] = "float4_e2m1fn"


def tag_of_rows(blocks: Any) -> int:
    """That of each row of an array or a tensor."""
    return _code((blocks.dtype, blocks.shape[1:]))


def tags_of(blocks: list[Data], *, writable: bool) -> tuple[list[Data], list[int]]:
    """The blocks again, borrowed, and a tag for each. No Python loop visits their parts."""
    parts: list[Data] = []
    bounds = [0]
    for block in blocks:
        if isinstance(block, (list, tuple)):  # such as each layer's keys and values
            parts += block
        else:
            parts.append(block)
        bounds.append(len(parts))
    # For each part, a number that the CUDA tensors of one type and shape share, or -1.
    buffers, layouts = Buffer.borrow_many(parts, writable)
    types: list[Any]
    try:
        types = [*map(_type_of_array, parts)] if -1 in layouts else layouts
    except AttributeError:
        types = [*map(_type_of, parts)]
    # Blocks are usually alike, and comparing types is quicker than hashing them.
    borrowed, tags, last, tag = [], [], None, 0
    for start, end in pairwise(bounds):
        if (block := types[start:end]) != last:
            last, tag = block, _code(*map(_type_of, parts[start:end]))
        borrowed.append(buffers[start:end])
        tags.append(tag)
    return borrowed, tags


def _type_of(part: Data) -> _Type:
    dtype = getattr(part, "dtype", None)
    if dtype is not None and (isinstance(dtype, np.dtype) or type(dtype).__module__ == "torch"):
        return dtype, part.shape
    if isinstance(part, Pointer):
        return _NO_TYPE, (part.nbytes,)
    if isinstance(part, AcceleratorBuffer):
        return _NO_TYPE, (part.size,)
    if hasattr(part, "__dlpack__"):
        array = dlpack_array(part)
        code, bits, lanes = array.dtype
        name = _DLPACK_NAMES.get(code, f"code{code}_{{}}").format(bits)
        return name if lanes == 1 else f"{name}_x{lanes}", tuple(array.shape)
    view = memoryview(part)
    if view.ndim == 1 and view.format == "B":
        return _NO_TYPE, (view.nbytes,)
    return np.asarray(view).dtype, view.shape or ()


@lru_cache(256)
def _code(*types: _Type) -> int:
    if all(dtype is _NO_TYPE for dtype, _ in types):
        return _PLAIN
    # numpy and torch name their types alike.
    named = [
        ("uint8" if dtype is _NO_TYPE else str(dtype).removeprefix("torch."), (*shape,))
        for dtype, shape in types
    ]
    if all(name == "uint8" and len(shape) == 1 for name, shape in named):
        named = [("uint8", (sum(shape[0] for _, shape in named),))]
    elif len(named) > 1 and len(set(named)) == 1:
        name, shape = named[0]
        named = [(name, (len(named), *shape))]
    return crc32(repr(named).encode()) or 1
