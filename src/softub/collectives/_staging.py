"""Copying data to where another core will read it."""

import math
import time

from softub._core import stream_copy
from softub.collectives._calls import Bytes

# Shorter copies are too quick to time, and for the way they are made to matter.
_LONG = 128 << 10
# Which trials stream. Sources are cold and warm in turn or in runs, and each way gets both.
_TRIALS = (False, True, True, False) * 2
_PERIOD = 256
# A reader pays for streamed data too, since it must fetch them from memory.
_PENALTY = 1.5
# A collective that stages more than this has outgrown the caches, and streaming always wins.
_CACHED = 4 << 20


class Stager:
    """Chooses between plain and streaming stores, by timing a few of each now and then.

    Plain stores win between cores that share a cache. Between others they must first take each
    line back from its reader, which can be four times slower. Nothing tells a virtual machine
    which of the two it has, and its host may change that at any time.
    """

    def __init__(self) -> None:
        self._staged = 0
        self._turn = 0
        # The least seconds that a byte took in the latest trials, by whether it was streamed.
        # The least, since a page fault or another process can slow any one of them.
        self._costs = [math.inf, math.inf]

    def end_collective(self) -> None:
        self._staged = 0

    def copy(self, out: Bytes, data: Bytes) -> None:
        if len(data) < _LONG:
            out[:] = data
            return
        self._staged += len(data)
        if self._staged > _CACHED:
            stream_copy(out, data)
            return
        turn, self._turn = self._turn, (self._turn + 1) % _PERIOD
        if turn == 0:
            self._costs = [math.inf, math.inf]
        is_trial = turn < len(_TRIALS)
        streams = _TRIALS[turn] if is_trial else self._costs[False] > _PENALTY * self._costs[True]
        started = time.perf_counter()
        if streams:
            stream_copy(out, data)
        else:
            out[:] = data
        if is_trial:
            cost = (time.perf_counter() - started) / len(data)
            self._costs[streams] = min(self._costs[streams], cost)
