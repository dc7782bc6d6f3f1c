"""Mappings in which a change costs the same at any size. None as a value stands for no entry."""

from collections.abc import Iterator, Mapping, MutableMapping
from itertools import chain
from typing import TypeVar

_BUCKETS = 512

_V = TypeVar("_V")


class Frozen(Mapping[str, _V]):
    """It never changes. One that is made from it shares all the buckets that are the same."""

    def __init__(self, buckets: list[dict[str, _V]] | None = None) -> None:
        self._buckets = buckets or [{}] * _BUCKETS

    def updated(self, changes: Mapping[str, _V | None]) -> "Frozen[_V]":
        if not changes:
            return self
        buckets = self._buckets.copy()
        for key, value in changes.items():
            if buckets[n := hash(key) % _BUCKETS] is self._buckets[n]:
                buckets[n] = buckets[n].copy()
            if value is None:
                buckets[n].pop(key, None)
            else:
                buckets[n][key] = value
        return Frozen(buckets)

    def differing(self, other: "Frozen[_V]") -> set[str]:
        """The keys that only one of the two has, or that do not have the same object in both."""
        if other is self:
            return set()
        return {
            key
            for mine, its in zip(self._buckets, other._buckets, strict=True)
            if mine is not its
            for key in mine | its
            if mine.get(key) is not its.get(key)
        }

    def __getitem__(self, key: str) -> _V:
        return self._buckets[hash(key) % _BUCKETS][key]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._buckets)

    def __len__(self) -> int:
        return sum(map(len, self._buckets))


class Overlay(MutableMapping[str, _V]):
    """It keeps its changes apart from the mapping below it, which stays as it is."""

    def __init__(self, below: Mapping[str, _V]) -> None:
        self._below = below
        self._written: dict[str, _V | None] = {}

    def changes(self) -> dict[str, tuple[_V | None, _V | None]]:
        """Each key's old and new value, where they differ."""
        pairs = {key: (self._below.get(key), new) for key, new in self._written.items()}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def __getitem__(self, key: str) -> _V:
        if (value := self._written[key] if key in self._written else self._below[key]) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: _V) -> None:
        self._written[key] = value

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._written[key] = None

    def __iter__(self) -> Iterator[str]:
        written = self._written.copy()
        yield from (key for key in self._below if key not in written)
        yield from (key for key, value in written.items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)
