"""The part of the directory that a process asks for, read as it asks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from softub.memory._pool._directory._cache import Cache
from softub.memory._pool._directory._entries import MOVED, MOVES, NAMES, TABLES, Entries
from softub.memory._pool._directory._ledger import Ledger
from softub.memory._pool._records._state import Identity, LenderRecord, Measure, RegionRecord, State

_T = TypeVar("_T")


class Members(NamedTuple):
    """What is the same throughout an epoch."""

    epoch: str
    lenders: Mapping[str, LenderRecord]
    quotas: Mapping[str, int]
    identity: Identity


class Retry(Protocol):
    def __call__(self, attempt: Callable[[], _T], /) -> _T:
        """Call `attempt`, perhaps again if the store is silent."""


class Excerpt(State):
    """Each entry is from its revision or a later one, and stays as it was first read.

    Going through all its regions or notes reads the whole directory, which then takes its place.
    """

    def __init__(
        self,
        entries: Entries,
        revision: str,
        members: Members,
        cache: Cache,
        read_whole: Callable[[], State],
        ask: Retry,
    ) -> None:
        self.revision, self.identity = revision, members.identity
        self.members, self.cache = members, cache
        self.ledger = Ledger(entries, cache)
        # The keys that have been read.
        self.texts: dict[str, str | None] = {}
        self.has_totalled = False
        self._entries, self._read_whole, self._ask = entries, read_whole, ask
        self._whole: State | None = None
        regions, notes = _Table(self, "regions"), _Table(self, "notes")
        self._set_tables(members.lenders, members.quotas, regions, notes)

    def named(self, name: str) -> RegionRecord | None:
        if self._whole:
            return self._whole.named(name)
        key = self._text(NAMES + name)
        region = self.regions.get(key) if key else None
        return region if region and region.name == name else None

    def moving(self) -> Iterable[str]:
        if self._whole:
            return self._whole.moving()
        self._text(MOVED)
        return self._ask(lambda: self.cache.list(MOVES))

    def total(self, measure: Measure, name: str | None = None) -> Counter[str]:
        # Only a tenant that has a quota has an account.
        if self._whole or (measure == "charged" and name not in self.quotas):
            return self.whole().total(measure, name)
        self.has_totalled = True
        return self._ask(lambda: self.ledger.total(measure, name))

    def whole(self) -> State:
        if self._whole is None:
            whole = self._read_whole()
            # A region may be on one that has joined since, or have been read before one left.
            self.lenders = {**self.lenders, **whole.lenders}
            self._whole = whole
        return self._whole

    def entry(self, table: str, name: str) -> Any:
        if self._whole:
            return getattr(self._whole, table)[name]
        if (text := self._text(key := TABLES[table] + name)) is None:
            raise KeyError(name)
        value = self._entries.decode(key, text)
        if table == "regions" and not value.lenders <= self.lenders.keys():
            self.whole()
        return value

    def _text(self, key: str) -> str | None:
        if key not in self.texts:
            self.texts.setdefault(key, self._ask(lambda: self.cache.get(key)))
        return self.texts[key]


class _Table(Mapping[str, Any]):
    def __init__(self, excerpt: Excerpt, name: str) -> None:
        self._excerpt, self._name = excerpt, name

    def __getitem__(self, key: str) -> Any:
        return self._excerpt.entry(self._name, key)

    def __iter__(self) -> Iterator[str]:
        yield from (getattr(self._excerpt.whole(), self._name))

    def __len__(self) -> int:
        return len(getattr(self._excerpt.whole(), self._name))
