"""A lender: it makes what it holds match the directory, and ends the leases of the silent."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from softub._base import Error, InvalidSetting, LimitReached
from softub._coord import Message, in_background
from softub._core import Key
from softub.memory._pool._calls import RpcEndpoint
from softub.memory._pool._errors import Later, LeaseExpired
from softub.memory._pool._mover import Mover
from softub.memory._pool._shelf import Held, Holder, Shelf
from softub.memory._pool._site import Site
from softub.memory._pool._state import MAX_LENDERS, PAGE, LenderRecord, Peer, Piece, State, Stripe
from softub.memory._pool._watch import Watch

# The seconds between looks at the directory and the peers. One change is often followed by more, so
# the shorter holds for a while after each.
_LOOK_EVERY, _IDLE_LOOK_EVERY, _IDLE_AFTER = 0.2, 1.0, 3.0
# Each lender watches this many of those after it, so that the work grows only with their number.
_NEIGHBOURS = 2
_MAX_HOLDERS = 4096

_log = logging.getLogger("softub.pool")


class Lender:
    def __init__(self, site: Site, name: str, pages: int) -> None:
        self.ended = threading.Event()
        self.site = site
        self._name = name
        self._directory = site.directory(Key.read(site.key), resident=True)
        self._device = site.open_device()
        self._me = site.peer(self._device)
        self._shelf = Shelf()
        self._seen: State | None = None
        self._tidied: State | None = None
        self._news = threading.Event()
        handlers: dict[str, Any] = {
            "attach": self._attach,
            "detach": self._detach,
            "receive": self._receive,
            "tidy": self._tidy_now,
            "status": self._status,
            "touched": self._touched,
            "hottest": self._hottest,
        }
        self._rpc = RpcEndpoint(self._device, self._me, handlers)
        self._borrowers, self._lenders = Watch(self._rpc), Watch(self._rpc)
        self._mover = Mover(site, self._directory, self._rpc, self._shelf)
        try:
            self._directory.change(lambda state: self._join(state, pages))
        except BaseException:
            self._rpc.close()
            self._device.close()
            raise
        in_background(self._run)
        in_background(self._mover.run, self.ended, self._news.set)

    def resize(self, pages: int) -> bool:
        """It also stops a drain. False means that this lender has left the pool."""

        def edit(state: State) -> bool:
            if (record := state.lenders.get(self._me.id)) is None:
                return False
            if pages < (used := state.used()[self._me.id]):
                raise InvalidSetting(
                    f"lend as {self._name!r}: {used * PAGE:,} bytes of it are in use, which is "
                    f"more than {pages * PAGE:,}; lend at least that, or drain it first"
                )
            state.lenders[self._me.id] = replace(record, pages=pages, draining=False, lost=False)
            return True

        return not self.ended.is_set() and self._directory.change(edit)

    def close(self) -> None:
        self.ended.set()
        self._news.set()
        self._mover.news.set()
        with suppress(Error):
            self._directory.mark_lost(self._me.id)
        self._directory.close()
        with suppress(Error):
            self._device.close()

    def _join(self, state: State, pages: int) -> None:
        for key, other in list(state.lenders.items()):
            if other.name != self._name:
                continue
            # On this host, the keeper's name shows that the other has gone.
            if not (other.lost or other.peer.host == self._me.host):
                raise InvalidSetting(
                    f"lend as {self._name!r}: a lender on {other.peer.hostname} has that name; "
                    "choose another"
                )
            state.mark_lost(key)
            if not state.depends_on(key):
                state.remove_lender(key)
        if len(state.lenders) >= MAX_LENDERS:
            raise LimitReached(f"lend: a pool has at most {MAX_LENDERS:,} lenders; drain one")
        state.lenders[self._me.id] = LenderRecord(self._name, self._me, pages)

    def _run(self) -> None:
        try:
            idle_from, problem = 0.0, ""
            while True:
                wait = _LOOK_EVERY if time.monotonic() < idle_from else _IDLE_LOOK_EVERY
                if self._news.wait(wait):
                    self._news.clear()
                    idle_from = time.monotonic() + _IDLE_AFTER
                if self.ended.is_set():
                    return
                if self._fabric_has_ended():
                    _log.warning("the lender %r has lost its fabric, and ends", self._name)
                    return
                try:
                    state = self._tidy()
                    if not self._stays(state):
                        return
                    self._end_leases(state)
                    self._notice_losses(state)
                    problem = ""
                except (Error, RuntimeError) as error:
                    # While the directory is out of reach or threads are short, everything stays.
                    if not (problem or self.ended.is_set()):
                        problem = str(error)
                        _log.warning("the lender %r keeps trying: %s", self._name, problem)
        except Exception:
            # At once, since the keeper exits as soon as this lender has closed.
            _log.exception("the lender %r has failed", self._name)
        finally:
            self.close()

    def _fabric_has_ended(self) -> bool:
        return any(event.type == "port_down" for event in self._device.events())

    def _tidy(self) -> State:
        """Free what the directory no longer lists."""
        with self._shelf.lock:
            # Read under the lock, or it might be older than the newest piece.
            state = self._directory.read()
            if state is not self._seen:
                self._seen = state
                self._news.set()
                self._mover.news.set()
            if state is not self._tidied:
                listed = {piece.id for _, _, stripe in state.stripes() for piece in stripe.pieces}
                unlisted = self._shelf.pieces.keys() - listed
                freeing = [self._shelf.discard(p) for p in unlisted - {self._mover.source}]
                self._tidied = None if self._mover.source in unlisted else state
                # So that the pages are back before they are lent again, if nobody holds that up.
                deadline = time.monotonic() + 0.5
                for thread in freeing:
                    thread.join(max(0, deadline - time.monotonic()))
            return state

    def _stays(self, state: State) -> bool:
        key = self._me.id

        def edit(state: State) -> None:
            if (record := state.lenders.get(key)) is None:
                return
            state.lenders[key] = replace(record, lost=False)
            if record.draining and not state.used()[key] and not self._shelf.pieces:
                del state.lenders[key]

        if key in state.lenders and (state.lenders[key].lost or state.lenders[key].draining):
            self._directory.change(edit)
        return key in state.lenders

    def _end_leases(self, state: State) -> None:
        # The first lender also clears away what only lost lenders have.
        first = min((key for key, each in state.lenders.items() if not each.lost), default=None)
        owned = {}
        for region in state.regions.values():
            if (owner := region.owner) and self.site.distance(self._me, owner) is not None:
                lenders = {piece.lender for s in region.stripes for piece in state.sound(s)}
                if self._me.id in lenders or (not lenders and first == self._me.id):
                    owned[region.id] = owner, region.lease
        holders = [(holder.borrower, holder.lease) for holder in self._shelf.holders()]
        if not (overdue := self._borrowers.overdue([*owned.values(), *holders])):
            return

        def reclaim(state: State) -> None:
            for key in owned.keys() & state.regions.keys():
                if state.regions[key].owner not in overdue:
                    continue
                # It may be this lender that is cut off, so a whole copy elsewhere stays.
                if state.regions[key].ready:
                    state.withdraw(self._me.id, key)
                region = state.regions.get(key)
                if region and not (region.ready and all(map(state.sound, region.stripes))):
                    del state.regions[key]

        self._directory.change(reclaim)
        self._shelf.lock_out(lambda holder: holder.borrower in overdue)

    def _notice_losses(self, state: State) -> None:
        ring = sorted(state.lenders, key=lambda key: (key < self._me.id, key))
        peers = [
            each.peer
            for each in (state.lenders[key] for key in ring if key != self._me.id)
            if not each.lost and self.site.distance(self._me, each.peer) is not None
        ]
        for peer in self._lenders.overdue((p, self.site.timeout) for p in peers[:_NEIGHBOURS]):
            self._directory.mark_lost(peer.id)

    def _held(self, region: str, stripe: Stripe, piece: Piece) -> Held:
        """Memory is taken only for a piece that the directory lists, and so has counted."""
        if piece.id not in self._shelf.pieces:
            segment = self._device.alloc(stripe.nbytes)
            self._shelf.pieces[piece.id] = Held(segment, region, stripe.pages)
        return self._shelf.pieces[piece.id]

    def _attach(
        self, region: str, stripes: list[tuple[int, list[str]]], holder: list[Any], access: str
    ) -> Message:
        """`stripes` has each one's index, and the copies that the borrower takes it to have."""
        who = Holder(holder[0], Peer(*holder[1]), holder[2])
        tickets = []
        with self._shelf.lock:
            state = self._tidy()
            for index, copies in stripes:
                if (stripe := state.stripe(region, index)) is None:
                    raise LeaseExpired("the region has been deleted")
                # A mover stops the holders that it finds, so there must be no new ones.
                if stripe.move or [piece.id for piece in stripe.copies] != copies:
                    raise Later("the stripe is moving")
                (piece,) = (each for each in stripe.copies if each.lender == self._me.id)
                held = self._held(region, stripe, piece)
                if who not in held.tickets:
                    if len(held.tickets) >= _MAX_HOLDERS:
                        raise LimitReached(f"a region is open at most {_MAX_HOLDERS:,} times")
                    held.tickets[who] = held.segment.grant(access)
                tickets.append(str(held.tickets[who]))
        return {"tickets": tickets}

    def _detach(self, holder: str) -> None:
        self._tidy()
        self._shelf.lock_out(lambda each: each.id == holder)

    def _receive(self, region: str, index: int, piece: str) -> Message:
        """Give a mover a ticket to the target of its move."""
        with self._shelf.lock:
            stripe = self._tidy().stripe(region, index)
            if not (stripe and stripe.move and stripe.move.target == (piece, self._me.id)):
                raise Later("the move has been called off")
            return {"ticket": str(self._held(region, stripe, stripe.move.target).segment.grant())}

    def _tidy_now(self) -> None:
        self._tidy()

    def _status(self) -> Message:
        held = self._shelf.pieces.get(self._mover.source or "")
        return {"moving": held and held.region}

    def _touched(self, counts: list[tuple[str, int, int]]) -> None:
        with self._shelf.lock:
            for piece, page, count in counts:
                if (held := self._shelf.pieces.get(piece)) and page in held.pages:
                    held.touches[page] += count

    def _hottest(self, region: str, count: int) -> Message:
        with self._shelf.lock:
            pieces = [held for held in self._shelf.pieces.values() if held.region == region]
            holders = {holder for held in pieces for holder in held.tickets}
        with suppress(Error):
            self._mover.tell(holders, "report")
        touches: Counter[int] = Counter()
        with self._shelf.lock:
            for held in pieces:
                touches.update(held.touches)
        return {"pages": touches.most_common(count)}
