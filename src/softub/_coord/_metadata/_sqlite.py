"""Metadata in an SQLite file, for one host.

The file has one table and must never get another, or a lender of softub 0.1 would refuse it. So a
key that has a lease holds a blob, "LEASE TEXT". A lease is a lock on one byte of FILE.lock.
"""

import fcntl
import os
import re
import sqlite3
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import quote

from softub._coord._metadata._interface import (
    StoreError,
    StoreLocked,
    Values,
    keep_trying,
    new_id,
    wrong_format,
)

# That of a fabric on one host, which owns its state whatever its name.
LOCAL_FABRIC = "@local"
_TIMEOUT, _BRIEF_TIMEOUT = 10.0, 0.1
_POLL_INTERVAL = 0.02
_TABLE = "TABLE IF NOT EXISTS pools (pool, key, value, PRIMARY KEY (pool, key))"
_LAST = chr(0x10FFFF)
_FLOCK = struct.Struct("hhqqi4x")


class Sqlite:
    """Each use has a connection of its own, since one must not be carried through fork()."""

    def __init__(self, path: str, root: str, *, durable: bool, resident: bool, waits: bool) -> None:
        """Unless `durable`, a write outlasts its process but perhaps not the host.

        `resident` is for a process that reads all the time and never forks. Unless it `waits`,
        a call soon raises StoreLocked, for the caller to try again: SQLite's wait ignores Ctrl-C.
        """
        self._path = "" if path == ":memory:" else os.path.realpath(path)
        self._uri = f"file://{quote(os.fsencode(self._path))}?mode=rw"
        self._name = f"the store {path}"
        self._folder = re.sub(r"^/softub/([^/]+)/pools/([^/]+)/$", r"\1/\2", root)
        self._durable = durable
        self._timeout = _TIMEOUT
        self._leases: dict[int, ExitStack] = {}
        self._lasting = ExitStack()
        if not self._path:
            self._memory = sqlite3.connect(path, check_same_thread=False)
            self._memory.execute(f"CREATE {_TABLE}")
            self._memory_lock = threading.Lock()
            weakref.finalize(self, self._memory.close)
        elif resident:
            # With a write-ahead log, a reader that is stopped holds nobody up. The log is kept for
            # as long as some connection is open.
            with ExitStack() as stack:
                database = stack.enter_context(self._connected(create=True))
                keep_trying(lambda: _start_log(database), _TIMEOUT, 0.01)
                self._is_set_up(database)
                self._lasting = stack.pop_all()
        if not waits:
            self._timeout = _BRIEF_TIMEOUT

    def get(self, key: str) -> str | None:
        with self._connected() as database:
            return self._select(database, "key = ?", key).get(key)

    def list(self, prefix: str = "") -> dict[str, str]:
        with self._connected() as database:
            found = self._select(database, "key >= ? AND key < ?", prefix, prefix + _LAST)
        return {key.removeprefix(prefix): text for key, text in found.items()}

    def transact(self, expected: Values, changes: Values, lease: int = 0) -> bool:
        with self._connected(create=True) as database, database:
            database.execute("BEGIN IMMEDIATE")
            found = {key: self._select(database, "key = ?", key).get(key) for key in expected}
            if found != expected or (lease and not self._is_held(lease)):
                return False
            delete = "DELETE FROM pools WHERE pool = ? AND"
            if lease:
                database.create_function("held", 1, self._is_held)
                ended = "typeof(value) = 'blob' AND NOT held(CAST(value AS INTEGER))"
                database.execute(f"{delete} {ended}", (self._folder,))
            for key, text in changes.items():
                folder = self._folder_of(key)
                database.execute(f"{delete} key = ?", (folder, key))
                if text is not None:
                    row = folder, key, f"{lease} {text}".encode() if lease else text
                    database.execute("INSERT INTO pools VALUES (?, ?, ?)", row)
            return True

    def lease(self, ttl: int) -> int:
        lease = new_id()
        with self._connected(create=True), ExitStack() as stack:
            if self._path:
                descriptor = os.open(f"{self._path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, descriptor)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _lock_on(lease))
            self._leases[lease] = stack.pop_all()
        return lease

    def renew(self, lease: int) -> bool:
        with self._connected():
            return self._is_held(lease)

    def revoke(self, lease: int) -> None:
        self._leases.pop(lease, ExitStack()).close()

    def watch(self, prefix: str) -> Iterator[None]:
        seen = None
        while True:
            # The caller may delete a key that is then put again, so only an empty folder is quiet.
            if (found := self.list(prefix)) or found != seen:
                seen = found
                yield
            time.sleep(_POLL_INTERVAL)

    def close(self) -> None:
        self._lasting.close()

    def _folder_of(self, key: str) -> str:
        return f"{self._folder}#" if key.startswith("#") else self._folder

    def _select(self, database: sqlite3.Connection, where: str, *keys: str) -> dict[str, str]:
        query = f"SELECT key, value FROM pools WHERE pool = ? AND {where}"
        found = dict(database.execute(query, (self._folder_of(keys[0]), *keys)))
        for key in [key for key, value in found.items() if isinstance(value, bytes)]:
            lease, _, text = found.pop(key).partition(b" ")
            if lease.isdigit() and self._is_held(int(lease)):
                found[key] = text.decode()
        return found

    def _is_held(self, lease: int) -> bool:
        if not self._path:
            return lease in self._leases
        # Unlike flock's, these locks can be tested without being taken.
        with suppress(FileNotFoundError), open(f"{self._path}.lock", "rb") as file:
            state = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _lock_on(lease)))[0]
            return bool(state != fcntl.F_UNLCK)
        return False

    @contextmanager
    def _connected(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            if not self._path:
                with self._memory_lock:
                    yield self._memory
                return
            # Closing any descriptor of a file drops every lock that this process has on it.
            if not (exists := os.path.exists(self._path)) and create:
                os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            uri = self._uri if exists or create else ":memory:"
            database = sqlite3.connect(
                uri, timeout=self._timeout, uri=True, check_same_thread=False
            )
            with closing(database):
                if create and not self._durable:
                    database.execute("PRAGMA synchronous = OFF")
                if not self._is_set_up(database):
                    # A reader leaves the file as it is.
                    database.execute(f"CREATE {'' if create else 'TEMP'} {_TABLE}")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise (StoreLocked if _is_busy(error) else StoreError)(
                f"cannot use {self._name}: {error}; check the file and its folder, and that no "
                "process that uses it is stopped"
            ) from error

    def _is_set_up(self, database: sqlite3.Connection) -> bool:
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > 1:
            raise wrong_format(self._name, version, 1)
        if (tables := _tables(database)) == {"state", "leader"}:
            self._convert(database)
        elif tables - {"pools"}:
            raise StoreError(f"{self._name} is another program's database; choose another path")
        return bool(tables)

    def _convert(self, database: sqlite3.Connection) -> None:
        """Take over a fabric's state file from softub 0.1, whose leader locks byte 0."""
        with database:
            database.execute("BEGIN IMMEDIATE")
            if self._is_held(0):
                raise StoreError(f"{self._name} is in use by another fabric; stop that one")
            if "state" in _tables(database):
                database.execute(f"CREATE {_TABLE}")
                copy = "INSERT INTO pools SELECT ?, 'state/' || key, value FROM state"
                database.execute(copy, (f"/softub/{LOCAL_FABRIC}/",))
                database.execute("DROP TABLE state")
                database.execute("DROP TABLE leader")
                database.execute("PRAGMA user_version = 0")


def _tables(database: sqlite3.Connection) -> set[str]:
    return {row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE type='table'")}


def _lock_on(byte: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)


def _is_busy(error: Exception) -> bool:
    # The upper bits say why.
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _start_log(database: sqlite3.Connection) -> bool:
    try:
        database.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError as error:
        # This is one lock that SQLite does not wait for.
        if not _is_busy(error):
            raise
        return False
    return True
