"""Rates, times and sizes as people write them."""

import operator
import re
from dataclasses import dataclass, field
from decimal import Decimal

from softub._base._headers import read_size

# In the picoseconds of a fabric's clocks.
SECOND = 10**12

_AMOUNT = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*(\S*)")


@dataclass(frozen=True)
class Quantity:
    example: str
    # What each unit is worth, smallest first. These are written, and `spellings` only read.
    units: dict[str, int]
    spellings: dict[str, int] = field(default_factory=dict)

    def read(self, written: object) -> Decimal | int:
        """The amount in the smallest unit."""
        if (amount := self._parse(str(written).strip())) is not None:
            return amount
        raise ValueError(
            f"must be a number and a unit, such as {self.example}, not {written!r}; "
            f"the units are {', '.join(self.units)}"
        )

    def write(self, amount: float) -> str:
        """Text that reads back as exactly this amount."""
        fitting = [unit for unit, worth in self.units.items() if amount and amount % worth == 0]
        if not fitting:
            return f"{amount!r}{next(iter(self.units))}"
        return f"{int(amount) // self.units[fitting[-1]]}{fitting[-1]}"

    def _parse(self, text: str) -> Decimal | int | None:
        worth = self.units | self.spellings
        if match := _AMOUNT.fullmatch(text):
            amount, unit = Decimal(match[1].replace("_", "")), match[2]
            # Zero needs no unit.
            if unit in worth or not (amount or unit):
                return amount * worth.get(unit, 1)
        return None


class _Size(Quantity):
    """C programs read sizes too, so their grammar is native."""

    def _parse(self, text: str) -> int | None:
        return read_size(text) if text.isascii() else None


_DECIMAL = {"k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}

RATE = Quantity(
    "400Gbps",
    {"bps": 1, "Mbps": 10**6, "Gbps": 10**9, "Tbps": 10**12},
    {"": 1, "gbps": 10**9, "tbps": 10**12}
    | {
        prefix + unit: worth * bits
        for prefix, worth in _DECIMAL.items()
        for unit, bits in {"bps": 1, "b/s": 1, "bit/s": 1, "B/s": 8}.items()
    },
)
TIME = Quantity(
    "20ns",
    {"ps": 1, "ns": 10**3, "us": 10**6, "ms": 10**9, "s": 10**12},
    {"\N{MICRO SIGN}s": 10**6, "\N{GREEK SMALL LETTER MU}s": 10**6},
)
SIZE = _Size("256KiB", {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40})


def checked_size(what: str, size: int | str, *, low: int = 1, high: int = 1 << 50) -> int:
    """`size` is a number of bytes, or text such as "4GiB"."""
    try:
        nbytes = int(SIZE.read(size)) if isinstance(size, str | float) else operator.index(size)
    except ValueError as error:
        raise ValueError(f"{what} {error}") from None
    if not low <= nbytes <= high:
        raise ValueError(f"{what} must be from {low} to {SIZE.write(high)}, got {size!r}")
    return nbytes
