"""Completion queues: where the completions of one Jetty, or of several, are collected."""

import operator
import weakref
from typing import TYPE_CHECKING, Self

from softub._base import Timeout, close_all, public
from softub._core import _native, _waiting
from softub._core._completion import Completion

if TYPE_CHECKING:
    import asyncio

    from softub._core._device import Device
    from softub._core._jetty import Jetty

_MAX_COUNT = (1 << 31) - 1
_MAX_WITHIN = 3600


@public("softub")
class CompletionQueue(_native.CompletionQueue):
    """The completions of several Jetties. Get one from `Device.create_completion_queue`.

    It holds whatever its Jetties complete, so it cannot overflow.
    """

    __slots__ = ("_async_lock", "_capacity", "_default_wait", "_device", "_jetties", "_name")

    def __init__(self, device: "Device", capacity: int | None = None) -> None:
        """With a `capacity`, it belongs to one Jetty, which never has more completions."""
        super().__init__(device._native, capacity is None)
        self._device = device
        self._capacity = capacity or _MAX_COUNT
        self._default_wait = _waiting.seconds_of(..., device.timeout)
        self._name = "a completion queue"
        self._jetties: weakref.WeakSet[Jetty] = weakref.WeakSet()
        self._async_lock: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    def poll(self) -> list[Completion]:
        """Return the completions that are ready, without waiting."""
        return self._poll()

    def wait(self, count: int = 1, timeout: _waiting.Wait = ...) -> list[Completion]:
        """Return the next `count` completions, or raise Timeout and leave them all in the queue."""
        timeout = self._default_wait if timeout is ... else _waiting.checked_timeout(timeout)
        done = self._wait(self._checked_count(count), timeout)
        if len(done) < count:
            raise self._timeout_error(count, timeout)
        return done

    async def wait_async(self, count: int = 1, timeout: _waiting.Wait = ...) -> list[Completion]:
        """As `wait`. Tasks that wait together are served in turn, and cancelling loses nothing."""
        import asyncio

        count = self._checked_count(count)
        timeout = _waiting.seconds_of(timeout, self._device.timeout)
        # A lock belongs to the first loop that waits for it.
        loop = asyncio.get_running_loop()
        if self._async_lock is None or self._async_lock[0] is not loop:
            self._async_lock = loop, asyncio.Lock()
        try:
            async with asyncio.timeout(timeout), self._async_lock[1]:
                return await _waiting.completions(self._device._native, self, count)
        except TimeoutError:
            raise self._timeout_error(count, timeout) from None

    def fileno(self) -> int:
        """The descriptor that `arm` makes readable, for select, poll or epoll. Do not read it."""
        return self._fileno()

    def arm(self, count: int = 1, *, within: float | None = None, solicited: bool = False) -> None:
        """Clear `fileno()`, and make it readable once `count` completions are waiting.

        With `within`, fewer will do when the first has waited that many seconds. With `solicited`,
        only solicited receives and failures count. Those that are already waiting count too, so
        nothing is missed between `poll` and `arm`.
        """
        if within is not None and not 0 < within <= _MAX_WITHIN:
            raise ValueError(
                f"within must be above 0 and at most {_MAX_WITHIN:,} seconds, got {within}"
            )
        if self._async_lock is not None and self._async_lock[1].locked():
            raise RuntimeError("cannot arm a queue while a task is in its wait_async()")
        self._arm(self._checked_count(count, low=1), bool(solicited), within)

    def close(self) -> None:
        """Close it and its Jetties."""
        close_all(self._jetties)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _checked_count(self, count: int, low: int = 0) -> int:
        if not low <= operator.index(count) <= self._capacity:
            raise ValueError(
                f"count must be from {low} to {self._capacity:,}, the most completions that "
                f"{self._name} holds, got {count}"
            )
        return count

    def _timeout_error(self, count: int, timeout: float | None) -> Timeout:
        return Timeout(
            f"wait on {self._name}: fewer than {count} completions came in {timeout:g} s; "
            "poll() returns those that did, or wait again"
        )

    def __repr__(self) -> str:
        return f"<CompletionQueue of {len(self._jetties)} Jetties>"
