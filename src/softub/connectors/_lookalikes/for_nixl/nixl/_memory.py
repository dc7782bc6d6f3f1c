"""What an agent has registered, and whether descriptors lie inside that."""

import threading
from bisect import bisect_left, insort
from collections import Counter
from typing import TypeAlias, TypeVar

import numpy as np

from softub.transfer import TransferEngine

from ._bindings import (
    Words,
    nixl_mem_t,
    nixlBackendError,
    nixlNotFoundError,
    nixlNotSupportedError,
    nixlRegDList,
)

# An address, a length, a device's number and a kind of memory.
_Entry: TypeAlias = tuple[int, int, int, int]
_Key = TypeVar("_Key")
_SEE_LOG = "the logger softub.transfer has the cause"


class Table:
    """An agent's registrations at one time, with an `_Entry` in each row. They may overlap."""

    def __init__(self, owner: str, rows: Words) -> None:
        self._owner = owner
        self.rows = rows[np.argsort(rows[:, 0])]
        # For each kind and device: where each starts, and the farthest end of any up to that one.
        self._reach: dict[int, list[tuple[int, Words, Words]]] = {}
        for kind in np.unique(rows[:, 3]).tolist():
            of_kind = self.rows[self.rows[:, 3] == kind]
            for device in np.unique(of_kind[:, 2]).tolist():
                starts, lengths = of_kind[of_kind[:, 2] == device].T[:2].copy()
                ends = np.maximum.accumulate(starts + lengths)
                self._reach.setdefault(kind, []).append((device, starts, ends))

    def holds(self, kind: nixl_mem_t, descs: Words) -> bool:
        return bool(self._inside(kind, descs).all())

    def check(self, kind: nixl_mem_t, descs: Words) -> None:
        if len(descs) == 0:
            raise nixlNotFoundError("the list has no descriptors")
        if not (inside := self._inside(kind, descs)).all():
            address, length, device = descs[inside.argmin()].tolist()
            raise nixlNotFoundError(
                f"{length:,} bytes at {address:#x} are not inside one registration of {kind.name} "
                f"on device {device} that agent {self._owner!r} is known to have"
            )

    def _inside(self, kind: nixl_mem_t, descs: Words) -> np.ndarray:
        addresses, lengths, devices = descs.T
        inside = np.zeros(len(descs), bool)
        for device, starts, ends in self._reach.get(kind, ()):
            after = starts.searchsorted(addresses, "right")
            end = ends[after - 1]
            fits = (addresses <= end) & (lengths <= end - addresses)
            inside |= fits & (after > 0) & (devices == device)
        return inside


class Registrations:
    """The engine's may not overlap, so one that lies inside another shares that one."""

    def __init__(self, owner: str, engine: TransferEngine) -> None:
        self._owner, self._engine = owner, engine
        self._lock = threading.Lock()
        # Held through a change, which may wait for transfers.
        self._changing = threading.Lock()
        self._entries: Counter[_Entry] = Counter()
        self._table: Table | None = None
        # The start and the end of each of the engine's, in order, and its users by its start.
        self._lent: list[tuple[int, int]] = []
        self._users: Counter[int] = Counter()

    def table(self) -> Table:
        with self._lock:
            if self._table is None:
                rows = np.array(list(self._entries), np.uint64).reshape(-1, 4)
                self._table = Table(self._owner, rows)
            return self._table

    def add(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        entries = _entries(descs)
        with self._changing:
            new: list[tuple[int, int]] = []
            for start, length, *_ in sorted(entries, key=lambda entry: (entry[0], -entry[1])):
                end = start + length
                if length and not _is_shared(self._lent, start, end) | _is_shared(new, start, end):
                    new.append((start, end))
            starts, lengths = [start for start, _ in new], [end - start for start, end in new]
            if self._engine.batch_register_memory(starts, lengths) != 0:
                raise nixlBackendError(f"cannot register that memory; {_SEE_LOG}")
            for each in new:
                insort(self._lent, each)
            self._users.update(self._lenders(entries))
            with self._lock:
                self._entries.update(entries)
                self._table = None

    def remove(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        entries = _entries(descs)
        leaving = Counter(entries)
        with self._changing:
            for entry, count in leaving.items():
                if count > self._entries[entry]:
                    raise nixlNotFoundError(
                        f"no registration is {entry[1]:,} bytes at {entry[0]:#x}; pass a list that "
                        "register_memory was given or returned"
                    )
            uses = Counter(self._lenders(entries))
            unused = [start for start, count in uses.items() if count == self._users[start]]
            if self._engine.batch_unregister_memory(unused) != 0:
                raise nixlBackendError(f"cannot deregister that memory; {_SEE_LOG}")
            for start in unused:
                del self._lent[bisect_left(self._lent, (start,))]
            _subtract(self._users, uses)
            with self._lock:
                _subtract(self._entries, leaving)
                self._table = None

    def _lenders(self, entries: list[_Entry]) -> list[int]:
        starts = (start for start, length, *_ in entries if length)
        return [self._lent[bisect_left(self._lent, (start + 1,)) - 1][0] for start in starts]


def _entries(descs: nixlRegDList) -> list[_Entry]:
    if not isinstance(descs, nixlRegDList):
        raise TypeError(f"expected a list from get_reg_descs, not {descs!r:.40}")
    kind = int(descs.getType())
    return [(start, length, device, kind) for start, length, device in descs.rows.tolist()]


def _is_shared(lent: list[tuple[int, int]], start: int, end: int) -> bool:
    """True if it lies inside one of these, and False if it is apart from them all."""
    before = bisect_left(lent, (end,))
    if before == 0 or lent[before - 1][1] <= start:
        return False
    other_start, other_end = lent[before - 1]
    if start < other_start or other_end < end:
        raise nixlNotSupportedError(
            f"{end - start:,} bytes at {start:#x} overlap the registration at {other_start:#x}, "
            "and do not lie inside it; register the whole buffer first"
        )
    return True


def _subtract(counts: Counter[_Key], less: Counter[_Key]) -> None:
    """Unlike `-=`, it does not visit every key."""
    for key, count in less.items():
        counts[key] -= count
        if counts[key] == 0:
            del counts[key]
