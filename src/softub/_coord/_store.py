"""Where a UBFM keeps its state, and how one UBFM comes to lead."""

import fcntl
import os
import sqlite3
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from softub._base import Error, NotLeader

FORMAT = 1


class StoreError(Error):
    """The store cannot be reached or read. A write that raises this may have been made."""


class Store(Protocol):
    def lead(self, holder: str, timeout: float) -> bool:
        """Try for `timeout` seconds to become the one leader, known to others as `holder`."""

    def leader(self) -> str | None:
        """The holder text of whoever leads now."""

    def load(self) -> dict[str, str]:
        """Every key. A store of another format is refused, and left as it is."""

    def put(self, changes: Mapping[str, str | None]) -> None:
        """Make all the changes or none; None deletes. Raises NotLeader unless this one leads."""

    def close(self) -> None:
        """Stop leading. The state stays, and `lead` may be called again."""


def not_leader(store: str) -> NotLeader:
    return NotLeader(
        f"write to {store}: this UBFM does not lead the fabric, so nothing was written; "
        "stop it, or have it lead and load the state again"
    )


def wrong_format(store: str, found: object) -> StoreError:
    return StoreError(
        f"{store} has format version {found}, and this softub reads version {FORMAT}; "
        "upgrade softub, or use another store"
    )


def keep_trying(attempt: Callable[[], bool], timeout: float, interval: float) -> bool:
    deadline = time.monotonic() + timeout
    while not attempt():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(interval, left))
    return True


class MemoryStore:
    """For virtual time, where nothing else could give way, so `lead` never waits."""

    def __init__(self) -> None:
        self._state: dict[str, str] = {}
        self._holder: str | None = None

    def lead(self, holder: str, timeout: float) -> bool:
        if self._holder is None:
            self._holder = holder
        return self._holder == holder

    def leader(self) -> str | None:
        return self._holder

    def load(self) -> dict[str, str]:
        return dict(self._state)

    def put(self, changes: Mapping[str, str | None]) -> None:
        if self._holder is None:
            raise not_leader("the store in memory")
        for key, value in changes.items():
            if value is None:
                self._state.pop(key, None)
            else:
                self._state[key] = value

    def close(self) -> None:
        self._holder = None


class SqliteStore:
    """For one host. The leader locks a file beside the database, until it closes or dies.

    Each leader also starts a new term, which fences its predecessor even if that file is deleted.
    """

    _PATIENCE = 5.0

    def __init__(self, path: str | os.PathLike[str], *, durable: bool = True) -> None:
        """Unless `durable`, a write outlasts its process but perhaps not the host."""
        self._durable = durable
        self._path = Path(path).resolve()
        self._lock_path = Path(f"{self._path}.lock")
        self._name = f"the fabric's store {self._path}"
        self._changing = threading.Lock()
        self._lock: int | None = None
        self._term: int | None = None

    def lead(self, holder: str, timeout: float) -> bool:
        return keep_trying(lambda: self._try_to_lead(holder), timeout, 0.02)

    def leader(self) -> str | None:
        with self._reporting():
            try:
                with self._lock_path.open("rb") as lock:
                    held = fcntl.fcntl(lock, fcntl.F_OFD_GETLK, _lock_on(_ANNOUNCED))
            except FileNotFoundError:
                return None
        if _FLOCK.unpack(held)[0] == fcntl.F_UNLCK:
            return None
        rows = self._read("SELECT holder FROM leader")
        return rows[0][0] if rows else None

    def load(self) -> dict[str, str]:
        return dict(self._read("SELECT key, value FROM state"))

    def put(self, changes: Mapping[str, str | None]) -> None:
        if self._term is None:
            raise not_leader(self._name)
        with self._transaction("IMMEDIATE") as database:
            if not (self._is_set_up(database) and self._has_term(database)):
                raise not_leader(self._name)
            for key, value in changes.items():
                if value is None:
                    database.execute("DELETE FROM state WHERE key = ?", (key,))
                else:
                    database.execute("REPLACE INTO state VALUES (?, ?)", (key, value))

    def close(self) -> None:
        with self._changing:
            self._resign()

    def _resign(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = self._term = None

    def _try_to_lead(self, holder: str) -> bool:
        with self._changing, self._reporting():
            if self._term is not None:
                if self._read("SELECT term, holder FROM leader") == [(self._term, holder)]:
                    return True
                self._resign()
            is_new = not self._lock_path.exists()
            self._lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.fcntl(self._lock, fcntl.F_OFD_SETLK, _lock_on(_LEADING))
                self._term = self._start_term(holder)
                fcntl.fcntl(self._lock, fcntl.F_OFD_SETLK, _lock_on(_ANNOUNCED))
            except BlockingIOError:
                self._resign()
            except BaseException:
                if is_new:
                    with suppress(OSError):
                        self._lock_path.unlink()
                self._resign()
                raise
            return self._term is not None

    def _start_term(self, holder: str) -> int:
        # Private, since whoever can write it decides the access lists.
        if not self._path.exists():
            self._path.touch(0o600)
        with self._transaction("IMMEDIATE") as database:
            if not self._is_set_up(database):
                database.execute("CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
                database.execute("CREATE TABLE leader (term INTEGER, holder TEXT)")
                database.execute("INSERT INTO leader VALUES (0, '')")
                database.execute(f"PRAGMA user_version = {FORMAT}")
            # Random, so that a term cannot recur in a database that was deleted and made again.
            database.execute("UPDATE leader SET term = random(), holder = ?", (holder,))
            return int(database.execute("SELECT term FROM leader").fetchone()[0])

    def _has_term(self, database: sqlite3.Connection) -> bool:
        return database.execute("SELECT term FROM leader").fetchall() == [(self._term,)]

    def _is_set_up(self, database: sqlite3.Connection) -> bool:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version == 0 and database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StoreError(f"{self._name} is another program's database; choose another path")
        if version not in (0, FORMAT):
            raise wrong_format(self._name, version)
        return bool(version)

    def _read(self, query: str) -> list[Any]:
        if not self._path.exists():
            return []
        with self._transaction("DEFERRED") as database:
            return database.execute(query).fetchall() if self._is_set_up(database) else []

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        uri = f"{self._path.as_uri()}?mode=rw"
        with (
            self._reporting(),
            closing(sqlite3.connect(uri, timeout=self._PATIENCE, uri=True)) as database,
            database,
        ):
            if not self._durable:
                database.execute("PRAGMA synchronous = OFF")
            database.execute(f"BEGIN {kind}")
            yield database

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StoreError(
                f"cannot use {self._name}: {error}; check the file and its folder"
            ) from error


# Two bytes of the lock file. The second is taken once the database names the new leader. Unlike
# flock's, these locks can be tested without being taken, so looking never hinders a candidate.
_LEADING, _ANNOUNCED = 0, 1
_FLOCK = struct.Struct("hhqqi4x")


def _lock_on(byte: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
