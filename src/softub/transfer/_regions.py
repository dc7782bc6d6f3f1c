"""The memory that an engine lends: one segment for each registration on each device."""

import threading
import time
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

from softub._base import LimitReached, Timeout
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

MAX_REGIONS = 16_384


@dataclass(frozen=True)
class _Region:
    length: int
    writable: bool
    managed: bool
    segments: list[Segment]
    tickets: list[str] = field(repr=False)
    # Its `time.monotonic()`.
    registered: float

    @property
    def on_host(self) -> bool:
        return self.segments[0].device == HOST


class Regions:
    def __init__(self, devices: Sequence[Device], batches: Batches, timer: Timer) -> None:
        self._devices = devices
        self._batches = batches
        self._timer = timer
        # Held through a change, but not while it waits for peers' copies to end.
        self._changing = threading.Lock()
        # Held only to touch the tables, so that transfers and handshakes never wait for one.
        self._lock = threading.Lock()
        self._regions: dict[int, _Region] = {}
        self._starts: list[int] = []
        self._generation = 0
        # The host's, by whether they are to be stored in. Made on first use after each change.
        self._usable: dict[bool, AddressRanges] = {}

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
                made[address] = self._register_on_all(first, undo, managed=False)
            self._add(made)
            undo.pop_all()

    def allocate(self, length: int) -> int:
        """Make and register memory that peers on this host can map."""
        with self._changing, ExitStack() as undo:
            self._check_room(1)
            first = self._devices[0].alloc(length, "rw")
            region = self._register_on_all(first, undo, managed=True)
            address = Buffer.borrow(first.buffer, False).address
            self._check_free(address, length)
            self._add({address: region})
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
        if (usable := self._usable.get(storing)) is None:
            with self._lock:
                every = ((start, self._regions[start]) for start in self._starts)
                listed = ((start, each) for start, each in every if each.on_host)
                usable = self._usable[storing] = AddressRanges(
                    [(start, each.length) for start, each in listed if each.writable or not storing]
                )
        if others := requests.locate(usable, stream_of):
            space = AddressSpace(BadArgument)
            for address, length in others:
                space.check(address, length, storing)

    def buffer_at(self, address: int, length: int, *, storing: bool) -> Data:
        """This process's memory, as data. Registered host memory is quick to check."""
        opcode = opcodes.READ if storing else opcodes.WRITE
        self.check_local(plan := Plan.of_addresses(opcode, (address,), (0,), (length,)))
        return Pointer(address, length) if plan.on_accelerator else Buffer.at(address, length)

    def describe(self) -> dict[str, object]:
        """For peers, with the oldest first."""
        with self._lock:
            regions = [[at, r.length, r.tickets, r.registered] for at, r in self._regions.items()]
            return {"generation": self._generation, "regions": regions}

    def _register_on_all(self, first: Segment, undo: ExitStack, *, managed: bool) -> _Region:
        segments = [undo.enter_context(first)]
        for device in self._devices[1:]:
            segments.append(undo.enter_context(device.register(first.buffer, first.access)))
        tickets = [str(segment.grant()) for segment in segments]
        writable = "w" in first.access
        return _Region(first.size, writable, managed, segments, tickets, time.monotonic())

    def _add(self, made: dict[int, _Region]) -> None:
        with self._lock:
            self._regions.update(made)
            for address in made:
                insort(self._starts, address)
            self._generation += 1
            self._usable.clear()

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
                    del self._starts[bisect_right(self._starts, address) - 1]
            self._generation += 1
            self._usable.clear()

    def _check_room(self, count: int) -> None:
        if len(self._regions) + count > MAX_REGIONS:
            raise LimitReached(
                f"an engine holds at most {MAX_REGIONS:,} registrations; register larger buffers"
            )

    def _check_free(self, address: int, length: int) -> None:
        if index := bisect_right(self._starts, address + length - 1):
            region = self._regions[start := self._starts[index - 1]]
            if start + region.length > address:
                raise Overlap(
                    f"{describe_range(address, length)} overlap "
                    f"{describe_range(start, region.length)}, which are registered already"
                )
