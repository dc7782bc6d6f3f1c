"""The numbers that Python and the native core share, and how an atomic is put into them."""

import operator
from typing import Final, Literal, TypeAlias, TypeVar

from softub._base import MAX_DEPTH

SEND: Final = 0x00
SEND_IMMEDIATE: Final = 0x01
WRITE: Final = 0x03
WRITE_IMMEDIATE: Final = 0x04
WRITE_NOTIFY: Final = 0x05
READ: Final = 0x06
COMPARE_SWAP: Final = 0x07
ATOMIC_STORE: Final = 0x09
ATOMIC_LOAD: Final = 0x0A
FETCH_XOR: Final = 0x0F
WRITE_MASKED: Final = 0x14
WRITE_ADD: Final = 0x19
# Added to the opcode in the completion of a receive.
RECEIVED: Final = 0x80
# In its place, in the completion that marks the end of a Jetty's started requests.
MARKER: Final = 0x40

Order: TypeAlias = Literal["no", "ro", "so"]
Mode: TypeAlias = Literal["roi", "rot", "rol", "uno"]
Atomic: TypeAlias = Literal[
    "add", "sub", "and", "or", "xor", "clear", "swap", "compare_swap", "max", "min", "umax", "umin"
]

ORDERS: Final = {"no": 0, "ro": 1, "so": 2}
MODES: Final = {"roi": 0, "rot": 1, "rol": 2, "uno": 3}
TRANSPORTS: Final = {"rtp": 0, "ctp": 1, "utp": 2, "bypass": 3}
SERVICE_LEVELS: Final = 16

# The opcode that returns the old value, and the function of Atomic_load and Atomic_store.
_ATOMICS: Final[dict[str, tuple[int, int | None]]] = {
    "add": (0x0B, 0),
    "sub": (0x0C, None),
    "and": (0x0D, None),
    "or": (0x0E, 3),
    "xor": (FETCH_XOR, 2),
    "clear": (ATOMIC_LOAD, 1),
    "swap": (0x08, None),
    "compare_swap": (COMPARE_SWAP, None),
    "max": (ATOMIC_LOAD, 4),
    "min": (ATOMIC_LOAD, 5),
    "umax": (ATOMIC_LOAD, 6),
    "umin": (ATOMIC_LOAD, 7),
}
_WIDTHS: Final = (1, 2, 4, 8, 16, 32, 64)

_T = TypeVar("_T")


def choose(name: str, choices: dict[str, _T], key: str) -> _T:
    try:
        return choices[key]
    except (KeyError, TypeError):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {key!r}") from None


def checked_depth(depth: int) -> int:
    if not 1 <= operator.index(depth) <= MAX_DEPTH:
        raise ValueError(f"depth must be from 1 to {MAX_DEPTH:,}, got {depth}")
    return depth


def transport_for(mode: str, transport: str | None) -> int:
    """The number of `transport`, or of the one that `mode` has by default."""
    allowed = {"uno": ("utp", "ctp"), "rot": ("rtp", "ctp")}.get(mode, ("rtp", "ctp", "bypass"))
    numbers = {name: TRANSPORTS[name] for name in allowed}
    return choose(f"the transport of mode {mode!r}", numbers, transport or allowed[0])


def checked_service_level(level: int) -> int:
    if not 0 <= operator.index(level) < SERVICE_LEVELS:
        raise ValueError(f"service_level must be from 0 to {SERVICE_LEVELS - 1}, got {level}")
    return level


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
    op: str, address: int, value: int, expected: int | None, width: int, fetch: bool = True
) -> tuple[int, int, bytes]:
    """Return the opcode, the function and the two operands."""
    opcode, function = choose("op", _ATOMICS, op)
    if width not in _WIDTHS:
        raise ValueError(f"width must be one of {', '.join(map(str, _WIDTHS))}, got {width!r}")
    if address % width:
        raise ValueError(
            f"an atomic of {width} bytes must be aligned to {width} in the Home's memory, "
            f"and this offset is {address % width} past that"
        )
    if (opcode == COMPARE_SWAP) != (expected is not None):
        raise ValueError("compare_swap needs `expected`, and no other atomic takes it")
    operands = unsigned("the value", value, width)
    if expected is not None:
        operands |= unsigned("the expected value", expected, width) << 8 * width
    if not fetch and function is not None:
        opcode = ATOMIC_STORE
    return opcode, function or 0, operands.to_bytes(2 * width, "little")
