"""Copying a lender's stripes to others: to drain it, and to replace a copy that was lost.

A move is entered in the directory, which keeps new holders out. Those that there are pause, the
bytes are copied, and one transaction puts the new copy in. Until then anyone may call it off.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from softub._base import Error
from softub.memory._pool import _heat
from softub.memory._pool._calls import RpcEndpoint
from softub.memory._pool._directory import Directory
from softub.memory._pool._errors import Later, LeaseExpired
from softub.memory._pool._placement import destination
from softub.memory._pool._shelf import Holder, Shelf
from softub.memory._pool._site import Site
from softub.memory._pool._state import Move, Piece, RegionRecord, State, Stripe, new_id

_LOOK_EVERY = 0.05
_LONGEST_WAIT = 1.6
# The seconds for which a lender must stay lost before its copies are replaced. One that is alive
# says so sooner, and of one that has exited on this host there is no doubt.
_DOUBT = 1.0
# How long a holder has to pause, and so how long it can keep the others waiting.
_PAUSE_TIMEOUT = 10.0
_MOST_AT_ONCE = 32


class Mover:
    def __init__(self, site: Site, directory: Directory, rpc: RpcEndpoint, shelf: Shelf) -> None:
        # The piece that is being copied. It must stay until its holders have left it.
        self.source: str | None = None
        # Set when the directory has changed, or the lender has ended.
        self.news = threading.Event()
        self._site = site
        self._directory = directory
        self._rpc = rpc
        self._shelf = shelf
        self._me = rpc.me
        self._lost_since: dict[str, float] = {}
        self._is_in_doubt = False
        # The holders of pieces here that have been told that the other copy is struck.
        self._warned: set[tuple[Piece, Holder]] = set()

    def run(self, ended: threading.Event, on_round: Callable[[], None]) -> None:
        wait = _LOOK_EVERY
        while not ended.is_set():
            self.news.clear()
            smooth = False
            with suppress(Error, RuntimeError):
                smooth = self._round()
            on_round()
            if smooth:
                wait = _LOOK_EVERY
                self.news.wait(wait if self._is_in_doubt else None)
            else:
                # Not for news, of which a failed move makes its own.
                wait = min(2 * wait, _LONGEST_WAIT)
                ended.wait(wait)

    def _round(self) -> bool:
        """Return whether everything that was tried succeeded."""
        state, now = self._directory.read(), time.monotonic()
        self._lost_since = {
            key: -math.inf if self._rpc.has_exited(lender.peer) else self._lost_since.get(key, now)
            for key, lender in state.lenders.items()
            if lender.lost
        }
        self._is_in_doubt = any(now - since <= _DOUBT for since in self._lost_since.values())
        warned = self._warn(state)
        troubled: dict[str, str] = {}
        due = [each for each in state.stripes() if self._is_due(state, each[0], each[2])]
        used = state.used() if due else None
        # The longest first, while there is most room.
        for region, index, stripe in sorted(due, key=lambda each: -each[2].nbytes):
            room = destination(state, stripe, self._me, self._site.distance, used)
            if (room or stripe.move) and region.id not in troubled:
                try:
                    self._move(region.id, index, stripe)
                except Error as error:
                    troubled[region.id] = f"region {region.label!r} cannot move yet: {error}"
        problem = next(iter(troubled.values()), "")

        def note(state: State) -> None:
            if record := state.lenders.get(self._me.id):
                state.lenders[self._me.id] = replace(record, problem=problem)

        if self._me.id in state.lenders and state.lenders[self._me.id].problem != problem:
            self._directory.change(note)
        return warned and not troubled

    def _warn(self, state: State) -> bool:
        """A struck copy's lender may be stopped or cut off, and still serve some of its holders."""
        exposed = {
            (piece, holder)
            for region, _, stripe in state.stripes()
            if region.name and region.ready and len(stripe.copies) < region.copies
            for piece in stripe.copies
            if piece.lender == self._me.id
            for holder in self._holders(piece)
        }
        try:
            self.tell({holder for _, holder in exposed - self._warned}, "refresh")
        except Error:
            return False
        self._warned = exposed
        return True

    def _is_due(self, state: State, region: RegionRecord, stripe: Stripe) -> bool:
        if stripe.move:
            # One of ours is left over from a time when the directory was out of reach.
            return stripe.move.source.lender == self._me.id
        if not region.ready or all(piece.lender != self._me.id for piece in stripe.copies):
            return False
        return state.lenders[self._me.id].draining or len(self._kept(stripe)) < region.copies

    def _kept(self, stripe: Stripe) -> list[Piece]:
        limit = time.monotonic() - _DOUBT
        return [p for p in stripe.copies if self._lost_since.get(p.lender, limit) >= limit]

    def _move(self, region: str, index: int, stripe: Stripe) -> None:
        (source,) = (piece for piece in stripe.copies if piece.lender == self._me.id)
        if stripe.move:
            self._directory.change(partial(State.call_off, move=stripe.move))
            return
        # Better to find a stopped holder now than while the others wait for it.
        for borrower in {holder.borrower for holder in self._holders(source)}:
            self._rpc.find(borrower)
        if (move := self._directory.change(partial(self._plan, region, index))) is None:
            return

        self.source = source.id
        holders = self._holders(source)
        try:
            target = self._directory.read().lenders.get(move.target.lender)
            if target is None or (held := self._shelf.pieces.get(source.id)) is None:
                raise Later("the move has been called off")
            where: dict[str, Any] = {"region": region, "index": index, "piece": move.target.id}
            ticket = self._rpc.call(target.peer, "receive", **where)["ticket"]
            with self._rpc.device.import_segment(ticket) as remote:
                self.tell(holders, "pause", index=index, target=move.target.id)
                remote.write(held.segment.buffer)
            if source not in self._directory.change(partial(self._finish, region, index, move)):
                with self._shelf.lock:
                    counts = [(move.target.id, *each) for each in held.touches.items()]
                _heat.report(self._rpc, target.peer, counts)
        finally:
            with suppress(Error):
                self._directory.change(partial(State.call_off, move=move))
            # One that does not hear this reads it in the directory.
            with suppress(Error):
                self.tell(holders, "resume", index=index)
            self.source = None
            self._warned -= {(source, holder) for holder in holders}

    def _plan(self, key: str, index: int, state: State) -> Move | None:
        stripe = state.stripe(key, index)
        if stripe is None or stripe.move or not self._is_due(state, state.regions[key], stripe):
            return None
        target = destination(state, stripe, self._me, self._site.distance)
        if target is None:
            return None
        (source,) = (piece for piece in stripe.copies if piece.lender == self._me.id)
        move = Move(source, Piece(new_id(), target))
        state.set_stripe(key, index, replace(stripe, move=move))
        return move

    def _finish(self, key: str, index: int, move: Move, state: State) -> tuple[Piece, ...]:
        stripe = state.stripe(key, index)
        if stripe is None or stripe.move != move:
            raise Later("the move has been called off")
        kept = [p for p in stripe.copies if p == move.source or p in self._kept(stripe)]
        if len(kept) < state.regions[key].copies:
            copies = (*kept, move.target)
        else:
            copies = tuple(move.target if piece == move.source else piece for piece in kept)
        state.set_stripe(key, index, replace(stripe, copies=copies, move=None))
        return copies

    def _holders(self, piece: Piece) -> list[Holder]:
        with self._shelf.lock:
            held = self._shelf.pieces.get(piece.id)
            return list(held.tickets) if held else []

    def tell(self, holders: Iterable[Holder], op: str, **fields: Any) -> None:
        """Ask all at once, and raise the first failure when all have finished."""

        def ask(holder: Holder) -> None:
            try:
                self._rpc.call(holder.borrower, op, _PAUSE_TIMEOUT, holder=holder.id, **fields)
            except Later as error:
                raise Later(f"in process {holder.borrower.pid}, {error}") from None
            except LeaseExpired:
                # The handle has been closed, and word of that did not get here.
                self._shelf.lock_out(lambda each: each == holder)

        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            told = [threads.submit(ask, holder) for holder in holders]
        for each in told:
            each.result()
