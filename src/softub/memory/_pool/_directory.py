"""The directory: transactions on a pool's state, each one compare-and-set."""

import json
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from softub._base import Stopwatch, Timeout
from softub._coord import Metadata, StoreError, StoreLocked, wrong_format
from softub._core import Key
from softub.memory._pool._state import LenderRecord, RegionRecord, State, as_written, new_id

VERSION = 1
_TIMEOUT = 30.0
_RETRY_INTERVAL, _WARN_AFTER = 0.05, 5.0
_READERS: dict[str, Callable[[Any], Any]] = {
    "lenders": LenderRecord.read,
    "regions": RegionRecord.read,
    "quotas": int,
    "#notes": lambda value: value,
}

_T = TypeVar("_T")
_log = logging.getLogger("softub.pool")


class Directory:
    """The key "revision" is new after every change, and absent before the first."""

    def __init__(self, metadata: Metadata, name: str, key: Key, pool: str, grace: float) -> None:
        """With a key, each entry is sealed for its place in `pool`.

        grace: how long to wait for a process that is stopped while it holds the store's lock.
        """
        self._grace = grace
        self._metadata = metadata
        self._name = name
        self._key = key
        self._pool = pool
        self._lock = threading.RLock()
        self._revision: str | None = None
        # A commit that raised may still be applied, until a new revision invalidates it.
        self._in_doubt = False
        self._state = State()
        # By key and text, so that a change costs the parsing of only what changed.
        self._parsed: dict[tuple[str, str], Any] = {}

    def read(self) -> State:
        """The state now, which the caller must not change. It is one object until it changes."""
        return self._once_unlocked(self._read, self._grace)

    def change(self, edit: Callable[[State], _T], max_silence: float | None = None) -> _T:
        """Apply `edit` atomically. It runs again if another process got in first.

        It raises StoreLocked at `max_silence`, or else at the grace.
        """
        return self._once_unlocked(lambda: self._change(edit), max_silence or self._grace)

    def mark_lost(self, lender: str, max_silence: float | None = None) -> None:
        """With `max_silence`, it is left to whoever notices next if the store stays locked."""
        try:
            self.change(lambda state: state.mark_lost(lender), max_silence)
        except StoreLocked:
            if max_silence is None:
                raise

    def close(self) -> None:
        with self._lock:
            self._metadata.close()

    def _once_unlocked(self, attempt: Callable[[], _T], limit: float) -> _T:
        waited, has_warned = Stopwatch(), False
        while True:
            try:
                return attempt()
            except StoreLocked:
                if waited.read() > limit:
                    raise
            if not has_warned and waited.read() > _WARN_AFTER:
                has_warned = True
                _log.warning(
                    "%s is locked, and is waited for up to %g s (SOFTUB_TIMEOUT); resume or end "
                    "the stopped process that uses it",
                    self._name,
                    limit,
                )
            # Other threads read meanwhile.
            time.sleep(_RETRY_INTERVAL)

    def _read(self) -> State:
        with self._lock:
            if self._metadata.get("revision") != self._revision:
                self._load()
            return self._state

    def _change(self, edit: Callable[[State], _T]) -> _T:
        waited, backoff = Stopwatch(), 0.002
        while True:
            with self._lock:
                before = self._read()
                after = before.copy()
                result = edit(after)
                changes = {
                    key: text and self._key.seal(f"pool/{self._pool}/{key}", text)
                    for key, text in _difference(before, after).items()
                }
                if not (changes or self._in_doubt) or self._commit(changes):
                    return result
            if waited.read() > _TIMEOUT:
                raise Timeout(
                    f"change to {self._name}: others got in first for {_TIMEOUT:g} s; "
                    "allocate fewer, larger regions"
                )
            # Not the module's generator, which is the program's to seed.
            time.sleep(random.SystemRandom().uniform(0, backoff))
            backoff = min(2 * backoff, 0.2)

    def _commit(self, changes: dict[str, str | None]) -> bool:
        was_in_doubt, self._in_doubt = self._in_doubt, True
        stamped = changes | {"revision": f"{VERSION}:{new_id()}"}
        try:
            applied = self._metadata.transact({"revision": self._revision}, stamped)
        except StoreLocked:
            self._in_doubt = was_in_doubt
            raise
        self._in_doubt = False
        return applied

    def _decode(self, key: str, text: str) -> Any:
        sender = f"{key!r:.60} in {self._name}"
        return json.loads(self._key.unseal(f"pool/{self._pool}/{key}", text, sender))

    def _load(self) -> None:
        while True:
            texts = self._metadata.list()
            texts |= {f"#notes/{key}": text for key, text in self._metadata.list("#notes/").items()}
            if (revision := texts.pop("revision", None)) == self._metadata.get("revision"):
                break
        if revision and (version := revision.partition(":")[0]) != str(VERSION):
            raise wrong_format(self._name, version, VERSION)
        state, parsed = State(), {}
        for key, text in texts.items():
            kind, _, name = key.partition("/")
            try:
                known = self._parsed.get((key, text))
                parsed[key, text] = known or _READERS[kind](self._decode(key, text))
            except (KeyError, TypeError, ValueError):
                raise StoreError(
                    f"{self._name} has a damaged entry, {key!r}; remove it, or use another pool"
                ) from None
            getattr(state, kind.lstrip("#"))[name] = parsed[key, text]
        self._revision, self._state, self._parsed = revision, state, parsed


def _difference(before: State, after: State) -> dict[str, str | None]:
    changes: dict[str, str | None] = {}
    for kind in _READERS:
        old, new = (getattr(state, kind.lstrip("#")) for state in (before, after))
        changes |= {f"{kind}/{name}": None for name in old.keys() - new.keys()}
        for name, record in new.items():
            if record is not old.get(name) and record != old.get(name):
                text = json.dumps(record, default=as_written, separators=(",", ":"))
                changes[f"{kind}/{name}"] = text
    return changes
