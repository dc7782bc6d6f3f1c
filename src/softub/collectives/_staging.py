"""Copying data to where another core will read it."""

import time

from softub import _native
from softub.collectives._calls import Bytes

# Shorter copies are too quick to time, and for the way they are made to matter.
_LONG = 128 << 10
_TRIALS = 4
_PERIOD = 256
# A reader pays for streamed data too, since it must fetch them from memory.
_HANDICAP = 1.5


class Stager:
    """Chooses between plain and streaming stores, by timing a few of each now and then.

    Plain stores win between cores that share a cache. Between others they must first take each
    line back from its reader, which can be four times slower. Nothing tells a virtual machine
    which of the two it has, and its host may change that at any time.
    """

    def __init__(self) -> None:
        self._turn = 0
        # The seconds that a byte took in each trial: the plain ones, and then the streamed.
        self._costs = [0.0] * 2 * _TRIALS
        self._streams = False

    def copy(self, out: Bytes, data: Bytes) -> None:
        if len(data) < _LONG:
            out[:] = data
            return
        turn, self._turn = self._turn, (self._turn + 1) % _PERIOD
        is_trial = turn < len(self._costs)
        started = time.perf_counter()
        if turn >= _TRIALS if is_trial else self._streams:
            _native.stream_copy(out, data)
        else:
            out[:] = data
        if is_trial:
            self._costs[turn] = (time.perf_counter() - started) / len(data)
            # The least, since a page fault or another process can slow any one of them.
            self._streams = min(self._costs[:_TRIALS]) > _HANDICAP * min(self._costs[_TRIALS:])
