"""Using the pool's directory without waiting long for it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from softub._base import Error, Stopwatch
from softub._coord import StoreError, in_background
from softub.memory import Pool, Region, Silent

# The seconds after which the directory counts as silent. They cover a whole allocation.
_MAX_WAIT = 2.0
_POLL_INTERVAL = 0.1

_T = TypeVar("_T")


class DirectorySilent(Silent):
    def __init__(self, over: threading.Event) -> None:
        super().__init__("the pool's directory", over)


class DirectoryCalls:
    """Each runs in a thread, since no store lets a wait be cut short."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._silent_until: threading.Event | None = None

    @property
    def is_silent(self) -> bool:
        return lasts(self._silent_until)

    def run(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """If it takes too long, this and later calls raise, until the directory answers."""
        if (over := self._silent_until) and lasts(over):
            raise DirectorySilent(over)
        call: Future[_T] = Future()
        try:
            in_background(_fulfil, call, work, arguments)
        except RuntimeError:  # no thread starts while the interpreter exits
            _fulfil(call, work, arguments)
        waited = Stopwatch()
        try:
            while not wait([call], _POLL_INTERVAL).done:
                if waited.read() > _MAX_WAIT:
                    over = self._silent_until = threading.Event()
                    in_background(self._await_answer, call, over)
                    raise DirectorySilent(over)
        except BaseException:
            call.add_done_callback(_close_result)
            raise
        try:
            return call.result()
        finally:
            del call  # a cycle through its exception would keep the caller's buffers exported

    def finish(self, work: Callable[[], None]) -> None:
        """`run` for what must be done even if that is later, such as closing regions."""
        if self.is_silent:
            in_background(work)
        else:
            with suppress(DirectorySilent):
                self.run(work)

    def _await_answer(self, call: Future[Any], over: threading.Event) -> None:
        wait([call])
        with suppress(Error):
            while not self._answers():
                time.sleep(_POLL_INTERVAL)
        over.set()

    def _answers(self) -> bool:
        try:
            self._pool._state()
        except StoreError:
            return False
        return True


def lasts(silence_over: threading.Event | None) -> bool:
    return silence_over is not None and not silence_over.is_set()


def _fulfil(call: Future[_T], work: Callable[..., _T], arguments: tuple[Any, ...]) -> None:
    try:
        call.set_result(work(*arguments))
    except BaseException as error:
        call.set_exception(error)
        del call  # as in `run`


def _close_result(call: Future[Any]) -> None:
    if not call.exception() and isinstance(region := call.result(), Region):
        region.close()
