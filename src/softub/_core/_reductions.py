"""The element types and functions of a reduction, and how the native core numbers them."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Final, Literal, TypeAlias

from softub._base import headers
from softub._core._buffers import Data, locate
from softub._core._opcodes import choose

Reduction: TypeAlias = Literal["sum", "product", "min", "max", "and", "or", "xor"]

_FUNCTIONS: Final = headers.reductions()
_ELEMENTS: Final = headers.elements() | {"bool": headers.elements()["uint8"]}
_ON_BOOLS: Final = {"sum": "or", "max": "or", "product": "and", "min": "and"}
_FORMATS: Final = {"?": "bool", **dict.fromkeys("efd", "float")}
_FORMATS.update(dict.fromkeys("bhilqn", "int") | dict.fromkeys("BHILQN", "uint"))

UNTYPED: Final = "no type"


# str() of a numpy type takes longer than a short reduction.
@lru_cache(maxsize=128)
def _name_of(dtype: Hashable) -> str:
    return str(dtype).removeprefix("torch.")


def type_of(data: Data) -> str:
    """What numpy or torch calls the elements of `data`."""
    dtype = getattr(data, "dtype", None)
    if dtype is not None:
        return _name_of(dtype)
    locate(data, False)  # raises if it is no buffer
    with memoryview(data) as view:
        # Not uint8: to reduce floats as the bytes that hold them would give nonsense, and no error.
        if view.format in ("B", "c"):
            return UNTYPED
        kind = _FORMATS.get(view.format.lstrip("@=<"))
        if kind is None:
            return f"format {view.format!r}"
        return kind if kind == "bool" else f"{kind}{8 * view.itemsize}"


def encode(op: str, dtype: str) -> int:
    """The element type in the high four bits, and the function in the low four."""
    function = choose("op", _FUNCTIONS, op)
    if dtype == UNTYPED:
        raise TypeError("bytes do not say what their elements are; pass an array or a tensor")
    if dtype not in _ELEMENTS:
        raise TypeError(f"cannot reduce elements of {dtype}; use one of {', '.join(_ELEMENTS)}")
    if "float" in dtype and op in ("and", "or", "xor"):
        raise TypeError(f"{op!r} is for integers, and these elements are {dtype}")
    if dtype == "bool":
        function = _FUNCTIONS[_ON_BOOLS.get(op, op)]
    return _ELEMENTS[dtype] << 4 | function


def for_request(op: str, data: Data, dtype: str | None) -> int:
    """As `encode`, for data that may be a list. Without a `dtype`, they must tell their own."""
    pieces = data if isinstance(data, list) else [data]
    for piece in pieces:
        if not getattr(getattr(piece, "dtype", None), "isnative", True):
            raise TypeError(
                f"cannot reduce elements of {piece.dtype}, whose byte order is not this machine's; "
                "use a.astype(a.dtype.newbyteorder('='))"
            )
    if dtype is None:
        types = {type_of(piece) for piece in pieces}
        if len(types) != 1:
            raise TypeError("the pieces of a reduction must have one type; or pass dtype=")
        (dtype,) = types
    elif not isinstance(dtype, str):
        raise TypeError(f"dtype must be a name such as 'float32', got {dtype!r}")
    return encode(op, dtype)
