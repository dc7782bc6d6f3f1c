"""Deadlines, and waiting for completions in asyncio."""

import math
from typing import TYPE_CHECKING

from softub._core import _native
from softub._core._completion import Completion

if TYPE_CHECKING:
    import asyncio

DEFAULT_WAIT = 30.0


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and (math.isnan(timeout) or timeout < 0):
        raise ValueError(f"timeout must be 0 or more seconds, or None for no limit, got {timeout}")
    return timeout


def deadline_after(timeout: float | None, now: float) -> float:
    checked_timeout(timeout)
    return math.inf if timeout is None else now + timeout


class _Bell:
    """Wakes the tasks of one loop that wait on one device, through a descriptor that they share."""

    def __init__(self, device: _native.Device) -> None:
        self.event = _native.Wakeup(device)
        self.waiters: dict[int, asyncio.Event] = {}

    def ring(self) -> None:
        for queue in self.event.take():
            if queue in self.waiters:
                self.waiters[queue].set()


_bells: dict[tuple["asyncio.AbstractEventLoop", _native.Device], _Bell] = {}


async def completions(
    device: _native.Device, queue: _native.CompletionQueue, count: int
) -> list[Completion]:
    """Wait for `count` completions. Only one task may do so on a queue at a time."""
    import asyncio  # which takes longer to import than all of softub

    loop = asyncio.get_running_loop()
    while len(done := queue._wait(count, 0)) < count:
        bell = _bells.get((loop, device)) or _Bell(device)
        number = queue._watch(count, bell.event)
        if not bell.waiters:
            loop.add_reader(bell.event.fileno(), bell.ring)
            _bells[loop, device] = bell
        fired = bell.waiters[number] = asyncio.Event()
        try:
            await fired.wait()
        finally:
            del bell.waiters[number]
            if not bell.waiters:
                del _bells[loop, device]
                loop.remove_reader(bell.event.fileno())
    return done
