"""The whole directory in memory, kept up at the cost of what changes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from softub._coord import REVISION, Changes
from softub.memory._pool._directory._entries import IDENTITY, NOTES, Entries
from softub.memory._pool._directory._tables import Frozen
from softub.memory._pool._records._state import (
    Identity,
    Measure,
    RegionRecord,
    State,
    Totals,
    tally,
)

_G = TypeVar("_G", bound=Hashable)


class Snapshot(State):
    """The state at one revision. Its lenders are one object for as long as they do not change."""

    def __init__(self) -> None:
        # The same for snapshots between which the store has given every change.
        self._lineage = object()
        self.totals: Totals = Counter()
        self._regions: Frozen[RegionRecord] = Frozen()
        self._notes: Frozen[Any] = Frozen()
        self._names: Frozen[str] = Frozen()
        self._moving: frozenset[str] = frozenset()
        self._set_tables({}, {}, self._regions, self._notes)

    def named(self, name: str) -> RegionRecord | None:
        return self.regions[self._names[name]] if name in self._names else None

    def moving(self) -> Iterable[str]:
        return self._moving

    def total(self, measure: Measure, name: str | None = None) -> Counter[str]:
        return Counter({key: n for (of, key), n in self.totals.items() if of == measure})

    def changed_since(self, earlier: "Snapshot") -> set[str]:
        """The regions that have been added, changed or removed."""
        return self._regions.differing(earlier._regions)

    def follows(self, earlier: State) -> bool:
        """False unless the store is known to have lost nothing between the two."""
        return isinstance(earlier, Snapshot) and earlier._lineage is self._lineage

    def updated(
        self, revision: str | None, values: Mapping[str, dict[str, Any]], *, follows: bool
    ) -> "Snapshot":
        """`values` has the new entries of each table, and None for those that are gone."""
        after, regions = Snapshot(), values["regions"]
        before = [self._regions[key] for key in regions if key in self._regions]
        listed = list(filter(None, regions.values()))
        after.revision = revision
        after.totals = self.totals + tally(listed, less=before) if regions else self.totals
        after._regions = self._regions.updated(regions)
        after._notes = self._notes.updated(values["#notes"])
        is_renewed = IDENTITY in values["#notes"]
        after.identity = Identity.read(values["#notes"][IDENTITY]) if is_renewed else self.identity
        after._lineage = self._lineage if follows else object()
        after._names = self._names.updated(
            {each.name: None for each in before if each.name}
            | {each.name: each.id for each in listed if each.name}
        )
        after._moving = self._moving.difference(regions) | {r.id for r in listed if r.is_moving}
        lenders = _updated(self.lenders, values["lenders"])
        quotas = _updated(self.quotas, values["quotas"])
        after._set_tables(lenders, quotas, after._regions, after._notes)
        return after


class Mirror:
    """One thread at a time may use it."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._snapshot = Snapshot()
        self._since: Changes | None = None
        # So that reading the whole store again costs the parsing of only what changed.
        self._texts: dict[str, str] = {}

    def catch_up(self) -> Snapshot:
        changes = self._entries.metadata.changes(self._since, NOTES)
        self._entries.check_version(changes.revision)
        texts = {key: text for key, text in changes.texts.items() if text != self._texts.get(key)}
        if changes.is_whole:
            texts |= dict.fromkeys(self._texts.keys() - changes.texts.keys())
        if texts:
            values: defaultdict[str, dict[str, Any]] = defaultdict(dict)
            for key in texts.keys() - {REVISION}:
                table, _, name = key.partition("/")
                text = texts[key]
                values[table][name] = None if text is None else self._entries.decode(key, text)
            self._snapshot = self._snapshot.updated(
                changes.revision, values, follows=not changes.is_whole
            )
            for key, text in texts.items():
                if text is None:
                    del self._texts[key]
                else:
                    self._texts[key] = text
        self._since = changes._replace(texts={})
        return self._snapshot


class Selection(Generic[_G]):
    """The regions that somebody has work on, in groups. One thread at a time may use it."""

    def __init__(self, group: Callable[[State, RegionRecord], _G | None]) -> None:
        """`group` may depend on the region and on the lenders. None or False leaves it out."""
        self._group = group
        self._state = Snapshot()
        self._group_of: dict[str, _G] = {}
        self._groups: dict[_G, set[str]] = {}

    def of(self, state: Snapshot) -> Mapping[_G, set[str]]:
        """The ids in each group, until the next call."""
        keys = state.changed_since(self._state)
        if state.lenders is not self._state.lenders:
            keys.update(state.regions)
        for key in keys:
            if (group := self._group_of.pop(key, None)) is not None:
                self._groups[group].remove(key)
                if not self._groups[group]:
                    del self._groups[group]
            region = state.regions.get(key)
            if region and (group := self._group(state, region)):
                self._group_of[key] = group
                self._groups.setdefault(group, set()).add(key)
        self._state = state
        return self._groups


def _updated(table: Mapping[str, Any], changes: Mapping[str, Any]) -> Mapping[str, Any]:
    if not changes:
        return table
    return {key: value for key, value in {**table, **changes}.items() if value is not None}
