"""Timing a wait, so that this process's own pause is not held against what it waits for."""

import time

# A longer gap between two readings means that this process was stopped.
_MAX_LAP = 1.5


class Stopwatch:
    """Read it often."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._total = 0.0

    def lap(self) -> float:
        """The seconds since the last reading."""
        before, self._read_at = self._read_at, time.monotonic()
        lap = min(self._read_at - before, _MAX_LAP)
        self._total += lap
        return lap

    def total(self) -> float:
        self.lap()
        return self._total
