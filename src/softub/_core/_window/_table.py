"""What locks, counters and barriers share: words of remote memory, heartbeats and waiting.

The holder of a word increments a heartbeat in its low bits. Waiters evict it once the Home says it
is dead, or once the word has been unchanged for one lease by their own clock, so no two clocks are
ever compared. Every change to such a word is a compare-and-swap, so an evicted process that resumes
cannot overwrite it.
"""

import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Final, Protocol, TypeAlias, TypeVar, cast

from softub._base import Error, InvalidSetting, LockLost, Timeout, Unsupported
from softub._core import _native, _opcodes
from softub._core._buffers import Data
from softub._core._clock import VirtualClock
from softub._core._executor import take_error
from softub._core._remote import RemoteSegment
from softub._core._waiting import Wait, deadline_after, seconds_of
from softub._core._window._holds import ANSWER_TIME, Homes, Striped
from softub._core._window._uncached import UncachedSegment, UncachedWindow

BEATS: Final = 0xFFF
# The signature, the lease in nanoseconds, and two words for each kind's own use.
HEADER: Final = 32

_MAGIC, _VERSION = 0x5B5C_4C4B, 1
_KINDS = ("Lock", "SharedWindow", "Barrier")
_BEATS_IN_A_LEASE = 8
_LONGEST_SLEEP = 0.01
# How often a waiter asks the Home about each of up to `_CROWD` words. With more, it asks less.
_ASK_INTERVAL, _CROWD = 0.05, 16

_T = TypeVar("_T")


class Memory(Protocol):
    """A RemoteSegment, or a Striped with these methods of one."""

    @property
    def size(self) -> int: ...
    def read(self, nbytes: int, offset: int = 0) -> bytes: ...
    def write(self, data: Data, offset: int = 0) -> None: ...
    def fetch_add(self, offset: int, value: int) -> int: ...
    def compare_swap(self, offset: int, expected: int, desired: int) -> int: ...


# Either kind also stops when it is garbage-collected.
Heartbeat: TypeAlias = "_native.Heartbeat | _ThreadHeartbeat"


class DeadlinePassed(Timeout):
    """The caller's timeout ended while the Home owed an answer."""


class _Deadline(threading.local):
    at = math.inf

    @contextmanager
    def lowered_to(self, deadline: float) -> Iterator[None]:
        before, self.at = self.at, min(self.at, deadline)
        try:
            yield
        finally:
            self.at = before


class Place:
    """Some bytes of a Memory, and the clock by which its user waits."""

    def __init__(self, kind: str, memory: Memory, offset: int, size: int) -> None:
        if not hasattr(memory, "compare_swap") or isinstance(memory, UncachedWindow):
            raise TypeError(
                f"a {kind} needs a RemoteSegment or a pool's Region, got {type(memory).__name__}; "
                "even the Home imports a ticket for it"
            )
        if getattr(memory, "on_accelerator", False):
            raise Unsupported(
                f"a {kind} needs atomics, which GPU memory does not have; put it in host memory"
            )
        offset = operator.index(offset)
        if offset % 8 or not 0 <= offset <= memory.size - size:
            raise ValueError(
                f"a {kind} needs {size:,} bytes at a multiple of 8, which offset {offset:,} of "
                f"{memory.size:,} bytes does not give"
            )
        self.offset = offset
        self.name = f"the {kind} at offset {offset:,} of {memory!r}"
        # TP bypass resends nothing, which would leave an atomic in doubt.
        self.memory = memory._remote if isinstance(memory, UncachedSegment) else memory
        self.device = cast("Striped", self.memory)._device
        self.clock = self.device._clock
        self.grace = self.device.timeout
        self.longest_sleep = _LONGEST_SLEEP
        self._deadline = _Deadline()
        self._can_be_limited = not isinstance(self.clock, VirtualClock)

    def seconds(self, timeout: Wait) -> float | None:
        return seconds_of(timeout, self.grace)

    def limited(self, timeout: Wait) -> AbstractContextManager[None]:
        """Have this thread's accesses raise DeadlinePassed when the caller's own timeout ends."""
        if timeout is ... or timeout is None or not self._can_be_limited:
            return nullcontext()
        return self._deadline.lowered_to(deadline_after(timeout, self.clock.now()))

    @contextmanager
    def cleaning_up(self, cause: object) -> Iterator[None]:
        """After Ctrl-C, a silent Home is not waited for. It then takes this user for dead."""
        if not isinstance(cause, KeyboardInterrupt):
            yield
            return
        with self.limited(0), suppress(DeadlinePassed):
            yield

    def read(self, nbytes: int, position: int = 0) -> bytes:
        if not self._is_posted_in_time():
            return self._access(self.memory.read, nbytes, self.offset + position)
        out = bytearray(nbytes)
        self._in_time(_opcodes.READ, out, self.offset + position)
        return bytes(out)

    def _is_posted_in_time(self) -> bool:
        return self._deadline.at != math.inf and isinstance(self.memory, RemoteSegment)

    def _access(self, call: Callable[..., _T], *arguments: object) -> _T:
        """A call of the memory's own, which a Striped keeps to the deadline by itself."""
        if self._deadline.at == math.inf or isinstance(self.memory, RemoteSegment):
            return call(*arguments)
        try:
            with cast("Striped", self.memory)._impatient(self._seconds_left()):
                return call(*arguments)
        except Timeout:
            raise self._silent() from None

    def _seconds_left(self) -> float:
        return max(self._deadline.at - self.clock.now(), ANSWER_TIME)

    def _silent(self) -> DeadlinePassed:
        return DeadlinePassed(f"the Home of {self.name} is silent, and the timeout has passed")

    def _in_time(self, opcode: int, data: Data, offset: int, function: int = 0) -> int:
        seconds = self._seconds_left()
        jetty, remote = self.device._private_jetty(), cast("RemoteSegment", self.memory)
        try:
            jetty._post(remote, opcode, data, offset, None, 0, False, True, function)
            done = jetty._collector._wait(1, seconds)
        finally:
            jetty._close()
        if not done:
            raise self._silent()
        if done[0].error is not None:
            raise take_error(done[0])
        return done[0].value or 0

    def poll(self, remaining: Callable[[], int], timeout: float | None) -> bool:
        """Call `remaining` until it returns 0. False if the time is up first."""
        clock = self.clock
        changed = clock.now()
        deadline = deadline_after(timeout, changed)
        last = None
        while left := remaining():
            now = clock.now()
            if now >= deadline:
                return False
            if left != last:
                last, changed = left, now
            # So a wait ends at most an eighth late, and a long one costs next to nothing.
            pause = max(clock.grain, min((now - changed) / 8, self.longest_sleep))
            clock.sleep(min(pause, deadline - now))
        return True


@dataclass
class _Watch:
    """What a waiter knows of one word."""

    word: int
    seen_at: float
    asked_at: float
    # For how long it has been unchanged.
    silence: float = 0.0


class Table(Place):
    """A header, and after it words with heartbeats. Positions count from its start."""

    def __init__(
        self, kind: str, memory: Memory, offset: int, size: int, lease: float | None, shape: int = 0
    ) -> None:
        super().__init__(kind, memory, offset, size)
        if lease is not None and not 1e-6 <= lease <= 86_400:
            raise ValueError(f"lease must be from a microsecond to a day, in seconds, got {lease}")
        self.homes = Homes(cast("Striped", self.memory), self.offset, size)
        self._sign(kind, shape)
        wanted = round((lease or self.grace) * 1e9)
        agreed = self.swap(8, 0, wanted) or wanted
        self.lease = agreed / 1e9
        if lease is not None and agreed != wanted:
            raise InvalidSetting(
                f"{self.name} has a lease of {self.lease:g} s, not {lease:g}; leave lease out, or "
                "give the same one everywhere"
            )
        self.longest_sleep = min(_LONGEST_SLEEP, self.lease / _BEATS_IN_A_LEASE)
        self._ask_interval = min(_ASK_INTERVAL, min(self.lease, self.grace) / _BEATS_IN_A_LEASE)
        self.grace = max(self.grace, self.lease)
        self._watches: dict[int, _Watch] = {}
        self._watches_lock = threading.Lock()

    def write(self, data: bytes, position: int) -> None:
        is_limited = self._is_posted_in_time()
        write = partial(self._in_time, _opcodes.WRITE) if is_limited else self.memory.write
        self._unbarred(write, data, self.offset + position)

    def add(self, position: int, amount: int) -> int:
        if self._is_posted_in_time():
            return self._atomic_in_time("add", position, amount)
        return self._unbarred(self.memory.fetch_add, self.offset + position, amount)

    def swap(self, position: int, expected: int, desired: int) -> int:
        if self._is_posted_in_time():
            return self._atomic_in_time("compare_swap", position, desired, expected)
        return self._unbarred(self.memory.compare_swap, self.offset + position, expected, desired)

    def change(self, position: int, word: int, desired: int) -> bool:
        """Replace `word`, ignoring its heartbeat bits. False if its other bits have changed."""
        seen = word
        while seen & ~BEATS == word & ~BEATS:
            # The change also increments the heartbeat, unless it frees the word.
            after = desired and desired & ~BEATS | (seen + 1) & BEATS
            expected, seen = seen, self.swap(position, seen, after)
            if seen == expected:
                return True
        return False

    def heartbeat(self, position: int, word: int, owner: int) -> Heartbeat:
        """Increment a word's heartbeat for as long as its `owner` bits stay unchanged."""
        offset, interval = self.offset + position, self.lease / _BEATS_IN_A_LEASE
        if isinstance(self.memory, RemoteSegment):
            return _native.Heartbeat(self.memory, offset, word, BEATS, owner, interval)
        return _ThreadHeartbeat(self.memory, offset, word, owner, interval)

    def silence(self, position: int, word: int, limit: float) -> float:
        """Record that `word` was just read there, and return for how long it has been unchanged.

        It takes several calls to reach `limit`, since a long gap may be this process's own stop.
        """
        # No beat that goes as a packet can land while the Home is stopped.
        longest_step = 0.0 if self.homes.is_silent() else limit / 4
        with self._watches_lock:
            now = self.clock.now()
            watch = self._watches.get(position)
            if watch is None or watch.word & ~BEATS != word & ~BEATS:
                watch = self._watches[position] = _Watch(word, now, now)
            step = min(now - watch.seen_at, longest_step)
            watch.silence = watch.silence + step if word == watch.word else 0.0
            watch.word, watch.seen_at = word, now
            return watch.silence

    def is_time_to_ask(self, position: int, crowd: int) -> bool:
        """Of a word that `silence` has seen, as one of `crowd` that the caller waits for."""
        watch, now = self._watches[position], self.clock.now()
        if now - watch.asked_at < self._ask_interval * max(1, crowd / _CROWD):
            return False
        watch.asked_at = now
        return True

    def _atomic_in_time(
        self, op: str, position: int, value: int, expected: int | None = None
    ) -> int:
        base = cast("RemoteSegment", self.memory)._ticket.address
        request = _opcodes.encode_atomic(op, base, self.offset + position, value, expected, 8)
        return self._unbarred(self._in_time, *request)

    def _unbarred(self, change: Callable[..., _T], *arguments: object) -> _T:
        """A device that has lost one claim must still be able to end it, and to use its others."""
        # Each time, the bar may be a new one.
        for _ in range(3):
            try:
                return self._access(change, *arguments)
            except LockLost:
                self.homes.exempt()
        return self._access(change, *arguments)

    def _sign(self, kind: str, shape: int) -> None:
        wanted = _MAGIC << 32 | _VERSION << 24 | _KINDS.index(kind) << 16 | shape
        found = self.swap(0, 0, wanted) or wanted
        if found == wanted:
            return
        if found >> 32 != _MAGIC:
            why = "those bytes hold something else; give it zeroed memory of its own"
        elif found >> 24 != wanted >> 24:
            why = "another version of softub made it; run the same one everywhere"
        elif found >> 16 != wanted >> 16:
            why = "a lock or barrier of another kind is there; give each its own offset"
        else:
            why = f"it is for {found & 0xFFFF} parties, not {shape}; give all the same number"
        raise InvalidSetting(f"cannot use {self.name}: {why}")


class _ThreadHeartbeat:
    """For memory such as a pool's, where only its own methods know where a word is."""

    def __init__(self, memory: Memory, offset: int, word: int, owner: int, interval: float) -> None:
        stopped = threading.Event()
        self._finalizer = weakref.finalize(self, stopped.set)

        def beat(seen: int) -> None:
            pause = interval
            while not stopped.wait(pause) and not (seen ^ word) & owner:
                pause = interval
                with suppress(Error):
                    after = seen & ~BEATS | (seen + 1) & BEATS
                    found = memory.compare_swap(offset, seen, after)
                    seen, pause = (after, interval) if found == seen else (found, 0)

        threading.Thread(target=beat, args=(word,), name="softub heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._finalizer()
