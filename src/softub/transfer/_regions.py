"""The memory that an engine lends: one segment for each registration on each device."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

from softub._base import LimitReached, Timeout
from softub._coord import RangeServer
from softub._core import (
    HOST,
    AcceleratorBuffer,
    AddressRanges,
    AddressSpace,
    Buffer,
    Data,
    Device,
    Plan,
    Pointer,
    Segment,
    current_stream,
    describe_range,
    opcodes,
)
from softub.transfer._batches import Batches
from softub.transfer._deadlines import Timer
from softub.transfer._errors import BadArgument, NotRegistered, Overlap
from softub.transfer._handshake import record_format

MAX_REGIONS = 1_000_000


@dataclass(slots=True, eq=False)
class _Region:
    managed: bool
    segments: tuple[Segment, ...]

    @property
    def length(self) -> int:
        return self.segments[0].size


class Regions:
    def __init__(
        self, devices: Sequence[Device], batches: Batches, timer: Timer, server: RangeServer
    ) -> None:
        """`server` tells peers of each registration."""
        self._server = server
        self._devices = devices
        self._batches = batches
        self._timer = timer
        # Held through a change, but not while it waits for peers' copies to end.
        self._changing = threading.Lock()
        # Held only to touch the tables, so that none waits for a change.
        self._lock = threading.Lock()
        # The oldest first.
        self._regions: OrderedDict[int, _Region] = OrderedDict()
        self._taken = AddressRanges([])
        # The host's, by whether they are to be stored in.
        self._usable = {False: AddressRanges([]), True: AddressRanges([])}
        server.describe(first=0)

    def register(self, ranges: list[tuple[int, int]], location: str) -> None:
        """All of them, or none."""
        # It is only a hint, as in Mooncake: each address says where it is.
        if location.partition(":")[0] not in ("", "*", "cpu", "cuda"):
            raise BadArgument(
                f"softub moves CUDA and host memory only, and this is on {location!r}; register a "
                "CPU buffer"
            )
        if any(length == 0 for _, length in ranges):
            raise BadArgument("cannot register 0 bytes")
        for (address, length), (following, _) in pairwise(sorted(ranges)):
            if following < address + length:
                raise Overlap(
                    f"{describe_range(address, length)} overlap another buffer of the batch"
                )
        with self._changing, ExitStack() as undo:
            self._check_room(len(ranges))
            space, made = AddressSpace(BadArgument), {}
            for address, length in ranges:
                self._check_free(address, length)
                memory = space.buffer_at(address, length)
                data = AcceleratorBuffer(memory) if memory.on_accelerator else memory
                first = self._devices[0].register(data, "rw" if memory.writable else "r")
                made[address] = self._register_on_all(address, first, undo, managed=False)
            self._add(made)
            undo.pop_all()

    def allocate(self, length: int) -> int:
        """Make and register memory that peers on this host can map."""
        with self._changing, ExitStack() as undo:
            self._check_room(1)
            first = undo.enter_context(self._devices[0].alloc(length, "rw"))
            address = Buffer.borrow(first.buffer, False).address
            self._check_free(address, length)
            self._add({address: self._register_on_all(address, first, undo, managed=True)})
            undo.pop_all()
        return address

    def unregister(self, addresses: Iterable[int], *, managed: bool = False) -> None:
        """All of them, or none. When it returns, no peer or batch touches them again."""
        with self._lock:
            leaving = {}
            for address in addresses:
                region = self._regions.get(address)
                if region is None or region.managed != managed:
                    raise NotRegistered(
                        f"no registration starts at {address:#x}; pass an address that "
                        "register_memory was given"
                    )
                leaving[address] = region
        self._batches.wait_until_unused((at, region.length) for at, region in leaving.items())
        self._remove(leaving)

    def close(self) -> None:
        """Unregister everything, since a device cannot keep the caller's memory alive."""
        with self._lock:
            leaving = self._regions.copy()
        self._remove(leaving)

    def check_local(self, requests: Plan, stream_of: Callable[[int], int] = current_stream) -> None:
        """Raise unless this process can use each range, and find those that are on a GPU.

        The requests then follow the work that `stream_of` that GPU has by now.
        """
        storing = requests.opcode == opcodes.READ
        if others := requests.locate(self._usable[storing], stream_of):
            space = AddressSpace(BadArgument)
            for address, length in others:
                space.check(address, length, storing)

    def buffer_at(self, address: int, length: int, *, storing: bool) -> Data:
        """This process's memory, as data. Registered host memory is quick to check."""
        opcode = opcodes.READ if storing else opcodes.WRITE
        self.check_local(plan := Plan.of_addresses(opcode, (address,), (0,), (length,)))
        return Pointer(address, length) if plan.on_accelerator else Buffer.at(address, length)

    def _register_on_all(
        self, address: int, first: Segment, undo: ExitStack, *, managed: bool
    ) -> tuple[_Region, str]:
        """Also returns its record for peers."""
        segments = [undo.enter_context(first)]
        for device in self._devices[1:]:
            segments.append(undo.enter_context(device.register(first.buffer, first.access)))
        tickets = [segment.grant() for segment in segments]
        tokens = (number for ticket in tickets for number in (ticket.id, ticket.token_value))
        record = record_format(len(segments)).pack(
            address, first.size, time.monotonic(), "w" in first.access, tickets[0].address, *tokens
        )
        return _Region(managed, tuple(segments)), record.hex()

    def _add(self, made: dict[int, tuple[_Region, str]]) -> None:
        with self._lock:
            for address, (region, record) in made.items():
                self._regions[address] = region
                self._taken.replace(address, region.length)
                self._server.put(address, region.length, record)
                if (first := region.segments[0]).device == HOST:
                    self._usable[False].replace(address, region.length)
                    if "w" in first.access:
                        self._usable[True].replace(address, region.length)
            self._server.describe(first=next(iter(self._regions), 0))

    def _remove(self, leaving: dict[int, _Region]) -> None:
        """If a stopped peer makes this time out, they stay listed, so that it can be repeated."""
        try:
            with self._timer.waiting_for("a peer on this host that is stopped in mid-copy"):
                for region in leaving.values():
                    for segment in region.segments:
                        segment.close()
        except Timeout:
            raise Timeout(
                f"a peer on this host has been stopped in mid-copy for {self._devices[0].timeout:g}"
                " s (SOFTUB_TIMEOUT); keep the memory unused until that process resumes or ends"
            ) from None
        with self._changing, self._lock:
            for address, region in leaving.items():
                # Another thread may have been unregistering it too.
                if self._regions.get(address) is region:
                    del self._regions[address]
                    self._server.erase(address)
                    for ranges in self._taken, *self._usable.values():
                        ranges.erase(address)
            self._server.describe(first=next(iter(self._regions), 0))

    def _check_room(self, count: int) -> None:
        if len(self._regions) + count > MAX_REGIONS:
            raise LimitReached(
                f"an engine holds at most {MAX_REGIONS:,} registrations; register larger buffers"
            )

    def _check_free(self, address: int, length: int) -> None:
        if other := self._taken.overlapping(address, length):
            raise Overlap(
                f"{describe_range(address, length)} overlap {describe_range(*other)}, which are "
                "registered already"
            )
