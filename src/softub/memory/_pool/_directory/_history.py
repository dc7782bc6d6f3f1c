"""Notes that tell what a directory has forgotten from what was deleted from it.

A transaction that changes what a lender holds marks that lender and region. The lender later swaps
its marks for a higher stamp. So a directory with the mark or the stamp has known the region,
however it has been copied since, and if it does not list the region, that has ended.

    stamps/LENDER          stays after the lender has left. Those of softub 0.1 have none
    marks/LENDER/REGION    CHANGED or ENDED. REGION is "" for the lender's own record
    versions/REGION        by stripe, how often its copies have changed
    conflicts/NAME         the regions that came back to find their name taken
    clock                  counts the changes to settings: quotas, and the notes of other modules
    edits/TABLE/KEY        the clock at a setting's last change
"""

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

from softub._base import PeerLost
from softub.memory._pool._records._state import (
    MAX_LENDERS,
    Identity,
    RegionRecord,
    State,
    Stripe,
    new_id,
    remembers,
)

CHANGED, ENDED = 1, 2
_OWN_NOTES = ("stamps/", "marks/", "versions/", "clock", "edits/", "identity")
# The removal of a setting is remembered for this many ticks of the clock.
_KEPT_EDITS = 4096


class Stamp(NamedTuple):
    number: int
    # The order of joining.
    serial: int
    # It has been drained, so whatever it may hold is given up.
    dismissed: bool = False
    # The number that it is about to take.
    proposed: int = 0


class Claim(NamedTuple):
    """A point in a lender's history: its stamp, and a region that was marked under that."""

    lender: str
    number: int
    region: str | None = None

    def is_known_to(self, state: State) -> bool:
        number = number_of(state, self.lender)
        if self.region is None:
            return number >= self.number > 0
        return number > self.number or mark_of(state, self.lender, self.region) > 0


def stamp_of(state: State, lender: str) -> Stamp | None:
    note = state.notes.get(f"stamps/{lender}")
    return Stamp(*note) if note else None


def set_stamp(state: State, lender: str, stamp: Stamp) -> None:
    state.notes[f"stamps/{lender}"] = list(stamp)


def number_of(state: State, lender: str) -> int:
    return stamp.number if (stamp := stamp_of(state, lender)) else 0


def is_dismissed(state: State, lender: str) -> bool:
    return bool((stamp := stamp_of(state, lender)) and stamp.dismissed)


def mark_of(state: State, lender: str, region: str) -> int:
    return int(state.notes.get(f"marks/{lender}/{region}", 0))


def mark(state: State, lenders: Iterable[str], region: str, how: int) -> None:
    for lender in filter(remembers, lenders):
        state.put_note(f"marks/{lender}/{region}", how)


def notes_under(state: State, prefix: str) -> dict[str, Any]:
    """By the rest of their keys. It goes through every note."""
    return {key[len(prefix) :]: state.notes[key] for key in state.notes if key.startswith(prefix)}


def versions_of(state: State, region: str) -> dict[str, int]:
    return dict(state.notes.get(f"versions/{region}", {}))


def claims(state: State, region: RegionRecord) -> Iterator[Claim]:
    """A directory that knows any of these has known the region."""
    for lender in {replica.lender for stripe in region.stripes for replica in stripe.copies}:
        if stamp := stamp_of(state, lender):
            is_marked = mark_of(state, lender, region.id)
            yield Claim(lender, stamp.number, region.id if is_marked else None)


def is_behind(state: State, earlier: State) -> bool:
    """Whether `state` lacks a change that `earlier` had, and so cannot have followed from it."""
    return state.identity.precedes(earlier.identity) or any(
        _lacks(state, earlier, key) for key in earlier.notes
    )


def _lacks(state: State, earlier: State, key: str) -> bool:
    (kind, _, name), note = key.partition("/"), earlier.notes[key]
    if kind == "stamps":
        number, was = number_of(state, name), Stamp(*note)
        if name in earlier.lenders:
            return number < was.number
        return name in state.lenders and (was.dismissed or number <= was.number)
    if kind == "marks":
        lender = name.partition("/")[0]
        is_due = lender in state.lenders and number_of(state, lender) <= number_of(earlier, lender)
        return is_due and state.notes.get(key, 0) < note
    if kind == "versions":
        versions = versions_of(state, name)
        return name in state.regions and any(versions.get(n, 0) < note[n] for n in note)
    if kind == "edits":
        return edit_of(state, name) < int(note)
    return False


def edit_of(state: State, setting: str) -> int:
    """With no note, the latest time at which it can have been removed."""
    forgotten = max(0, state.notes.get("clock", 0) - _KEPT_EDITS)
    return int(state.notes.get(f"edits/{setting}", forgotten))


def place_of(state: State, setting: str) -> tuple[MutableMapping[str, Any], str]:
    """Its table and key."""
    table, _, key = setting.partition("/")
    return getattr(state, table), key


def spent_notes(state: State, lender: str) -> list[str]:
    """The lender's marks, and the notes that nobody needs."""
    spent, oldest = [], state.notes.get("clock", 0) - _KEPT_EDITS
    for key in state.notes:
        kind, _, name = key.partition("/")
        if kind == "edits" and state.notes[key] < oldest:
            table, entry = place_of(state, name)
            is_spent = entry not in table
        elif kind == "versions":
            is_spent = name not in state.regions
        elif kind == "conflicts":
            is_spent = not any(region in state.regions for region in state.notes[key])
        elif kind == "marks":
            owner = name.partition("/")[0]
            is_spent = owner == lender or (
                owner not in state.lenders and is_dismissed(state, owner)
            )
        else:
            continue
        if is_spent:
            spent.append(key)
    return spent


def admit(state: State, lender: str) -> None:
    """For a lender that joins. The oldest stamps of those that have left make way."""
    if not state.identity.id:
        state.identity = Identity(new_id())
    serials = {key: Stamp(*note).serial for key, note in notes_under(state, "stamps/").items()}
    left = sorted((key for key in serials if key not in state.lenders), key=serials.__getitem__)
    for key in left[:-MAX_LENDERS]:
        for region in notes_under(state, f"marks/{key}/"):
            del state.notes[f"marks/{key}/{region}"]
        del state.notes[f"stamps/{key}"]
    set_stamp(state, lender, Stamp(1, max(serials.values(), default=0) + 1))


def end_region(state: State, region: str, lenders: Iterable[str]) -> None:
    """Even one that the directory has lost, and that its lenders would restore."""
    if state.regions.pop(region, None) is None:
        mark(state, lenders, region, ENDED)


def dismiss(state: State, lender: str) -> None:
    state.remove_lender(lender)
    if stamp := stamp_of(state, lender):
        set_stamp(state, lender, stamp._replace(dismissed=True))


def note_change(before: State, after: State, table: str, key: str) -> None:
    """Add the notes that go with a change to one entry."""
    if table == "regions":
        _note_region(before, after, key)
    elif table == "quotas" or (table == "notes" and not key.startswith(_OWN_NOTES)):
        _note_edit(before, after, f"edits/{table}/{key}")
    elif table == "lenders" and (old := before.lenders.get(key)):
        new = after.lenders.get(key, old)
        if (old.pages, old.draining) != (new.pages, new.draining):
            mark(after, [key], "", CHANGED)


def _note_region(before: State, after: State, key: str) -> None:
    old, new = before.regions.get(key), after.regions.get(key)
    if not (old and new):
        mark(after, (old or after.regions[key]).lenders, key, CHANGED if new else ENDED)
        return
    pairs = enumerate(zip(old.stripes, new.stripes, strict=True))
    if not (changed := {str(n): pair for n, pair in pairs if pair[0] != pair[1]}):
        return
    stripes = (stripe for pair in changed.values() for stripe in pair)
    mark(after, {each.lender for stripe in stripes for each in stripe.reserved}, key, CHANGED)
    # A rebuild brings versions of its own.
    if (versions := versions_of(after, key)) != versions_of(before, key):
        return
    for index, (was, now) in changed.items():
        _check_certain(after, new, was, now)
        if was.copies != now.copies:
            versions[index] = versions.get(index, 0) + 1
            after.notes[f"versions/{key}"] = versions


def _check_certain(state: State, region: RegionRecord, was: Stripe, now: Stripe) -> None:
    """A copy that may have missed writes must not become the only one, nor be copied."""
    sources = [now.move.source] if now.move and now.move != was.move else now.copies
    if all(state.is_in_doubt(was, replica) for replica in sources):
        raise PeerLost(
            f"region {region.label!r}: one lender was out of touch when the pool's directory was "
            "lost, and only the other knows whether it has missed a write; bring that one back, "
            "or delete the region"
        )


def _note_edit(before: State, after: State, key: str) -> None:
    # A rebuild brings times of its own.
    if after.notes.get(key) == before.notes.get(key):
        after.notes[key] = after.notes["clock"] = after.notes.get("clock", 0) + 1
