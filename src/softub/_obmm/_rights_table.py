"""Strict mode's record, beside an export, of the rights that each host holds.

It has a claim word and a name for each of its rows, and then the rows, with a `Right` for each
page. A host writes its own row before it reads the others, so of two that conflict at least one
finds out.
"""

import secrets
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from softub._base import Error, PeerLost, Timeout
from softub._core import Device, RemoteSegment
from softub._obmm._types import PAGE, Right, Rights, runs

ROWS = 64
_CLAIMS = struct.Struct(f"<{ROWS}Q")
# Its device's EID, and what reports call it.
_NAME = struct.Struct("40s120s")
_HEADER = _CLAIMS.size + ROWS * _NAME.size
_PROT_NAMES = {Right.READ: "PROT_READ", Right.WRITE: "PROT_WRITE"}


def size_for(nbytes: int) -> int:
    return _HEADER + ROWS * (nbytes // PAGE)


class RightsTable:
    """One region's row. Pages count from the region's start, which is `skip` into the export."""

    def __init__(self, device: Device, table: RemoteSegment, skip: int, name: str) -> None:
        self._device = device
        self._table = table
        self._pages = (table.size - _HEADER) // ROWS
        self._skip = skip
        self._name = name
        self._claim = _new_claim()
        self._row: int | None = None

    def record(self, first: int, before: Rights, after: Rights) -> list[str]:
        """Return a report for each host that the rights gained conflict with."""
        # A lost Home is for the fetch or the write-back to report.
        with suppress(Error):
            if self._row is None:
                self._row = self._join()
            if self._row is None:
                return [f"{self._name}: {ROWS} hosts map it, so this one's rights go unchecked"]
            self._table.write(after.data, self._place(self._row, first))
            gained = (after > before) & (after >= Right.READ)
            if gained.any():
                return list(self._conflicts(first, np.where(gained, after, 0)))
        return []

    def close(self) -> None:
        with self._table, suppress(Error):
            if self._row is not None:
                self._clear_row(self._row, self._claim)

    def _join(self) -> int | None:
        for row, claim in enumerate(self._claims()):
            if claim == 0 and self._table.compare_swap(8 * row, 0, self._claim) == 0:
                name = _NAME.pack(self._device.eid.encode(), self._name.encode())
                self._table.write(name, _CLAIMS.size + row * _NAME.size)
                return row
        return None

    def _conflicts(self, first: int, gained: Rights) -> Iterator[str]:
        for row, claim in enumerate(self._claims()):
            if claim == 0 or row == self._row:
                continue
            theirs = np.frombuffer(self._table.read(len(gained), self._place(row, first)), np.uint8)
            conflict = np.minimum(gained, theirs) >= Right.READ
            conflict &= np.maximum(gained, theirs) == Right.WRITE
            if conflict.any() and (other := self._live_holder(row, claim)):
                start, end = next(runs(conflict))
                held = Right(int(theirs[start]))
                advice = "PROT_NONE" if gained[start] == Right.WRITE else "PROT_READ or PROT_NONE"
                yield (
                    f"{self._name} took {_PROT_NAMES[Right(int(gained[start]))]} at offsets "
                    f"{(first + start) * PAGE:#x} to {(first + end) * PAGE:#x} while {other} "
                    f"holds {_PROT_NAMES[held]}. On hardware that gives stale or lost data; have "
                    f"that host call obmm_set_ownership with {advice} first"
                )

    def _live_holder(self, row: int, claim: int) -> str | None:
        entry = self._table.read(_NAME.size, _CLAIMS.size + row * _NAME.size)
        eid, name = (part.rstrip(b"\0").decode("ascii", "replace") for part in _NAME.unpack(entry))
        try:
            self._device.ping(eid)
        except (PeerLost, Timeout):
            self._clear_row(row, claim)
            return None
        except (Error, ValueError):
            pass  # unreachable from this host, but it may be alive
        return str(name)

    def _clear_row(self, row: int, claim: int) -> None:
        # Taken over first, so that of several hosts only one clears it.
        if self._table.compare_swap(8 * row, claim, _new_claim()) == claim:
            self._table.write(bytes(self._pages), _HEADER + row * self._pages)
            self._table.atomic("swap", 8 * row, 0)

    def _claims(self) -> tuple[int, ...]:
        return _CLAIMS.unpack(self._table.read(_CLAIMS.size))

    def _place(self, row: int, page: int) -> int:
        return _HEADER + row * self._pages + self._skip + page


def _new_claim() -> int:
    return secrets.randbits(62) + 1
