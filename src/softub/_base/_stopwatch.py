"""Timing a wait for another process."""

import time

# How often a wait looks at its stopwatch.
TICK = 0.1
_PAUSE = 1.0


class Stopwatch:
    """The seconds since it was made, less those in which this process was itself paused.

    Read it every TICK. A gap of `pause` or more is taken for a pause, which is no peer's fault.
    """

    __slots__ = ("_last", "_pause", "_total")

    def __init__(self, pause: float = _PAUSE) -> None:
        self._pause = pause
        self._last = time.monotonic()
        self._total = 0.0

    def read(self) -> float:
        now = time.monotonic()
        gap, self._last = now - self._last, now
        self._total += gap if gap < self._pause else TICK
        return self._total
