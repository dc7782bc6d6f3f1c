"""Deadlines, and waiting for completions in asyncio."""

import math

from softub import _native
from softub._completion import Completion

DEFAULT_WAIT = 30.0


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and (math.isnan(timeout) or timeout < 0):
        raise ValueError(f"timeout must be 0 or more seconds, or None for no limit, got {timeout}")
    return timeout


async def completions(jetty: _native.Jetty, count: int) -> list[Completion]:
    """Wait for `count` completions. Only one task may do so on a Jetty at a time."""
    import asyncio  # which takes longer to import than all of softub

    loop = asyncio.get_running_loop()
    while len(done := jetty._wait(count, 0)) < count:
        event = jetty._arm(count)
        fired = asyncio.Event()
        loop.add_reader(event.fileno(), fired.set)
        try:
            await fired.wait()
        finally:
            loop.remove_reader(event.fileno())
    return done
