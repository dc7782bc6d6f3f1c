"""A borrower's part in a move: it stops using the stripe until the directory has the outcome."""

import threading
from concurrent.futures import Future
from functools import partial

from softub._base import Error, Stopwatch, Timeout
from softub._coord import StoreError, in_background
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._borrower._mapping import Mappings
from softub.memory._pool._borrower._ordering import LocalOrder, Order
from softub.memory._pool._peers._calls import MAX_SILENCE
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import State

_POLL_INTERVAL = 0.25
# The seconds after which a move is called off: for this handle's calls to end, and for the rest.
_BUSY_TIMEOUT, _MOVE_TIMEOUT = 5.0, 60.0
# A long stripe has as much time as it needs at this many bytes a second.
_SLOWEST_MOVE = 50e6


class Pause:
    def __init__(
        self, client: RegionClient, index: int, target: str, windows: Mappings, order: Order | None
    ) -> None:
        """Returns once all that this handle has stored in the stripe is at its lenders."""
        self._client = client
        self._index = index
        self._order = order
        self._target = target
        self._wakeup = threading.Event()
        # A handle that agreed to a move that it cannot follow would lose its memory.
        self._check_reachable()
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

    def _check_reachable(self) -> None:
        client, rpc, state = self._client, self._client.rpc, self._client.directory.read()
        if (move := client.listed(state).stripes[self._index].move) is None:
            raise Later("the move has been called off")
        target = state.lenders[move.target.lender]
        if client.site.distance(rpc.me, target.peer) is None:
            raise Later(f"a device on loopback cannot follow it to {target.name!r}")
        ticket = rpc.find(target.peer, MAX_SILENCE)
        rpc.device.import_jetty(ticket, timeout=MAX_SILENCE).close()

    def _stay_paused(self, windows: Mappings, paused: Future[None]) -> None:
        client, stripe = self._client, self._client.stripes[self._index]
        try:
            with client.changed:
                if not client.changed.wait_for(lambda: not stripe.users, _BUSY_TIMEOUT):
                    raise Later("the borrower is busy")
            if isinstance(self._order, LocalOrder):
                self._order.settle(self._index)
            with windows.moving(self._index) as switch:
                paused.set_result(None)
                self._follow()
                switch()
        except Exception as error:
            if paused.done():
                # The stripe may be elsewhere by now, and stores to the old one would be lost.
                client.fail(error if isinstance(error, Error) else Error(repr(error)))
            else:
                paused.set_exception(error)
        finally:
            with client.changed:
                stripe.paused = False
                client.changed.notify_all()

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
