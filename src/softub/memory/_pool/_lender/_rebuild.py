"""Giving a directory back what it has lost, from the state that one lender last saw.

Any number of lenders may do this, in any order and however old their states are. Each adds what
the directory has never known, and removes what it has itself seen end. Nothing here does I/O.
"""

from collections.abc import Container, Iterator
from dataclasses import replace

from softub.memory._pool._directory import _conflicts, _history
from softub.memory._pool._directory._conflicts import displaced_name
from softub.memory._pool._directory._history import (
    mark_of,
    notes_under,
    number_of,
    set_stamp,
    stamp_of,
)
from softub.memory._pool._records._state import (
    Identity,
    RegionRecord,
    Replica,
    State,
    Stripe,
    new_id,
    remembers,
)

# The stripes and other entries in one transaction, which keeps it within etcd's 1.5 MiB.
_BATCH = 512
# It ends the id of a lender that stands in for copies that are gone.
_GONE = "_gone"


class Rebuild:
    """One transaction's part of it."""

    def __init__(
        self, known: State, me: str, held: Container[str], in_touch: bool, state: State
    ) -> None:
        """held: the ids of the replicas that the lender `me` has.

        in_touch: it has followed the directory until now, so `known` is a second old at most.
        """
        self._known, self.state = known, state
        self._me, self._held, self._in_touch = me, held, in_touch
        self._changes = 0
        self._added: set[str] = set()
        # The ids of the regions that were renamed, and the names that they had.
        self.displaced: dict[str, str] = {}
        self.found_loss = False

    @property
    def is_complete(self) -> bool:
        return self._changes < _BATCH

    def run(self, number: int) -> "Rebuild":
        """Once it is complete, the lender has reported, and its stamp has this number."""
        state = self.state
        unknown = [each for each in state.regions.values() if each.id not in self._known.regions]
        is_behind = _history.is_behind(state, self._known)
        if not self._belongs():
            return self
        self._restore_lenders()
        self._restore_settings()
        self._remove_ended(unknown)
        self._restore_regions()
        self._restore_marks()
        self.found_loss = is_behind or self._changes > 0
        if self.found_loss:
            self._renew_identity()
        # A stamp vouches for the regions, so it goes in only once they all have.
        if self.is_complete:
            self._restore_stamps()
            self._report(number)
        return self

    def _belongs(self) -> bool:
        """One that was removed comes back only with data that nobody has chosen to give up."""
        stamp = stamp_of(self.state, self._me)
        if self._me in self.state.lenders or stamp is None:
            return True
        if stamp.dismissed or not any(
            self._is_forgotten(region) and any(each.id in self._held for each in _copies(region))
            for region in self._known.regions.values()
        ):
            return False
        self.state.lenders[self._me] = self._known.lenders[self._me]
        return True

    def _is_forgotten(self, region: RegionRecord) -> bool:
        if region.id in self.state.regions:
            return False
        claims = list(_history.claims(self._known, region))
        return bool(claims) and not any(
            mark_of(self.state, claim.lender, region.id) or claim.is_known_to(self.state)
            for claim in claims
        )

    def _restore_lenders(self) -> None:
        known, state = self._known, self.state
        for key, record in known.lenders.items():
            if (stamp := stamp_of(known, key)) is None:
                continue
            if stamp_of(state, key) is None:
                state.lenders[key] = record
                set_stamp(state, key, _history.Stamp(0, stamp.serial))
                self._added.add(key)
                self._changes += 1
            elif (listed := state.lenders.get(key)) and self._has_later_record(key):
                state.lenders[key] = replace(listed, pages=record.pages, draining=record.draining)

    def _has_later_record(self, lender: str) -> bool:
        ours, theirs = (
            (number_of(each, lender), mark_of(each, lender, ""))
            for each in (self._known, self.state)
        )
        # A mark in the directory may be that of a change since the loss.
        return ours > theirs and not theirs[1]

    def _restore_settings(self) -> None:
        known, state = self._known, self.state
        # A quota that softub 0.1 has set has no time, and counts only in a store that is new.
        for tenant, quota in known.quotas.items() if not number_of(state, self._me) else ():
            setting = f"edits/quotas/{tenant}"
            if not (setting in known.notes or setting in state.notes or tenant in state.quotas):
                state.quotas[tenant] = quota
        for setting, time in notes_under(known, "edits/").items():
            if time > _history.edit_of(state, setting) and self.is_complete:
                (ours, key), (theirs, _) = (_history.place_of(s, setting) for s in (known, state))
                theirs.pop(key, None)
                if key in ours:
                    theirs[key] = ours[key]
                state.notes[f"edits/{setting}"] = time
                self._changes += 1
        if self.is_complete and known.notes.get("clock", 0) > state.notes.get("clock", 0):
            state.notes["clock"] = known.notes["clock"]

    def _remove_ended(self, unknown: list[RegionRecord]) -> None:
        state, names = self.state, set()
        for region in unknown:
            if self.is_complete and self._saw_end(region):
                del state.regions[region.id]
                names.add(region.name)
                self._changes += len(region.stripes)
        renamed = [r for r in state.regions.values() if (r.name or "").startswith(f"{r.id}.")]
        for name in filter(None, names):
            if heir := next((r for r in renamed if r.name == displaced_name(r.id, name)), None):
                state.regions[heir.id] = replace(heir, name=name)
                renamed.remove(heir)

    def _saw_end(self, region: RegionRecord) -> bool:
        """Of one that the directory lists and `known` does not. It may only be newer."""
        if region.ready and any(map(self._is_missing, _copies(region))):
            return True
        return any(
            mark_of(self._known, claim.lender, region.id) == _history.ENDED
            or (region.ready and claim.region is None and claim.is_known_to(self._known))
            for claim in _history.claims(self.state, region)
        )

    def _is_missing(self, replica: Replica) -> bool:
        return replica.lender == self._me and replica.id not in self._held

    def _restore_regions(self) -> None:
        names = {region.name: region for region in self.state.regions.values() if region.name}
        for region in self._known.regions.values():
            if not self.is_complete:
                return
            if not region.ready and any(map(self._is_missing, _copies(region))):
                # It cannot have been finished, whatever another lender took it for.
                if (made := self.state.regions.get(region.id)) and made.ready:
                    del self.state.regions[region.id]
                    self._changes += len(region.stripes)
            elif listed := self.state.regions.get(region.id):
                self._update(region, listed)
            elif self._is_forgotten(region):
                self._add(region, names.get(region.name or ""))

    def _add(self, region: RegionRecord, namesake: RegionRecord | None) -> None:
        name = region.name
        if namesake and not namesake.ready and namesake.id not in self._known.regions:
            # It has no data yet, and its creator tries again.
            self.state.regions.pop(namesake.id, None)
        elif name and namesake:
            _conflicts.record(self.state, name, region.id)
            self.displaced[region.id], name = name, displaced_name(region.id, name)
        # Its creator may have finished it unseen, and its lease would then free a named region.
        stripes = tuple(self._checked(stripe, (), ready=True) for stripe in region.stripes)
        self.state.regions[region.id] = replace(region, name=name, stripes=stripes, ready=True)
        if versions := _history.versions_of(self._known, region.id):
            self.state.notes[f"versions/{region.id}"] = versions
        self._changes += len(stripes)

    def _update(self, region: RegionRecord, listed: RegionRecord) -> None:
        ours, theirs = (_history.versions_of(each, region.id) for each in (self._known, self.state))
        later = {index: n for index, n in ours.items() if n > theirs.get(index, 0)}
        ready = region.ready or listed.ready
        stripes = tuple(
            self._checked(mine if str(index) in later else its, its.reserved, ready=ready)
            for index, (mine, its) in enumerate(zip(region.stripes, listed.stripes, strict=True))
        )
        if later or (stripes, ready) != (listed.stripes, listed.ready):
            copies = min(region.copies, listed.copies)
            self.state.regions[region.id] = replace(
                listed, stripes=stripes, ready=ready, copies=copies
            )
            if later:
                self.state.notes[f"versions/{region.id}"] = theirs | later
            self._changes += len(stripes)

    def _checked(self, stripe: Stripe, listed: Container[Replica], *, ready: bool) -> Stripe:
        """Without the copies that are gone. A lender of softub 0.1 would serve those as zeros."""

        def is_gone(replica: Replica) -> bool:
            if ready and self._is_missing(replica) and replica in stripe.copies:
                return True
            is_kept = replica.lender in self.state.lenders and remembers(replica.lender)
            return not (is_kept or replica in listed)

        if not any(map(is_gone, stripe.reserved)):
            return stripe
        if (rest := stripe.without(is_gone)).copies:
            return rest
        # A lender that no process answers for keeps the region listed, as lost.
        last = stripe.copies[0]
        record = self._known.lenders.get(last.lender) or self.state.lenders[last.lender]
        peer = record.peer._replace(id=last.lender.removesuffix(_GONE) + _GONE)
        self.state.lenders[peer.id] = replace(record, peer=peer, lost=True)
        return replace(rest, copies=(Replica(new_id(), peer.id),))

    def _restore_marks(self) -> None:
        """They tell a lender that was silent what has been deleted meanwhile."""
        known, state = self._known, self.state
        for rest, how in notes_under(known, "marks/").items():
            key = rest.partition("/")[0]
            is_due = key in state.lenders and number_of(state, key) <= number_of(known, key)
            if is_due and state.notes.get(f"marks/{rest}", 0) < how and self.is_complete:
                state.notes[f"marks/{rest}"] = how
                self._changes += 1

    def _renew_identity(self) -> None:
        ours, theirs = self._known.identity, self.state.identity
        is_recent = self._in_touch and (ours.is_recent or not ours.awaited)
        awaited, doubts = {*theirs.awaited, *self._added}, {*theirs.doubts}
        if theirs.generation <= ours.generation:
            theirs = Identity(new_id(), ours.generation + 1, is_recent)
            awaited = set(filter(remembers, self.state.lenders))
        if is_recent:
            doubts.clear()
        doubts.update(pair for pair in ours.doubts if pair[1] in awaited)
        self.state.identity = theirs._replace(
            is_recent=is_recent or theirs.is_recent,
            awaited=frozenset(awaited),
            doubts=frozenset(doubts),
        )

    def _restore_stamps(self) -> None:
        known, state = self._known, self.state
        for key, note in notes_under(known, "stamps/").items() if self.found_loss else ():
            ours, theirs = _history.Stamp(*note), stamp_of(state, key)
            if theirs is None or theirs.number < ours.number:
                set_stamp(state, key, (theirs or ours)._replace(number=ours.number))
            if key in known.lenders or key not in state.lenders:
                continue
            if ours.dismissed:
                _history.dismiss(state, key)
            elif number_of(state, key) <= ours.number:
                state.mark_lost(key)
                if not state.depends_on(key):
                    state.remove_lender(key)

    def _report(self, number: int) -> None:
        state, me = self.state, self._me
        identity = state.identity
        doubts = {pair for pair in identity.doubts if pair[1] != me}
        if identity.id != self._known.identity.id:
            self._keep_move_targets()
            # A copy of this lender's may have been dropped while it was out of touch.
            if not (self._in_touch or identity.is_recent):
                doubts.update((me, key) for key in identity.awaited & self._partners())
        awaited = frozenset(key for key in identity.awaited if key in state.lenders and key != me)
        state.identity = identity._replace(awaited=awaited, doubts=frozenset(doubts))
        if stamp := stamp_of(state, me):
            set_stamp(state, me, stamp._replace(number=number))

    def _keep_move_targets(self) -> None:
        """The move may have finished unseen, which its source will say. Otherwise it cancels it."""
        for region, index, stripe in self._known.stripes(self._known.moving()):
            if (move := stripe.move) and move.target.id in self._held:
                is_unchanged = self.state.stripe(region.id, index) == replace(stripe, move=None)
                if is_unchanged and move.source in self.state.live_copies(stripe):
                    self.state.set_stripe(region.id, index, stripe)

    def _partners(self) -> set[str]:
        pairs = ({each.lender for each in stripe.copies} for _, _, stripe in self.state.stripes())
        return {key for pair in pairs if self._me in pair for key in pair} - {self._me}


def unused_stand_ins(state: State) -> list[str]:
    """The lenders that stood in for copies that were gone, and whose regions have ended."""
    return [key for key in state.lenders if key.endswith(_GONE) and not state.used()[key]]


def remove_stand_ins(state: State) -> None:
    for key in unused_stand_ins(state):
        del state.lenders[key]


def _copies(region: RegionRecord) -> Iterator[Replica]:
    return (replica for stripe in region.stripes for replica in stripe.copies)
