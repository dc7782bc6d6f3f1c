"""What the pool's directory notes about a series. Unlike regions, that outlasts any lender."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from softub.memory import Pool, State, family_note_of, note_of
from softub.torch._checkpoint._records import VERSION, Key, Placement, Summary, check_version

_T = TypeVar("_T")


@dataclass
class Entries:
    """Keys are given as text."""

    # Every save from its beginning to the end of its removal. One of version 1 has no placement.
    saves: dict[str, Placement | None] = field(default_factory=dict)
    # Those whose removal has begun. They can never be committed.
    ended: list[str] = field(default_factory=list)
    # The directory's identity when each began. After a rebuild, a commit may be missing here.
    begun_in: dict[str, str] = field(default_factory=dict)
    # Those that were found with their heads out of reach, and may be committed.
    doubted: list[str] = field(default_factory=list)
    # The regions of a pruned save, for the next to take.
    spare: Placement | None = None
    # Those that a load has passed over since the last commit.
    passed: list[str] = field(default_factory=list)


class Ledger:
    """A committed save also has its summary in its head's note, which `Pool.delete` removes."""

    def __init__(self, pool: Pool, series: str) -> None:
        self._pool = pool
        self._series = series
        self._note = f"checkpoints/{series}"
        self._census = family_note_of(f"{series}@")

    def entries(self, state: State) -> Entries:
        if (note := state.notes.get(self._note)) is None:
            return Entries()
        check_version(f"series {self._series!r}", note["version"])
        saves = {key: each and Placement(*each) for key, each in note["saves"].items()}
        spare = note["spare"] and Placement(*note["spare"])
        lists = {name: [*note[name]] for name in ("ended", "doubted", "passed")}
        return Entries(saves, begun_in={**note["begun_in"]}, spare=spare, **lists)

    def summary(self, state: State, key: Key) -> Summary | None:
        text = state.notes.get(note_of(str(key)))
        return Summary.decode(key, text.encode()) if text else None

    def census(self, epoch: str) -> dict[str, int] | None:
        """The copies of each committed save, if they were counted in this epoch of the pool."""
        counted_in, copies = self._pool._state().notes.get(self._census, (None, None))
        return copies if counted_in == epoch else None

    def note_census(self, epoch: str, copies: dict[str, int]) -> None:
        def edit(entries: Entries, state: State) -> None:
            # It may be of a save that has been removed since, or lack one that is newer.
            counted = {key: count for key, count in copies.items() if key in entries.saves}
            state.notes[self._census] = [epoch, counted]

        self._change(edit)

    def begin(self, key: Key, placement: Placement, spare: Placement | None) -> Placement:
        """Note a save as unfinished. It takes `spare` instead, if no other has."""

        def edit(entries: Entries, state: State) -> Placement:
            taken = placement
            if spare and spare == entries.spare:
                taken, entries.spare = spare, None
            entries.saves[str(key)] = taken
            entries.begun_in[str(key)] = state.identity.id
            return taken

        return self._change(edit)

    def commit(self, key: Key, placement: Placement | None, summary: Summary) -> bool:
        """False means that its removal has begun."""

        def edit(entries: Entries, state: State) -> bool:
            if str(key) in entries.ended or not state.named(str(key)):
                return False
            entries.saves[str(key)] = placement
            state.notes[note_of(str(key))] = summary.encode().decode()
            return True

        return self._change(edit)

    def doubt(self, key: Key) -> None:
        """So that it is still missed after a forced drain has deleted its head."""

        def edit(entries: Entries, state: State) -> None:
            if state.named(str(key)) and str(key) not in entries.doubted:
                entries.saves.setdefault(str(key), None)
                entries.doubted.append(str(key))

        self._change(edit)

    def end(self, key: Key, placement: Placement | None, *, even_if_committed: bool) -> bool:
        """Begin a removal, and return whether it may go on."""

        def edit(entries: Entries, state: State) -> bool:
            if not even_if_committed and self.summary(state, key):
                return False
            self._end(entries, state, key, placement)
            return True

        return self._change(edit)

    def retire(self, key: Key, placement: Placement) -> bool:
        """Begin the removal of a committed save. Return whether its regions are the spare."""

        def edit(entries: Entries, state: State) -> bool:
            is_spare = not entries.spare and self.summary(state, key) is not None
            if is_spare:
                entries.spare = placement
            self._end(entries, state, key, None if is_spare else placement)
            return is_spare

        return self._change(edit)

    def forget(self, key: Key) -> None:
        def edit(entries: Entries, state: State) -> None:
            entries.saves.pop(str(key), None)
            entries.begun_in.pop(str(key), None)
            for keys in entries.ended, entries.doubted, entries.passed:
                keys[:] = [each for each in keys if each != str(key)]

        self._change(edit)

    def take_spare(self) -> Placement | None:
        def edit(entries: Entries, state: State) -> Placement | None:
            spare, entries.spare = entries.spare, None
            return spare

        return self._change(edit)

    def pass_over(self, added: Collection[str], removed: Collection[str]) -> None:
        def edit(entries: Entries, state: State) -> None:
            entries.passed = sorted({*entries.passed, *added}.difference(removed))

        self._change(edit)

    def _end(self, entries: Entries, state: State, key: Key, placement: Placement | None) -> None:
        state.notes.pop(note_of(str(key)), None)
        if str(key) not in entries.ended:
            entries.saves[str(key)] = placement
            entries.ended.append(str(key))

    def _change(self, edit: Callable[[Entries, State], _T]) -> _T:
        def apply(state: State) -> _T:
            result = edit(entries := self.entries(state), state)
            if entries == Entries():
                state.notes.pop(self._note, None)
                state.notes.pop(self._census, None)
            elif entries != self.entries(state):
                state.notes[self._note] = {"version": VERSION, **asdict(entries)}
            return result

        return self._pool._directory.change(apply)
