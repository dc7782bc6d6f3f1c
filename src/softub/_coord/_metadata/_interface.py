"""What every back end provides."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from softub._base import Error

# Seconds: the wait for a server's answer, and how long it remembers a transaction's outcome.
TIMEOUT = 3.0
RECEIPT_TTL = 120

# The key to which each transaction under a root gives new text, if its changes are to be followed.
REVISION = "revision"


class StartsWith(NamedTuple):
    """Expects any longer text that has this start, which is ASCII."""

    start: str


# None stands for an absent key.
Values: TypeAlias = Mapping[str, str | None]
Expected: TypeAlias = Mapping[str, str | StartsWith | None]


class Changes(NamedTuple):
    """What leads from one moment of a root to another."""

    revision: str | None
    texts: Values
    # `texts` has every key, and not only those that changed.
    is_whole: bool
    # The back end's own number for the moment.
    position: int = 0


class StoreError(Error):
    """The store cannot be used. A transaction that raises this may have been applied, once."""


class StoreSilent(StoreError):
    """The store does not answer, but may yet."""


class StoreDown(StoreSilent):
    """The store has answered before, and refuses connections. It may be restarting."""


class StoreLocked(StoreSilent):
    """Another process holds the store's lock. Nothing was applied."""


class Metadata(Protocol):
    """Text by key, under one root in a store. Threads may share it.

    A key that starts with "#" lies beside the root, where a listing of the root does not see it.
    """

    def get(self, key: str) -> str | None: ...

    def list(self, prefix: str = "") -> dict[str, str]:
        """The keys that start with `prefix`, less that prefix, as they were at one moment."""

    def changes(self, since: Changes | None, beside: str) -> Changes:
        """What has changed under the root, and under the prefix `beside` it, since an earlier call.

        It is whole if the store no longer knows. Only one thread at a time may call it.
        """

    def transact(self, expected: Expected, changes: Values, lease: int = 0) -> bool:
        """Apply all of `changes` if the keys have their `expected` values, or else return False.

        Keys that it puts end with `lease`. If that has already ended, it returns False.
        """

    def lease(self, ttl: int) -> int:
        """Start a lease, which lasts `ttl` seconds from each renewal.

        In SQLite it lasts until it is revoked or this process ends, since that is seen at once.
        """

    def renew(self, lease: int) -> bool:
        """False if it has ended."""

    def revoke(self, lease: int) -> None: ...

    def watch(self, prefix: str) -> Iterator[None]:
        """Yield once the watch is in place, and then whenever a key may have been put."""

    def close(self) -> None:
        """Drop any connections. A later call makes new ones."""


def new_id() -> int:
    """For a lease or a transaction. It is random, so that none recurs in a store made anew."""
    return secrets.randbits(62) + 1


def is_followed(key: str, beside: str) -> bool:
    return key.startswith(beside) or not key.startswith("#")


def wrong_format(store: str, found: object, known: int) -> StoreError:
    return StoreError(
        f"{store} has format version {found}, and this softub reads version {known}; "
        "upgrade softub, or use another store"
    )


def keep_trying(attempt: Callable[[], bool], timeout: float, interval: float) -> bool:
    deadline = time.monotonic() + timeout
    while not attempt():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(interval, left))
    return True
