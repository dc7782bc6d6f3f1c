"""What locks, counters and barriers share: words of remote memory, heartbeats and waiting.

The holder of a word increments a heartbeat in its low bits. Waiters evict it if that stays
unchanged for one lease by their own clock, so no two clocks are ever compared. Every change to such
a word is a compare-and-swap, so an evicted process that resumes cannot overwrite it.
"""

import operator
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Final, Protocol, TypeAlias

from softub._base import Error, InvalidSetting
from softub._core import _native
from softub._core._buffers import Data
from softub._core._clock import Clock
from softub._core._remote import RemoteSegment
from softub._core._waiting import deadline_after
from softub._core._window._uncached import UncachedSegment, UncachedWindow

BEATS: Final = 0xFFF
# The signature, the lease in nanoseconds, and two words for each kind's own use.
HEADER: Final = 32

_MAGIC, _VERSION = 0x5B5C_4C4B, 1
_KINDS = ("Lock", "SharedWindow", "Barrier")
_DEFAULT_LEASE = 5.0
_BEATS_IN_A_LEASE = 8
_LONGEST_SLEEP = 0.01


class Memory(Protocol):
    """A RemoteSegment, or anything else with these methods of one."""

    @property
    def size(self) -> int: ...
    def read(self, nbytes: int, offset: int = 0) -> bytes: ...
    def write(self, data: Data, offset: int = 0) -> None: ...
    def fetch_add(self, offset: int, value: int) -> int: ...
    def compare_swap(self, offset: int, expected: int, desired: int) -> int: ...


# Either kind also stops when it is garbage-collected.
Heartbeat: TypeAlias = "_native.Heartbeat | _ThreadHeartbeat"


class Place:
    """Some bytes of a Memory, and the clock by which its user waits."""

    def __init__(self, kind: str, memory: Memory, offset: int, size: int) -> None:
        if not hasattr(memory, "compare_swap") or isinstance(memory, UncachedWindow):
            raise TypeError(
                f"a {kind} needs a RemoteSegment or a pool's Region, got {type(memory).__name__}; "
                "even the Home imports a ticket for it"
            )
        offset = operator.index(offset)
        if offset % 8 or not 0 <= offset <= memory.size - size:
            raise ValueError(
                f"a {kind} needs {size:,} bytes at a multiple of 8, which offset {offset:,} of "
                f"{memory.size:,} bytes does not give"
            )
        self.memory = memory
        self.offset = offset
        self.name = f"the {kind} at offset {offset:,} of {memory!r}"
        remote = memory._remote if isinstance(memory, UncachedSegment) else memory
        self.remote = remote if isinstance(remote, RemoteSegment) else None
        self.clock = self.remote._device._clock if self.remote else Clock()
        self.longest_sleep = _LONGEST_SLEEP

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


class Table(Place):
    """A header, and after it words with heartbeats. Positions count from its start."""

    def __init__(
        self, kind: str, memory: Memory, offset: int, size: int, lease: float | None, shape: int = 0
    ) -> None:
        super().__init__(kind, memory, offset, size)
        if lease is not None and not 1e-6 <= lease <= 86_400:
            raise ValueError(f"lease must be from a microsecond to a day, in seconds, got {lease}")
        self._sign(kind, shape)
        default = self.remote._device.timeout if self.remote else _DEFAULT_LEASE
        wanted = round((lease or default) * 1e9)
        agreed = self.swap(8, 0, wanted) or wanted
        self.lease = agreed / 1e9
        if lease is not None and agreed != wanted:
            raise InvalidSetting(
                f"{self.name} has a lease of {self.lease:g} s, not {lease:g}; leave lease out, or "
                "give the same one everywhere"
            )
        self.longest_sleep = min(_LONGEST_SLEEP, self.lease / _BEATS_IN_A_LEASE)
        # For each position: the word last seen there, when, and for how long it was unchanged.
        self._seen: dict[int, tuple[int, float, float]] = {}
        self._seen_lock = threading.Lock()

    def read(self, nbytes: int, position: int = 0) -> bytes:
        return self.memory.read(nbytes, self.offset + position)

    def swap(self, position: int, expected: int, desired: int) -> int:
        return self.memory.compare_swap(self.offset + position, expected, desired)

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
        if self.remote:
            return _native.Heartbeat(self.remote, offset, word, BEATS, owner, interval)
        return _ThreadHeartbeat(self.memory, offset, word, owner, interval)

    def has_expired(self, position: int, word: int) -> bool:
        """Record that `word` was just read there. True if it has been unchanged for a lease."""
        with self._seen_lock:
            now = self.clock.now()
            before, then, silence = self._seen.get(position, (None, now, 0.0))
            # A long gap may be this process's own stop, or the Home's, when no beat could land.
            silence = silence + min(now - then, self.lease / 4) if word == before else 0.0
            self._seen[position] = word, now, silence
        return silence >= self.lease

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
