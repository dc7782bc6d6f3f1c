"""What every back end provides."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeAlias

from softub._base import Error

# Seconds: the wait for a server's answer, and how long it remembers a transaction's outcome.
TIMEOUT = 3.0
RECEIPT_TTL = 120

# None stands for an absent key.
Values: TypeAlias = Mapping[str, str | None]


class StoreError(Error):
    """The store cannot be used. A transaction that raises this may have been applied, once."""


class StoreLocked(StoreError):
    """Another process holds the store's lock. Nothing was applied."""


class Metadata(Protocol):
    """Text by key, under one root in a store. Threads may share it.

    A key that starts with "#" lies beside the root, where a listing of the root does not see it.
    """

    def get(self, key: str) -> str | None: ...

    def list(self, prefix: str = "") -> dict[str, str]:
        """The keys that start with `prefix`, less that prefix, as they were at one moment."""

    def transact(self, expected: Values, changes: Values, lease: int = 0) -> bool:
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
