"""A borrower's part in a move: it stops using the stripe until the directory has the outcome.

Its coherent windows go on until the mover has every answer, since a thread that waits in a fault
may hold the GIL. A `Follower` takes them through the rest.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from softub._base import Error, Stopwatch, Timeout
from softub._coord import StoreError, in_background
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._borrower._following import follow
from softub.memory._pool._borrower._mapping import Mappings
from softub.memory._pool._borrower._ordering import LocalOrder, Order
from softub.memory._pool._peers._calls import MAX_SILENCE
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import Move, State, remembers

_POLL_INTERVAL = 0.25
# The seconds after which a move is called off: for this handle's calls to end, and for the rest.
_BUSY_TIMEOUT, _MOVE_TIMEOUT = 5.0, 60.0
# A long stripe has as much time as it needs at this many bytes a second.
_SLOWEST_MOVE = 50e6


class Pause:
    def __init__(
        self, client: RegionClient, index: int, target: str, windows: Mappings, order: Order | None
    ) -> None:
        """Returns once all but its coherent windows' stores to the stripe are at its lenders."""
        self._client = client
        self._index = index
        self._order = order
        self._target = target
        self._wakeup = threading.Event()
        # A handle that agreed to a move that it cannot follow would lose its memory.
        self._state = client.directory.read()
        self._move = self._reachable_move()
        windows.check_flushable()
        with client.changed:
            if not client.ready or client.stripes[index].paused:
                raise Later("the borrower is not ready")
            client.stripes[index].paused = True
        paused: Future[None] = Future()
        self._thread = in_background(self._stay_paused, windows, paused)
        paused.result()

    def finish(self) -> None:
        self._wakeup.set()
        self._thread.join(_MOVE_TIMEOUT)

    def _reachable_move(self) -> Move:
        client, rpc, state = self._client, self._client.rpc, self._state
        move = client.listed(state).stripes[self._index].move
        if move is None or move.target.id != self._target:
            raise Later("the move has been called off")
        target = state.lenders[move.target.lender]
        if client.site.distance(rpc.me, target.peer) is None:
            raise Later(f"a device on loopback cannot follow it to {target.name!r}")
        ticket = rpc.find(target.peer, MAX_SILENCE)
        rpc.device.import_jetty(ticket, timeout=MAX_SILENCE).close()
        return move

    def _stay_paused(self, windows: Mappings, paused: Future[None]) -> None:
        client, stripe = self._client, self._client.stripes[self._index]
        try:
            with client.changed:
                if not client.changed.wait_for(lambda: not stripe.users, _BUSY_TIMEOUT):
                    raise Later("the borrower is busy")
            if isinstance(self._order, LocalOrder):
                self._order.settle(self._index)
            with (
                windows.heirs.moving(self._index),
                windows.moving(self._index) as switch,
                self._following(windows),
            ):
                paused.set_result(None)
                self._follow()
                switch()
        except Exception as error:
            if paused.done():
                # The stripe may be elsewhere by now, and stores to the old one would be lost.
                client.fail(_as_error(error))
            else:
                paused.set_exception(error)
        finally:
            with client.changed:
                stripe.paused = False
                client.changed.notify_all()

    @contextmanager
    def _following(self, mappings: Mappings) -> Iterator[None]:
        """The block must attach the stripe where the directory has it."""
        client, move = self._client, self._move
        windows = mappings.on_stripe(self._index, coherent=True)
        # A lender of softub 0.1 gives no signal, and arrays that are left over must not hold it up.
        has_signals = remembers(move.source.lender) and remembers(move.target.lender)
        closed = mappings.heirs.of_closed_windows(self._index) if has_signals else []
        if not (windows or closed):
            yield
            return
        # A mover of softub 0.1 needs its answer after the windows have left, and so needs the GIL.
        leaves_first = not remembers(move.source.lender)
        if leaves_first and any(window in mappings.too_busy for window in windows):
            raise Later(
                "a window is in constant use, and a lender of softub 0.1 cannot move it; close the "
                "window"
            )
        follower = follow(client, windows, closed, self._index, move, self._state)
        try:
            if leaves_first:
                follower.await_leaving()
            began = time.monotonic()
            yield
        except BaseException as error:
            # They must not go back to a copy that may have been replaced.
            client.fail(_as_error(error))
            follower.finish(False)
            raise
        is_committed = move.source not in client.stripes[self._index].copies
        # With two copies there is no coherent window, and a move may leave its source listed.
        if follower.finish(is_committed) != is_committed and windows:
            raise StoreError(
                f"region {client.record.label!r} was moving, and the directory has changed its "
                "mind about where to; open it again"
            )
        if leaves_first and not is_committed and time.monotonic() - began > _BUSY_TIMEOUT:
            mappings.too_busy.update(windows)

    def _follow(self) -> None:
        client, stopwatch = self._client, Stopwatch()
        limit = max(_MOVE_TIMEOUT, client.stripes[self._index].nbytes / _SLOWEST_MOVE)
        while True:
            self._wakeup.wait(_POLL_INTERVAL)
            self._wakeup.clear()
            waited = stopwatch.read()
            try:
                state = client.directory.read()
                stripe = state.stripe(client.record.id, self._index)
                if not (stripe and stripe.move and stripe.move.target.id == self._target):
                    client.health.reports.check_reported(state, client.record, client.lenders)
                    client.attach([self._index])
                    return
                if waited > limit:
                    client.directory.change(partial(State.cancel_move, move=stripe.move))
                else:
                    client.health.check(state.lenders[stripe.move.source.lender])
            except StoreError as error:
                if waited > client.rpc.timeout:
                    raise Timeout(
                        f"region {client.record.label!r} was moving, and for {waited:.0f} s "
                        f"there has been no telling where to ({error})"
                    ) from None


def _as_error(error: BaseException) -> Error:
    return error if isinstance(error, Error) else Error(repr(error))
