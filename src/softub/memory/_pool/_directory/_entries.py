"""The directory's keys, and the text that they hold.

softub 0.1 knows `revision`, `lenders/ID`, `regions/ID` and `quotas/TENANT`, and does not see the
keys that start with "#". It commits only if `revision` is as it read it, so every change gives that
key new text. This version's text is "1:EPOCH:RANDOM". A change keeps the epoch unless it alters the
lenders, quotas or identity, and needs only the epoch and the keys that it read to be as they were.

A revision with no epoch is of softub 0.1, which does not keep the ledger and these indexes:

    #names/NAME    the id of the region that has that name
    #moves/ID      is there while that region has a move
    #moved         has new text whenever a region gets one
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from softub._coord import Metadata, StoreError, wrong_format
from softub._core import Key
from softub.memory._pool._records._state import LenderRecord, RegionRecord, as_written, new_id

VERSION = 1
# The note that has the `Identity`.
IDENTITY = "identity"
NOTES, NAMES, MOVES, MOVED = "#notes/", "#names/", "#moves/", "#moved"
# The start of the keys of each of a `State`'s tables.
TABLES = {"lenders": "lenders/", "regions": "regions/", "quotas": "quotas/", "notes": NOTES}
_READERS: dict[str, Callable[[Any], Any]] = {
    "lenders": LenderRecord.read,
    "regions": RegionRecord.read,
    "quotas": int,
}
# Enough for every lender, and the regions that a process is working on.
_CACHED = 4096


def new_revision(epoch: str | None = None) -> str:
    return (epoch or f"{VERSION}:{new_id()}:") + new_id()


def epoch_of(revision: str | None) -> str | None:
    """The start of a revision, to the end of its epoch."""
    return revision[: revision.rindex(":") + 1] if revision and revision.count(":") == 2 else None


def index_of(region: RegionRecord | None) -> dict[str, str]:
    """A region's keys in the indexes."""
    keys = {}
    if region and region.name:
        keys[NAMES + region.name] = region.id
    if region and region.is_moving:
        keys[MOVES + region.id] = ""
    return keys


def as_text(value: object) -> str:
    return json.dumps(value, default=as_written, separators=(",", ":"))


class Entries:
    """With a key, each entry is sealed for its place in the pool."""

    def __init__(self, metadata: Metadata, name: str, key: Key, pool: str) -> None:
        self.metadata, self.name = metadata, name
        self._key, self._pool = key, pool
        self.decode = lru_cache(_CACHED)(self._decode)

    def check_version(self, revision: str | None) -> None:
        if revision and (version := revision.partition(":")[0]) != str(VERSION):
            raise wrong_format(self.name, version, VERSION)

    def encode(self, key: str, value: object) -> str | None:
        return None if value is None else self._key.seal(f"pool/{self._pool}/{key}", as_text(value))

    def list(self, prefix: str) -> dict[str, Any]:
        texts = self.metadata.list(prefix)
        return {name: self.decode(prefix + name, text) for name, text in texts.items()}

    def _decode(self, key: str, text: str) -> Any:
        sender = f"{key!r:.60} in {self.name}"
        try:
            value = json.loads(self._key.unseal(f"pool/{self._pool}/{key}", text, sender))
            return value if key.startswith("#") else _READERS[key.partition("/")[0]](value)
        except (KeyError, TypeError, ValueError):
            raise StoreError(
                f"{self.name} has a damaged entry, {key!r}; remove it, or use another pool"
            ) from None
