"""A borrower's part in a move: it keeps off the stripe until the directory has the outcome."""

import threading
import time
from concurrent.futures import Future
from functools import partial

from softub._base import Error, Timeout
from softub._coord import StoreError, in_background
from softub.memory._pool._calls import CALL_TIMEOUT
from softub.memory._pool._errors import Later
from softub.memory._pool._hold import Hold
from softub.memory._pool._mapping import Mappings
from softub.memory._pool._state import State

_LOOK_EVERY = 0.25


class Pause:
    def __init__(self, hold: Hold, index: int, target: str | None, windows: Mappings) -> None:
        """Returns once all that this handle has stored in the stripe is at its lenders.

        With no `target` nothing moves, and the handle only takes up the copies that are listed.
        """
        self._hold = hold
        self._index = index
        self._target = target
        self._news = threading.Event()
        # A handle that agreed to a move that it cannot follow would lose its memory.
        self._direct = target is None or self._path_to_target() == "direct"
        windows.check_flushable()
        with hold.changed:
            if not hold.ready or hold.stripes[index].paused:
                raise Later("the borrower is not ready")
            hold.stripes[index].paused = True
        paused: Future[None] = Future()
        self._thread = in_background(self._sit_out, windows, paused)
        paused.result()

    def finish(self) -> None:
        self._news.set()
        self._thread.join(CALL_TIMEOUT)

    def _path_to_target(self) -> str:
        hold, rpc, state = self._hold, self._hold.rpc, self._hold.directory.read()
        if (move := hold.listed(state).stripes[self._index].move) is None:
            raise Later("the move has been called off")
        target = state.lenders[move.target.lender]
        if hold.site.distance(rpc.me, target.peer) is None:
            raise Later(f"a device on loopback cannot follow it to {target.name!r}")
        with rpc.device.import_jetty(rpc.find(target.peer)) as remote:
            return remote.path

    def _sit_out(self, windows: Mappings, paused: Future[None]) -> None:
        hold, stripe = self._hold, self._hold.stripes[self._index]
        try:
            with hold.changed:
                if not hold.changed.wait_for(lambda: not stripe.users, hold.site.timeout):
                    raise Later("the borrower is busy")
            with windows.moving(self._index, self._direct) as switch:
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
        hold, deadline = self._hold, time.monotonic() + CALL_TIMEOUT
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
                    hold.roll.probe(state.lenders[stripe.move.source.lender])
            except StoreError as error:
                if late:
                    raise Timeout(
                        f"region {hold.record.label!r} was moving, and for {CALL_TIMEOUT:g} s "
                        f"there has been no telling where to ({error})"
                    ) from None
