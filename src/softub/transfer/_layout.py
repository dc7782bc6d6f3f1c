"""The registrations of a peer that an engine has asked about, and its imports of them."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from softub._core import AddressRanges, Device, Plan, RemoteSegment, Ticket
from softub.transfer._handshake import record_format

MAX_REMEMBERED = 262_144

# One of our devices and one of the peer's, by their numbers.
Rail: TypeAlias = tuple[int, int]


@dataclass(slots=True, eq=False)
class RemoteRegion:
    start: int
    # As the peer gave it, which tells this registration from any other.
    record: str = field(repr=False)
    # The earliest that it can have been registered, by our `time.monotonic()`.
    since: float
    access: str
    uba: int
    length: int
    tokens: list[int] = field(repr=False)


# By the numbers that they have as a plan's targets.
Targets: TypeAlias = Mapping[int, RemoteRegion]


class Layout:
    def __init__(self, devices: Sequence[Device], eids: Sequence[str]) -> None:
        """`eids` are those of the peer's devices."""
        self._devices, self._eids = devices, eids
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._ranges = AddressRanges([])
        # The oldest first.
        self._regions: OrderedDict[int, RemoteRegion] = OrderedDict()
        self._number_of: dict[str, int] = {}
        # Never closed, since another thread may be using one. They end with their last reference.
        self._imports: dict[Rail, dict[int, RemoteSegment]] = {}
        self.newest = -math.inf

    def learn(self, records: Iterable[str], origin: float) -> None:
        """`origin` is the earliest that the peer's clock can have read 0, by ours."""
        unpack = record_format(len(self._eids)).unpack
        with self._lock:
            for record in records:
                if record in self._number_of:
                    continue
                start, length, registered, writable, uba, *tokens = unpack(bytes.fromhex(record))
                number, since = next(self._numbers) & 0xFFFF_FFFF, origin + registered
                for replaced in self._ranges.replace(start, length, number):
                    self._drop(replaced)
                access = "rw" if writable else "r"
                region = RemoteRegion(start, record, since, access, uba, length, tokens)
                self._regions[number], self._number_of[record] = region, number
                self.newest = max(self.newest, since)

    def forget(self, numbers: Iterable[int]) -> None:
        with self._lock:
            for number in numbers:
                if number in self._regions:
                    self._ranges.erase(self._drop(number).start)

    def place(self, requests: Plan) -> tuple[Plan, Targets] | None:
        """None if a request lies in no registration that it knows of."""
        with self._lock:
            if requests.strays(self._ranges, remote=True):
                return None
            placed = requests.place(self._ranges)
            targets = {number: self._regions[number] for number in placed.targets()}
            # Only now, so that a batch may need more than are remembered.
            while len(self._regions) > MAX_REMEMBERED:
                self._ranges.erase(self._drop(next(iter(self._regions))).start)
        return placed, targets

    def strays(self, requests: Plan) -> list[tuple[int, int]]:
        return requests.strays(self._ranges, remote=True)

    def first_unknown(self, ranges: Iterable[tuple[int, int]]) -> tuple[int, int] | None:
        for address, length in ranges:
            start, size = self._ranges.overlapping(address, 1) or (0, 0)
            if address + length > start + size:
                return address, length
        return None

    def imports(
        self, placed: Plan, targets: Targets, rail: Rail, timeout: float
    ) -> dict[int, RemoteSegment]:
        """Those that the plan needs on that rail."""
        known, found, missing = self._imports.get(rail, {}), {}, []
        for number in placed.targets():
            if remote := known.get(number):
                found[number] = remote
            else:
                missing.append(number)
        if missing:
            tickets = [self._ticket(targets[number], rail[1]) for number in missing]
            made = self._devices[rail[0]]._import_segments(tickets, timeout)
            for number, remote in zip(missing, made, strict=True):
                found[number] = remote
                with self._lock:
                    if number in self._regions:
                        self._imports.setdefault(rail, {})[number] = remote
        return found

    def drop_imports(self, rail: Rail) -> None:
        self._imports.pop(rail, None)

    def drop_lapsed(self) -> None:
        for imports in self._imports.copy().values():
            for number, remote in imports.copy().items():
                if remote.path == "wire":
                    break
                if remote._has_lapsed():
                    imports.pop(number, None)

    def _ticket(self, region: RemoteRegion, device: int) -> Ticket:
        return Ticket(
            kind="segment",
            eid=self._eids[device],
            id=region.tokens[2 * device],
            token_value=region.tokens[2 * device + 1],
            address=region.uba,
            size=region.length,
            access=region.access,
        )

    def _drop(self, number: int) -> RemoteRegion:
        region = self._regions.pop(number)
        del self._number_of[region.record]
        for imports in self._imports.copy().values():
            imports.pop(number, None)
        return region
