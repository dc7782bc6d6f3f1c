"""The directory: transactions on a pool's state, each one compare-and-set."""

import json
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from softub._base import Stopwatch, Timeout
from softub._coord import Metadata, StoreError, wrong_format
from softub._core import Key
from softub.memory._pool._state import LenderRecord, RegionRecord, State, new_id

VERSION = 1
_TIMEOUT = 30.0
_READERS: dict[str, Callable[[Any], Any]] = {
    "lenders": LenderRecord.read,
    "regions": RegionRecord.read,
    "quotas": int,
}

_T = TypeVar("_T")


class Directory:
    """The key "revision" is new after every change, and absent before the first."""

    def __init__(self, metadata: Metadata, name: str, key: Key, pool: str) -> None:
        """With a key, each entry is sealed for its place in `pool`."""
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
        with self._lock:
            if self._metadata.get("revision") != self._revision:
                self._load()
            return self._state

    def change(self, edit: Callable[[State], _T]) -> _T:
        """Apply `edit` atomically. It runs again if another process got in first."""
        waited, backoff = Stopwatch(), 0.002
        while True:
            with self._lock:
                before = self.read()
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

    def mark_lost(self, lender: str) -> None:
        self.change(lambda state: state.mark_lost(lender))

    def close(self) -> None:
        with self._lock:
            self._metadata.close()

    def _commit(self, changes: dict[str, str | None]) -> bool:
        self._in_doubt = True
        stamped = changes | {"revision": f"{VERSION}:{new_id()}"}
        applied = self._metadata.transact({"revision": self._revision}, stamped)
        self._in_doubt = False
        return applied

    def _decode(self, key: str, text: str) -> Any:
        sender = f"{key!r:.60} in {self._name}"
        return json.loads(self._key.unseal(f"pool/{self._pool}/{key}", text, sender))

    def _load(self) -> None:
        texts = self._metadata.list()
        revision = texts.pop("revision", None)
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
            getattr(state, kind)[name] = parsed[key, text]
        self._revision, self._state, self._parsed = revision, state, parsed


def _difference(before: State, after: State) -> dict[str, str | None]:
    changes: dict[str, str | None] = {}
    for kind in _READERS:
        old, new = getattr(before, kind), getattr(after, kind)
        changes |= {f"{kind}/{name}": None for name in old.keys() - new.keys()}
        for name, record in new.items():
            if record is not old.get(name) and record != old.get(name):
                changes[f"{kind}/{name}"] = json.dumps(record, default=vars, separators=(",", ":"))
    return changes
