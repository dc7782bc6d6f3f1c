"""Checking a request's arguments, and turning them into the native core's numbers."""

import operator
from typing import Final, Literal, TypeAlias, TypeVar

from softub._base import Opcode, headers

# A module's attribute loads faster than a class's, and these two are on every hot path.
WRITE: Final = Opcode.WRITE
READ: Final = Opcode.READ

Order: TypeAlias = Literal["no", "ro", "so"]
Mode: TypeAlias = Literal["roi", "rot", "rol", "uno"]
Atomic: TypeAlias = Literal[
    "add", "sub", "and", "or", "xor", "clear", "swap", "compare_swap", "max", "min", "umax", "umin"
]

ORDERS: Final = headers.orders()
MODES: Final = headers.modes()
TRANSPORTS: Final = headers.transports()

# The opcode that returns the old value, and the function of Atomic_load and Atomic_store.
_ATOMICS: Final[dict[str, tuple[int, int | None]]] = {
    "add": (Opcode.FETCH_ADD, headers.AtomicFunction.ADD),
    "sub": (Opcode.FETCH_SUB, None),
    "and": (Opcode.FETCH_AND, None),
    "or": (Opcode.FETCH_OR, headers.AtomicFunction.SET),
    "xor": (Opcode.FETCH_XOR, headers.AtomicFunction.XOR),
    "clear": (Opcode.ATOMIC_LOAD, headers.AtomicFunction.CLEAR),
    "swap": (Opcode.SWAP, None),
    "compare_swap": (Opcode.COMPARE_SWAP, None),
    "max": (Opcode.ATOMIC_LOAD, headers.AtomicFunction.MAX),
    "min": (Opcode.ATOMIC_LOAD, headers.AtomicFunction.MIN),
    "umax": (Opcode.ATOMIC_LOAD, headers.AtomicFunction.UMAX),
    "umin": (Opcode.ATOMIC_LOAD, headers.AtomicFunction.UMIN),
}
_WIDTHS: Final = (1, 2, 4, 8, 16, 32, 64)

_T = TypeVar("_T")


def choose(name: str, choices: dict[str, _T], key: str) -> _T:
    try:
        return choices[key]
    except (KeyError, TypeError):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {key!r}") from None


def checked_range(name: str, value: int, low: int, high: int) -> int:
    if not low <= (number := operator.index(value)) <= high:
        raise ValueError(f"{name} must be from {low} to {high:,}, got {value}")
    return number


def transport_for(mode: str, transport: str | None) -> int:
    """The number of `transport`, or of the one that `mode` has by default."""
    allowed = {"uno": ("utp", "ctp"), "rot": ("rtp", "ctp")}.get(mode, ("rtp", "ctp", "bypass"))
    numbers = {name: TRANSPORTS[name] for name in allowed}
    return choose(f"the transport of mode {mode!r}", numbers, transport or allowed[0])


def as_offset(offset: int) -> int:
    """Any integer, brought within 64 bits. What lay beyond them still lies beyond any segment."""
    return max(-(1 << 63), min(operator.index(offset), (1 << 63) - 1))


def unsigned(name: str, value: int, width: int) -> int:
    """`value` in `width` bytes, a negative one as its two's complement."""
    value = operator.index(value)
    limit = 1 << 8 * width
    if not -(limit >> 1) <= value < limit:
        raise ValueError(f"{name} does not fit in {width} bytes: {value}")
    return value % limit


def encode_atomic(
    op: str, base: int, at: int, value: int, expected: int | None, width: int, fetch: bool = True
) -> tuple[int, bytes, int, int]:
    """The opcode, operands, offset and function. `base` is the segment's address at its Home."""
    address = base + (offset := as_offset(at))
    opcode, function = choose("op", _ATOMICS, op)
    if width not in _WIDTHS:
        raise ValueError(f"width must be one of {', '.join(map(str, _WIDTHS))}, got {width!r}")
    if address % width:
        raise ValueError(
            f"an atomic of {width} bytes must be aligned to {width} in the Home's memory, "
            f"and this offset is {address % width} past that"
        )
    if (op == "compare_swap") != (expected is not None):
        raise ValueError("compare_swap needs `expected`, and no other atomic takes it")
    operands = unsigned("the value", value, width)
    if expected is not None:
        operands |= unsigned("the expected value", expected, width) << 8 * width
    if not fetch and function is not None:
        opcode = Opcode.ATOMIC_STORE
    return opcode, operands.to_bytes(2 * width, "little"), offset, function or 0
