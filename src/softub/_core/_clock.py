"""A device's time, which is the host's or a simulation's."""

import math
import time

from softub._core import _native

_SECOND = 10**12


class Clock:
    # The shortest sleep that is worth taking, in seconds.
    grain = 20e-6

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class VirtualClock(Clock):
    grain = 1e-6

    def __init__(self, network: _native.Network) -> None:
        self._network = network

    def now(self) -> float:
        return self._network.now / _SECOND

    def sleep(self, seconds: float) -> None:
        self._network.run_for(math.ceil(seconds * _SECOND))
