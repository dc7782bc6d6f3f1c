"""A change to the directory, and the transaction that makes it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from softub._coord import REVISION, StartsWith
from softub.memory._pool._directory._entries import (
    IDENTITY,
    MOVED,
    MOVES,
    NAMES,
    NOTES,
    TABLES,
    Entries,
    as_text,
    epoch_of,
    index_of,
    new_revision,
)
from softub.memory._pool._directory._excerpt import Excerpt
from softub.memory._pool._directory._history import note_change
from softub.memory._pool._directory._ledger import rewrite
from softub.memory._pool._directory._snapshot import Snapshot
from softub.memory._pool._directory._tables import Overlay
from softub.memory._pool._records._state import Measure, RegionRecord, State, Totals, new_id, tally

# etcd allows 128 operations along each line of nested transactions. The receipt and the epoch take
# three, and up to this many changes take 32.
_MAX_EXPECTED, _MAX_CHANGES = 90, 1024


class Draft(State):
    """The state as an edit leaves it."""

    def __init__(self, base: Snapshot | Excerpt) -> None:
        self._base = base
        self._tables = {name: Overlay(getattr(base, name)) for name in TABLES}
        self._regions: Overlay[RegionRecord] = self._tables["regions"]
        self._set_tables(**self._tables)
        self.identity = base.identity
        self._unread_notes: dict[str, object] = {}

    def put_note(self, key: str, value: object) -> None:
        self._unread_notes[key] = value

    def finish(self) -> None:
        """Add the notes that go with the edit."""
        for table, name, _, _ in list(self._changes()):
            note_change(self._base, self, table, name)
        if self.identity != self._base.identity:
            self.notes[IDENTITY] = self.identity.as_note()

    def named(self, name: str) -> RegionRecord | None:
        changes = self._regions.changes()
        for _, new in changes.values():
            if new and new.name == name:
                return new
        found = self._base.named(name)
        return None if found is None or found.id in changes else found

    def moving(self) -> Iterable[str]:
        keys = {*self._base.moving(), *self._regions.changes()}
        return [key for key in keys if key in self.regions]

    def total(self, measure: Measure, name: str | None = None) -> Counter[str]:
        total = self._base.total(measure, name)
        total.update({key: n for (of, key), n in self._added().items() if of == measure})
        return total

    def is_changed(self) -> bool:
        return bool(self._unread_notes) or any(each.changes() for each in self._tables.values())

    def transaction(
        self, entries: Entries, *, may_fold: bool, ends_epoch: bool
    ) -> tuple[dict[str, str | StartsWith | None], dict[str, str | None]]:
        """What it expects, and what it changes."""
        changes = {}
        for table, name, _, new in self._changes():
            changes[TABLES[table] + name] = entries.encode(TABLES[table] + name, new)
        for name, note in self._unread_notes.items():
            changes[NOTES + name] = entries.encode(NOTES + name, note)
        changes |= self._index_changes(entries)
        base, epoch = self._base, epoch_of(self._base.revision)
        alters_members = bool(self._tables["lenders"].changes() or self._tables["quotas"].changes())
        alters_members |= self.identity != base.identity
        changes[REVISION] = new_revision(None if ends_epoch or alters_members else epoch)
        unchanged: dict[str, str | StartsWith | None] = {REVISION: base.revision}
        if isinstance(base, Snapshot):
            return unchanged, changes | rewrite(entries, base.totals + self._added(), self)

        if any(None in pair for pair in self._tables["quotas"].changes().values()):
            base.whole()  # to open or close a tenant's account
        accounts, amounts = base.ledger.add(self._added(), self, may_fold=may_fold)
        expected = {REVISION: StartsWith(epoch or "")} | base.texts | accounts
        # The ledger guards only the limits that the change leaves as they are.
        needs_all = base.has_totalled and alters_members
        fits = len(expected) <= _MAX_EXPECTED and len(changes) + len(amounts) <= _MAX_CHANGES
        return expected if fits and not needs_all else unchanged, changes | amounts

    def outcome_in(self, state: State) -> bool | None:
        """Whether a later state shows that it was applied. None means that it cannot tell."""
        olds, news, found = [], [], []
        for table, name, old, new in self._changes():
            olds.append(old)
            news.append(new)
            found.append(getattr(state, table).get(name))
        return {as_text(olds): False, as_text(news): True}.get(as_text(found))

    def _changes(self) -> Iterator[tuple[str, str, Any, Any]]:
        for table, overlay in self._tables.items():
            for name, (old, new) in overlay.changes().items():
                yield table, name, old, new

    def _added(self) -> Totals:
        pairs = self._regions.changes().values()
        return tally((new for _, new in pairs if new), less=(old for old, _ in pairs if old))

    def _index_changes(self, entries: Entries) -> dict[str, str | None]:
        held, due = dict[str, str](), dict[str, str]()
        if epoch_of(self._base.revision):
            for old, new in self._regions.changes().values():
                held |= index_of(old)
                due |= index_of(new)
        else:
            for index in NAMES, MOVES:
                held |= {index + key: text for key, text in entries.metadata.list(index).items()}
            for region in self.regions.values():
                due |= index_of(region)
        changes = {key: due.get(key) for key in held | due if held.get(key) != due.get(key)}
        if any(key.startswith(MOVES) for key in due):
            changes[MOVED] = new_id()
        return changes
