"""The CSV files of an ns-3-UB case: their rows and fields, and mistakes by file and line."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self, TypeVar

from softub._base import InvalidScenario, Quantity
from softub.sim._limits import read_within_limit

K = TypeVar("K")
V = TypeVar("V")

_MAX_WARNINGS = 10
# In the first column these would be taken for comments.
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!)")


class Memo(dict[K, V]):
    """Reads each distinct field once. A large table has few of them."""

    def __init__(self, read: Callable[[K], V]) -> None:
        self._read = read

    def __missing__(self, key: K) -> V:
        self[key] = value = self._read(key)
        return value


def whole(name: str, text: str, low: int, high: int) -> int:
    digits = text if text.isdecimal() else re.sub(r"^\+|\.0*$", "", text.strip())
    if digits.isdecimal() and len(digits) <= 20 and low <= (number := int(digits)) <= high:
        return number
    hint = ""
    if re.fullmatch(r"[\d.,]+[eE][-+]?\d+|\d+([-/.,' \xa0\u202f]\d+)+", text.strip()):
        hint = "; write plain digits, and keep a spreadsheet from reformatting them"
    raise ValueError(f"{name} must be a whole number from {low} to {high}, not {text!r:.60}{hint}")


def amount(name: str, text: str, quantity: Quantity, low: str, high: str) -> int:
    try:
        found = quantity.read(text)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    if not quantity.read(low) <= found <= quantity.read(high):
        raise ValueError(f"{name} must be from {low} to {high}, not {text!r:.60}")
    return round(found)


def choice(name: str, text: str, choices: Mapping[str, V]) -> V:
    if (word := text.strip().upper()) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {text!r:.60}")
    return choices[word]


class CsvFile:
    """One file. Inside `with`, a ValueError becomes an InvalidScenario that names the line.

    Every row has one field for each of `columns`, of which a file must have the first `required`.
    """

    def __init__(self, path: Path, columns: str, required: int, warnings: list[str]) -> None:
        self._path = path
        self._columns = columns.split(",")
        self._required = required
        self._warnings = warnings
        self._warned = 0
        self._reader = csv.reader(
            io.StringIO(read_within_limit(path)), skipinitialspace=True, strict=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ValueError | csv.Error):
            raise InvalidScenario(f"{self._path}:{self.line}: {error}") from None

    @property
    def line(self) -> int:
        return self._reader.line_num

    def __iter__(self) -> Iterator[list[str]]:
        if (header := next(self._reader, None)) is None:
            self.warn("the file is empty", 1)
        self._check_header(header or [])
        width = len(self._columns)
        for row in self._reader:
            if (len(row) == width and row[0].isdecimal()) or self._tidy(row):
                yield row

    def warn(self, text: str, line: int | None = None) -> None:
        self._warned += 1
        if self._warned <= _MAX_WARNINGS:
            self._warnings.append(f"{self._path.name}:{line or self.line}: {text}")
        elif self._warned == _MAX_WARNINGS + 1:
            self._warnings.append(f"{self._path.name}: further warnings are left out")

    def whole(self, name: str, text: str, low: int, high: int) -> int:
        if len(text) < 10 and text.isdecimal() and low <= (number := int(text)) <= high:
            return number
        first, dots, _ = text.partition("..")
        if dots:
            self.warn(
                f"{name} {text!r:.60} is read as {first.strip():.20}, as ns-3-UB does; "
                "a range works only in the first column of node.csv"
            )
        return whole(name, first, low, high)

    def wholes(self, name: str, low: int, high: int) -> Memo[str, int]:
        return Memo(lambda text: self.whole(name, text, low, high))

    def _check_header(self, header: list[str]) -> None:
        if header and re.fullmatch(r"\d+(\.\.\d+)?", header[0].strip()):
            self.warn("the first line is skipped as a header, as ns-3-UB does, but looks like data")
        known = [column.lower() for column in self._columns]
        names = [name.strip().lower() for name in header]
        if any(name in known and known.index(name) != at for at, name in enumerate(names)):
            raise ValueError(f"columns go by position, and must be {','.join(self._columns)}")

    def _tidy(self, row: list[str]) -> bool:
        """Gives an unusual row its width, or returns False if it holds no data."""
        row[:] = [field.strip() for field in row]
        if row and _SPREADSHEET_ERROR.fullmatch(row[0]):
            raise ValueError(
                f"{self._columns[0]} is {row[0]}, a spreadsheet's error; mend that cell"
            )
        if not any(row) or row[0].startswith("#"):
            return False
        if row[0].lower().startswith(self._columns[0].lower()):
            raise ValueError("the header must be the first line, with nothing above it")
        if len(row) < self._required:
            for mark, name in ((";", "semicolons"), ("\t", "tabs"), ("|", "bars")):
                if mark in row[0]:
                    raise ValueError(f"the fields are separated by {name}; save it with commas")
            raise ValueError(
                f"expected {self._required} fields with commas between "
                f"({','.join(self._columns[: self._required])}), and found {len(row)}"
            )
        width = len(self._columns)
        if any(row[width:]):
            self.warn(
                f"{','.join(row[width:])!r:.60} after the last column is not read; "
                "a list inside a field is separated by spaces"
            )
        row[:] = row[:width] + [""] * (width - len(row))
        return True
