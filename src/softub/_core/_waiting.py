"""Deadlines, and waiting for completions in asyncio."""

import math
from types import EllipsisType
from typing import TYPE_CHECKING, TypeAlias

from softub._core import _native
from softub._core._completion import Completion

if TYPE_CHECKING:
    import asyncio

# A wait that is given no timeout lasts this much longer than the grace.
DEFAULT_WAIT = 30.0
# Seconds; None for no limit; or `...` for that default.
Wait: TypeAlias = float | EllipsisType | None


def seconds_of(timeout: Wait, grace: float) -> float | None:
    if timeout is ...:
        return grace + DEFAULT_WAIT
    return checked_timeout(timeout)


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and (math.isnan(timeout) or timeout < 0):
        raise ValueError(f"timeout must be 0 or more seconds, or None for no limit, got {timeout}")
    return timeout


def deadline_after(timeout: float | None, now: float) -> float:
    checked_timeout(timeout)
    return math.inf if timeout is None else now + timeout


class _Notifier:
    """Wakes the tasks of one loop that wait on one device, through a descriptor that they share."""

    def __init__(self, device: _native.Device) -> None:
        self.event = _native.Wakeup(device)
        self.waiters: dict[int, asyncio.Event] = {}

    def notify(self) -> None:
        for queue in self.event.take():
            if queue in self.waiters:
                self.waiters[queue].set()


_notifiers: dict[tuple["asyncio.AbstractEventLoop", _native.Device], _Notifier] = {}


async def completions(
    device: _native.Device, queue: _native.CompletionQueue, count: int
) -> list[Completion]:
    """Wait for `count` completions. Only one task may do so on a queue at a time."""
    import asyncio  # which takes longer to import than all of softub

    loop = asyncio.get_running_loop()
    while len(done := queue._wait(count, 0)) < count:
        notifier = _notifiers.get((loop, device)) or _Notifier(device)
        number = queue._watch(count, notifier.event)
        if not notifier.waiters:
            loop.add_reader(notifier.event.fileno(), notifier.notify)
            _notifiers[loop, device] = notifier
        fired = notifier.waiters[number] = asyncio.Event()
        try:
            await fired.wait()
        finally:
            del notifier.waiters[number]
            if not notifier.waiters:
                del _notifiers[loop, device]
                loop.remove_reader(notifier.event.fileno())
    return done
