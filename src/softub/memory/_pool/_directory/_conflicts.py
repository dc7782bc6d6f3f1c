"""Names that a directory gave out again while it had lost their regions.

The region that comes back is listed as ID.NAME, and the note `conflicts/NAME` has its id.
"""

from dataclasses import replace
from typing import Any

from softub.memory._pool._directory._history import notes_under
from softub.memory._pool._records._errors import NameConflict
from softub.memory._pool._records._state import RegionRecord, State

_NOTES = "conflicts/"
_MAX_NAME = 48


def displaced_name(region: str, name: str) -> str:
    return f"{region}.{name}"[:_MAX_NAME]


def record(state: State, name: str, region: str) -> None:
    state.notes[_NOTES + name] = sorted({*state.notes.get(_NOTES + name, ()), region})


def displaced(state: State, name: str) -> list[RegionRecord]:
    """The regions that have come back to find that name taken, and have yet to get it."""
    keys = state.notes.get(_NOTES + name, ()) if state.identity.generation else ()
    return [each for each in map(state.regions.get, keys) if each and each.name != name]


def settle(name: str, state: State) -> None:
    """Give a name back to the only region that is left of those that were made under it."""
    if len(rivals := _rivals(state, name)) > 1:
        raise NameConflict(
            f"the regions {', '.join(each.id for each in rivals)} were all made under the name "
            f"{name!r}, the last while the pool's directory had lost the others; open each by its "
            "id, and delete all but one, which then has the name"
        )
    # The note stays, since a backup may undo this.
    for region in rivals:
        state.regions[region.id] = replace(region, name=name)


def describe(state: State) -> list[dict[str, Any]]:
    names = sorted(notes_under(state, _NOTES)) if state.identity.generation else []
    found = {name: [each.id for each in _rivals(state, name)] for name in names}
    return [{"name": name, "regions": ids} for name, ids in found.items() if len(ids) > 1]


def _rivals(state: State, name: str) -> list[RegionRecord]:
    """Those that are displaced, and then the one that displaced them."""
    if (found := displaced(state, name)) and (holder := state.named(name)):
        found.append(holder)
    return found
