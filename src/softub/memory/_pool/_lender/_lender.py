"""A lender: it reconciles its memory with the directory, and expires silent borrowers' leases."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from softub._base import (
    AcceleratorError,
    Error,
    InvalidSetting,
    LimitReached,
    OutOfMemory,
    Unsupported,
)
from softub._coord import Message, StoreSilent, in_background, logged
from softub._core import HOST, Key, accelerator_memory, poison
from softub.memory._pool._directory import _history
from softub.memory._pool._directory._snapshot import Selection, Snapshot
from softub.memory._pool._lender._descriptors import shortage
from softub.memory._pool._lender._handover import Handover
from softub.memory._pool._lender._liveness import FailureDetector
from softub.memory._pool._lender._mover import GATHER_INTERVAL, Mover
from softub.memory._pool._lender._rebuild import remove_stand_ins, unused_stand_ins
from softub.memory._pool._lender._replicas import LocalReplica, ReplicaTable
from softub.memory._pool._lender._resync import IntentTables
from softub.memory._pool._lender._signals import MoveSignals
from softub.memory._pool._lender._witness import Witness
from softub.memory._pool._peers._calls import MAX_SILENCE, Holder, RpcEndpoint
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._devices import on_host
from softub.memory._pool._records._errors import Later, LeaseExpired
from softub.memory._pool._records._state import (
    MAX_LENDERS,
    PAGE,
    LenderRecord,
    Peer,
    RegionRecord,
    Replica,
    State,
    Stripe,
    is_transient,
    new_lender_id,
)

# The seconds between polls of the directory and the peers. One change is often followed by more, so
# the shorter interval applies for a while after each.
_POLL_INTERVAL, _IDLE_INTERVAL, _IDLE_AFTER = 0.2, 1.0, 3.0
# Each lender monitors this many successors in a ring, so that the total work grows linearly.
_NEIGHBOURS = 2
_MAX_HOLDERS = 16_384
# The regions of one transaction, few enough that others' changes to the pool do not fail it.
_RECLAIM_BATCH = 32
# The seconds for which a borrower's notification waits for a silent directory.
_BRIEF_WAIT = 0.05
# The most seconds that a transient lender has to clear a false `lost` mark.
_LAST_CHANCE = 10.0
# The bytes of a new shard that are faulted in before it is given out.
_USED_FIRST = 16 << 20

_log = logging.getLogger("softub.pool")


class Lender:
    def __init__(
        self, site: Site, name: str, pages: int, memory: str, transient: bool = False
    ) -> None:
        """memory: what it lends, as in "cpu" or "cuda:0".

        transient: when it ends, its record and the regions that depend on it are removed.
        """
        self.ended = threading.Event()
        # It keeps its port for a moment after it has ended.
        self.has_port = True
        self.site = site
        self.has_failed = False
        # It is transient, and the others have removed it while it was silent.
        self.was_given_up = False
        self._is_dismissed = False
        self._name = name
        self._memory = memory
        self._replicas = ReplicaTable()
        self._check_free(pages)
        self._directory = site.directory(Key.read(site.key), resident=True)
        try:
            self._device = site.open_device()
        except InvalidSetting as error:
            self._directory.close()
            raise InvalidSetting(f"lend at {site.node or site.address}: {error}") from None
        self.address = self._device.address
        self._me = site.peer(self._device)._replace(id=new_lender_id(on_host(memory), transient))
        self._reconciled = Snapshot()
        # The replicas that are to be freed, once no move or view needs them.
        self._unlisted: set[str] = set()
        self._owned = Selection(self._lease_of)
        self._wakeup = threading.Event()
        self._signals = MoveSignals(self._device)
        handlers: dict[str, Any] = {
            "attach": self._attach,
            "detach": self._detach,
            "view": self._view,
            "receive": self._receive,
            "receive_many": self._receive_many,
            "poison": self._poison,
            "follow": self._follow,
            "tidy": self._reconcile_now,
            "leave": self._leave,
            "status": self._status,
            "touched": self._touched,
            "hottest": self._hottest,
            "ask_intent": lambda **fields: self._intents.ask_intent(**fields),
        }
        self._rpc = RpcEndpoint(self._device, self._me, handlers)
        self._borrowers, self._lenders = FailureDetector(self._rpc), FailureDetector(self._rpc)
        self._lost = FailureDetector(self._rpc)
        self._health = HealthCheck(site, self._directory, self._rpc)
        self._intents: IntentTables = IntentTables(self._health, self._replicas)
        self._mover = Mover(
            self._health, self._replicas, self._intents, self._signals, self._reconcile
        )
        try:
            joined = self._directory.change(lambda state: self._join(state, pages))
        except BaseException:
            self._rpc.close()
            self._device.close()
            raise
        self._witness = Witness(site, self._directory, self._me.id, self._replicas, joined)
        _log.info(
            "%r lends %d MiB of %s to the pool %r in %s, at %s",
            *(name, pages, memory, site.pool, site.url.shown, site.node or self.address),
        )
        in_background(self._run)
        in_background(self._introduce, joined)
        in_background(self._mover.run, self.ended, self._wakeup.set)

    def is_listed(self) -> bool:
        if self._is_dismissed or self.ended.is_set():
            return False
        return self._me.id in self._reconcile().lenders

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

        if (record := self._reconcile().lenders.get(self._me.id)) and pages > record.pages:
            self._check_free(pages)
        return self._directory.change(edit)

    def hand_over(self) -> Handover:
        return Handover(
            self._health, self._mover, self._replicas, self._intents, self.ended, self._reconcile
        )

    def close(self) -> None:
        self.ended.set()
        self._wakeup.set()
        self._mover.wakeup.set()
        with logged("tell the directory that this lender has ended", Error):
            if is_transient(self._me.id):
                self._directory.change(partial(_history.dismiss, lender=self._me.id), MAX_SILENCE)
            else:
                self._directory.mark_lost(self._me.id, MAX_SILENCE)
        self._witness.close()
        self._directory.close()
        with logged("close the device", Error):
            self._device.close()
        self.has_port = False

    def _check_free(self, pages: int) -> None:
        if self._memory == HOST:
            return
        free, total = accelerator_memory(self._memory)
        if pages * PAGE > (most := free + self._replicas.pages_held() * PAGE):
            raise OutOfMemory(
                f"lend of {pages * PAGE:,} bytes as {self._name!r}: {self._memory} can give "
                f"{most:,} of its {total:,}; lend less, or end a program that uses it"
            )

    def _join(self, state: State, pages: int) -> State:
        for key, other in list(state.lenders.items()):
            if other.name != self._name:
                continue
            if other.peer.host == self._me.host:
                self._check_ended(other.peer)
            elif not other.lost:
                raise InvalidSetting(
                    f"lend as {self._name!r}: a lender on {other.peer.hostname} has that name; "
                    "choose another, as with --name"
                )
            state.mark_lost(key)
            if is_transient(key) or not state.depends_on(key):
                state.remove_lender(key)
        if len(state.lenders) >= MAX_LENDERS:
            raise LimitReached(f"lend: a pool has at most {MAX_LENDERS:,} lenders; drain one")
        state.lenders[self._me.id] = LenderRecord(self._name, self._me, pages)
        _history.admit(state, self._me.id)
        return state

    def _introduce(self, state: State) -> None:
        """So that a rebuild waits for this lender, even if the directory is lost at once."""
        for peer in self._neighbours(state):
            self._health.notify(state.lenders[peer.id], "tidy")

    def _check_ended(self, namesake: Peer) -> None:
        """It may run in another keeper, which was started with another URL of this store."""
        if namesake.pid != self._me.pid and not self._rpc.has_ended(namesake):
            raise Later(f"{namesake.label} has that name")

    def _run(self) -> None:
        try:
            idle_from, problem = 0.0, ""
            while True:
                wait = _POLL_INTERVAL if time.monotonic() < idle_from else _IDLE_INTERVAL
                if self._wakeup.wait(wait):
                    self._wakeup.clear()
                    idle_from = time.monotonic() + _IDLE_AFTER
                if self.ended.wait(GATHER_INTERVAL) or self._is_dismissed:
                    return
                if self._fabric_has_ended():
                    _log.warning("the lender %r has lost its fabric, and ends", self._name)
                    self.has_failed = True
                    return
                if failure := self._gpu_failure():
                    _log.warning("the lender %r ends with its GPU: %s", self._name, failure)
                    self.has_failed = True
                    return
                try:
                    state = self._reconcile()
                    if not self._update_membership(state):
                        return
                    self._end_leases(state)
                    self._notice_losses(state)
                    self._remove_transients(state)
                    with self._replicas.lock:
                        self._witness.stamp_if_due()
                    if problem:
                        _log.info("the lender %r has recovered", self._name)
                    problem = ""
                except (Error, RuntimeError) as error:
                    # Nothing is freed while the directory is unreachable or threads have run out.
                    if not (problem or self.ended.is_set()):
                        problem = str(error)
                        _log.warning("the lender %r keeps trying: %s", self._name, problem)
        except Exception:
            # At once, since the keeper exits as soon as this lender has closed.
            _log.exception("the lender %r has failed", self._name)
            self.has_failed = True
        finally:
            self.close()

    def _fabric_has_ended(self) -> bool:
        return any(event.type == "port_down" for event in self._device.events())

    def _gpu_failure(self) -> AcceleratorError | None:
        """Its memory goes with a failed context, and second copies take over only from the lost."""
        try:
            if self._memory != HOST:
                accelerator_memory(self._memory)
        except AcceleratorError as error:
            return error
        return None

    def _reconcile(self) -> Snapshot:
        """Free what has been deleted, moved or dropped."""
        with self._replicas.lock:
            # Read under the lock, or it might be older than the newest replica.
            state = self._witness.read()
            self._signals.update(state)
            if state is not self._reconciled:
                self._wakeup.set()
                self._mover.wakeup.set()
            for region in state.changed_since(self._reconciled):
                listed = {each.id for *_, s in state.stripes([region]) for each in s.reserved}
                self._unlisted |= self._replicas.of_region(region).keys() - listed
            self._reconciled = state
            if self._unlisted:
                due = (self._replicas.by_id.keys() & self._unlisted) - self._mover.sources.keys()
                freeing = [self._replicas.discard(replica) for replica in due]
                self._unlisted = {each for each in self._unlisted if each in self._replicas.by_id}
                # Wait briefly, so that the pages are freed before they are lent again.
                deadline = time.monotonic() + 0.5
                for thread in filter(None, freeing):
                    thread.join(max(0, deadline - time.monotonic()))
            return state

    def _update_membership(self, state: State) -> bool:
        """Clear a false `lost` mark or finish a drain. Return whether it is in the pool."""
        key = self._me.id

        def dismiss_if_drained(state: State) -> bool:
            if (record := state.lenders.get(key)) is None:
                return False
            state.lenders[key] = replace(record, lost=False)
            if is_drained := record.draining and not (state.used()[key] or self._replicas.by_id):
                _history.dismiss(state, key)
            return is_drained

        me = state.lenders.get(key)
        if me and (me.lost or me.draining) and self._directory.change(dismiss_if_drained):
            return False
        if unused_stand_ins(state):
            self._directory.change(remove_stand_ins)
        if self._witness.has_left:
            self.was_given_up = is_transient(key) and not _history.is_dismissed(state, key)
        return not self._witness.has_left

    def _lease_of(self, state: State, region: RegionRecord) -> tuple[Peer, float] | None:
        """The owner and its lease, if it is for this lender to reclaim the region."""
        if not (owner := region.owner) or self.site.distance(self._me, owner) is None:
            return None
        # The first lender also reclaims the regions that only lost lenders have.
        lenders = state.live_lenders(region) or {
            min((key for key, each in state.lenders.items() if not each.lost), default="")
        }
        return (owner, region.lease) if self._me.id in lenders else None

    def _end_leases(self, state: Snapshot) -> None:
        owned = self._owned.of(state)
        if not (overdue := self._borrowers.overdue([*owned, *self._replicas.leases()])):
            return
        due = [key for (owner, _), keys in owned.items() if owner in overdue for key in keys]

        def reclaim(keys: list[str], state: State) -> None:
            for key in keys:
                if key not in state.regions or state.regions[key].owner not in overdue:
                    continue
                # It may be this lender that is cut off, so a whole copy elsewhere stays.
                if state.regions[key].ready:
                    state.withdraw(self._me.id, key)
                region = state.regions.get(key)
                if region and not (region.ready and all(map(state.live_copies, region.stripes))):
                    del state.regions[key]

        for start in range(0, len(due), _RECLAIM_BATCH):
            self._directory.change(partial(reclaim, due[start : start + _RECLAIM_BATCH]))
        for peer in overdue:
            _log.info("the lease of %s has ended: it has exited, or been silent", peer.label)
        self._mover.counters["expired_leases"] += len(overdue)
        self._replicas.end_leases(overdue)

    def _notice_losses(self, state: State) -> None:
        for peer in self._lenders.overdue((p, self.site.timeout) for p in self._neighbours(state)):
            self._directory.mark_lost(peer.id)

    def _remove_transients(self, state: State) -> None:
        """Those that could not remove themselves, as when a whole container was killed."""
        lost, gone = [], set()
        for key, each in state.lenders.items():
            if not is_transient(key):
                continue
            if self.site.distance(self._me, each.peer) is None:
                if self.site.is_of_another_boot(each.peer):
                    gone.add(key)
            elif each.lost or self._rpc.has_exited(each.peer):
                lost.append((each.peer, min(self.site.timeout, _LAST_CHANCE)))
        gone |= {peer.id for peer in self._lost.overdue(lost)}

        def remove(state: State) -> None:
            for key in gone:
                state.remove_lender(key)

        if gone:
            self._directory.change(remove)

    def _neighbours(self, state: State) -> list[Peer]:
        ring = sorted(state.lenders, key=lambda key: (key < self._me.id, key))
        peers = [
            each.peer
            for each in (state.lenders[key] for key in ring if key != self._me.id)
            if not each.lost and self.site.distance(self._me, each.peer) is not None
        ]
        return peers[:_NEIGHBOURS]

    def _local(self, state: State, region: str, stripe: Stripe, replica: Replica) -> LocalReplica:
        """Memory is taken only for a replica that the directory lists, and so has counted."""
        if replica.id not in self._replicas.by_id:
            if problem := shortage(len(self._replicas.by_id)):
                raise LimitReached(f"the lender {self._name!r} is full: {problem}")
            if state.regions[region].ready and replica in stripe.copies:
                self._witness.report()  # which takes it out, since it would be zeros
                raise Later("that copy is gone")
            # A rebuild may have brought back regions whose room was promised to others.
            if self._memory != HOST or state.used()[self._me.id] > state.lenders[self._me.id].pages:
                self._check_room(state, stripe)
            self._witness.claim(region)
            segment = self._device.alloc(stripe.nbytes, device=self._memory)
            self._replicas.add(replica.id, LocalReplica(segment, region, stripe.pages))
        return self._replicas.by_id[replica.id]

    def _check_room(self, state: State, stripe: Stripe) -> None:
        """The directory counts a deleted region's memory as free, although a view may keep it."""
        if self._replicas.pages_held() + stripe.footprint > state.lenders[self._me.id].pages:
            kept = self._replicas.kept_by_view(state) or "it is freeing a region"
            raise OutOfMemory(f"the lender {self._name!r} has no room while {kept}")

    def _attach(
        self,
        region: str,
        stripes: list[tuple[int, list[str]]],
        holder: list[Any],
        access: str,
        gpu: bool = False,
        populate: bool = False,
    ) -> Message:
        """`stripes` has each one's index, and the copies that the borrower takes it to have.

        populate: all of it is about to be used.
        """
        # A borrower of softub 0.1 would map it, and lose its stores.
        if self._memory != HOST and not gpu:
            raise Unsupported("that region is in GPU memory; upgrade softub to open it")
        who = Holder(holder[0], Peer(*holder[1]), holder[2])
        tickets = {}
        with self._replicas.lock:
            state = self._reconcile()
            for index, copies in stripes:
                if (stripe := state.stripe(region, index)) is None:
                    raise LeaseExpired("the region has been deleted")
                # A mover pauses the holders that it finds, so there must be no new ones.
                if stripe.move or [replica.id for replica in stripe.copies] != copies:
                    raise Later("the stripe is moving")
                (replica,) = (each for each in stripe.copies if each.lender == self._me.id)
                local = self._local(state, region, stripe, replica)
                if who not in local.tickets:
                    if len(local.tickets) >= _MAX_HOLDERS:
                        raise LimitReached(f"a region is open at most {_MAX_HOLDERS:,} times")
                    self._replicas.grant(replica.id, who, access)
                tickets[replica.id] = str(local.tickets[who])
                if populate:
                    local.segment._populate(0, _USED_FIRST)
                    in_background(local.segment._populate, _USED_FIRST, stripe.nbytes)
            seat = self._intents.seat(state.regions[region], who, access, list(tickets))
        return {"tickets": list(tickets.values()), **seat}

    def _detach(self, holder: str, ended: str = "") -> None:
        self._reconcile_now(ended)
        self._replicas.revoke(holder)

    def _view(self, region: str, index: int, replica: str, holder: str) -> Message:
        """Give a holder a ticket to make views with."""
        with self._replicas.lock:
            stripe = self._reconcile().stripe(region, index)
            local = self._replicas.by_id.get(replica)
            who = local and next((each for each in local.tickets if each.id == holder), None)
            if not (stripe and local and who):
                raise LeaseExpired("the region has been deleted, or the lease has ended")
            # A mover has found no view, so there must be no new one.
            if stripe.move or (replica, self._me.id) not in stripe.copies:
                raise Later("the stripe is moving")
            ticket = local.segment.grant("rw")
            local.views[ticket] = who
        return {"ticket": str(ticket)}

    def _receive(self, region: str, index: int, piece: str) -> Message:
        """Give a mover a ticket to the target of its move."""
        with self._replicas.lock:
            return {"ticket": str(self._incoming(region, index, piece).segment.grant())}

    def _incoming(self, region: str, index: int, piece: str) -> LocalReplica:
        stripe = (state := self._reconcile()).stripe(region, index)
        if not (stripe and stripe.move and stripe.move.target == (piece, self._me.id)):
            raise Later("the move has been called off")
        return self._local(state, region, stripe, stripe.move.target)

    def _poison(self, region: str, index: int, piece: str, runs: list[tuple[int, int]]) -> None:
        """Mark the bytes of a move's target that were copied from poisoned ones."""
        with self._replicas.lock:
            segment = self._incoming(region, index, piece).segment
            for offset, nbytes in runs:
                poison(segment, offset, nbytes)

    def _follow(
        self, region: str, index: int, piece: str, holder: list[Any], access: str
    ) -> Message:
        """Give a holder's coherent windows a signal, and at the move's target the copy too."""
        who, tickets = Holder(holder[0], Peer(*holder[1]), holder[2]), {}
        with self._replicas.lock:
            stripe = self._reconcile().stripe(region, index)
            if not (stripe and stripe.move and stripe.move.target.id == piece):
                raise Later("the move has been called off")
            if stripe.move.target.lender == self._me.id:
                local = self._incoming(region, index, piece)
                if who not in local.tickets:
                    self._replicas.grant(piece, who, access)
                tickets["copy"] = str(local.tickets[who])
            tickets["signal"] = str(self._signals.open(who, region, index, stripe.move.target))
        return {"tickets": tickets}

    def _receive_many(self, pieces: list[tuple[str, int, str]]) -> Message:
        """`receive` for each, up to the first that fails."""
        tickets = {}
        with logged("take all the stripes of a batch", Error):
            for region, index, piece in pieces:
                tickets[piece] = self._receive(region, index, piece)["ticket"]
        return {"tickets": tickets}

    def _reconcile_now(self, ended: str = "") -> None:
        """ended: a region that the caller has deleted, which the directory may since have lost."""
        if ended in self._reconcile().regions:
            with suppress(StoreSilent):
                self._directory.change(lambda state: state.regions.pop(ended, None), _BRIEF_WAIT)
            self._reconcile()

    def _leave(self) -> None:
        """Its drain has been forced, which the directory may lose before this lender reads it."""
        self._is_dismissed = True
        # So that borrowers are locked out by the time that the drain returns.
        with logged("free what a forced drain has given up", Error):
            self._reconcile()
        self._wakeup.set()

    def _status(self) -> Message:
        regions = list(set(self._mover.sources.values()))
        # softub 0.1 knows only "moving".
        return {
            "moving": next(iter(regions), None),
            "regions": regions,
            "counters": dict(self._mover.counters),
        }

    def _touched(self, counts: list[tuple[str, int, int]]) -> None:
        with self._replicas.lock:
            for replica, page, count in counts:
                if (local := self._replicas.by_id.get(replica)) and page in local.pages:
                    local.touches[page] += count

    def _hottest(self, region: str, count: int) -> Message:
        with self._replicas.lock:
            replicas = self._replicas.of_region(region).values()
            holders = {holder for local in replicas for holder in local.tickets}
        with logged("collect a borrower's access counts", Error):
            self._mover.call_holders(holders, "report")
        touches: Counter[int] = Counter()
        with self._replicas.lock:
            for local in replicas:
                touches.update(local.touches)
        return {"pages": touches.most_common(count)}
