"""A borrower's part in a move: it keeps off the stripe until the directory has the outcome."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeAlias

from softub._errors import Error, Timeout
from softub.fabric._store import StoreError
from softub.memory._pool._calls import PATIENCE, in_background
from softub.memory._pool._errors import Later
from softub.memory._pool._hold import Hold
from softub.memory._pool._state import State

# Keeps the region's windows off a stripe, and gives what points them at its new copies.
Windows: TypeAlias = Callable[[int], AbstractContextManager[Callable[[], None]]]

_LOOK_EVERY = 0.25


class Pause:
    def __init__(self, hold: Hold, index: int, target: str, windows: Windows) -> None:
        """Returns once all that this handle has stored in the stripe is at its lenders."""
        self._hold = hold
        self._index = index
        self._target = target
        self._news = threading.Event()
        with hold.changed:
            if not hold.ready or hold.stripes[index].paused:
                raise Later("the borrower is not ready")
            hold.stripes[index].paused = True
        paused: Future[None] = Future()
        self._thread = in_background(self._sit_out, windows, paused)
        paused.result()

    def finish(self) -> None:
        self._news.set()
        self._thread.join(PATIENCE)

    def _sit_out(self, windows: Windows, paused: Future[None]) -> None:
        hold, stripe = self._hold, self._hold.stripes[self._index]
        try:
            with hold.changed:
                if not hold.changed.wait_for(lambda: not stripe.users, hold.site.timeout):
                    raise Later("the borrower is busy")
            with windows(self._index) as switch:
                paused.set_result(None)
                self._follow()
                switch()
        except Exception as error:
            if paused.done():
                # The stripe may be elsewhere by now, and stores to the old one would be lost.
                hold.fail(error if isinstance(error, Error) else Error(repr(error)))
            else:
                paused.set_exception(error)
        finally:
            with hold.changed:
                stripe.paused = False
                hold.changed.notify_all()

    def _follow(self) -> None:
        hold, deadline = self._hold, time.monotonic() + PATIENCE
        while True:
            self._news.wait(_LOOK_EVERY)
            self._news.clear()
            late = time.monotonic() > deadline
            try:
                state = hold.directory.read()
                stripe = state.stripe(hold.record.id, self._index)
                if not (stripe and stripe.move and stripe.move.target.id == self._target):
                    hold.attach([self._index])
                    return
                if late:
                    hold.directory.change(partial(State.call_off, move=stripe.move))
                else:
                    hold.look_at(state, stripe.move.source.lender)
            except StoreError as error:
                if late:
                    raise Timeout(
                        f"region {hold.record.label!r} was moving, and for {PATIENCE:g} s there "
                        f"has been no telling where to ({error})"
                    ) from None
