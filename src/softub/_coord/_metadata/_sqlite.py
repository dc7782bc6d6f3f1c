"""Metadata in an SQLite file, for one host.

The file has one table and must never get another, or a lender of softub 0.1 would refuse it. So a
key that has a lease holds a blob, "LEASE TEXT". A lease is a lock on one byte of FILE.lock.
The keys beside a root have the folder ROOT#. In ROOT#log, each of the last revisions is a key that
has the next revision and the keys that it changed.
"""

import fcntl
import json
import os
import re
import sqlite3
import struct
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import groupby, islice
from typing import NamedTuple
from urllib.parse import quote

from softub._coord._metadata._interface import (
    REVISION,
    Changes,
    Expected,
    StartsWith,
    StoreError,
    StoreLocked,
    Values,
    is_followed,
    keep_trying,
    new_id,
    wrong_format,
)
from softub._coord._metadata._sqlite_file import File, create_file, drop_log, identify, set_aside

# That of a fabric on one host, which owns its state whatever its name.
LOCAL_FABRIC = "@local"
_TIMEOUT, _BRIEF_TIMEOUT = 10.0, 0.1
_POLL_INTERVAL = 0.02
_TABLE = "TABLE IF NOT EXISTS pools (pool, key, value, PRIMARY KEY (pool, key))"
_PUT = "INSERT OR REPLACE INTO pools VALUES (?, ?, ?)"
_MAX_VARIABLES = 512
_LAST = chr(0x10FFFF)
_FLOCK = struct.Struct("hhqqi4x")
# The log keeps the changes that wrote this many of the file's last rows.
_LOG_ROWS = 16_384
# The mean number of changes between two trims of the log.
_TRIM_EVERY = 256


class _Idle(NamedTuple):
    """A connection that is kept for the next call, since a new one costs ten times a read."""

    database: sqlite3.Connection
    # The pages that it has cached may be those of no other.
    file: File


_stores: "weakref.WeakSet[Sqlite]" = weakref.WeakSet()
_forking = threading.RLock()


def _before_fork() -> None:
    """A connection must not be carried through fork()."""
    _forking.acquire()
    for store in _stores:
        _close_all(store._idle)


os.register_at_fork(
    before=_before_fork, after_in_parent=_forking.release, after_in_child=_forking.release
)


class Sqlite:
    def __init__(self, path: str, root: str, *, durable: bool, resident: bool, waits: bool) -> None:
        """Unless `durable`, a write outlasts its process but perhaps not the host.

        `resident` is for a process that reads all the time, never forks, and can write all of it
        again: if the file is damaged while it runs, it sets that aside. Unless it `waits`, a call
        soon raises StoreLocked, for the caller to try again: SQLite's wait ignores Ctrl-C.
        """
        self._path = "" if path == ":memory:" else os.path.realpath(path)
        self._uri = f"file://{quote(os.fsencode(self._path))}?mode=rw"
        self._name = f"the store {path}"
        self._folder = re.sub(r"^/softub/([^/]+)/pools/([^/]+)/$", r"\1/\2", root)
        self._durable = durable
        self._timeout = _TIMEOUT
        self._leases: dict[int, ExitStack] = {}
        self._lasting = ExitStack()
        # The file whose write-ahead log a resident keeps.
        self._logging: File | None = None
        self._idle: list[_Idle] = []
        weakref.finalize(self, _close_all, self._idle)
        with _forking:
            _stores.add(self)
        if not self._path:
            self._memory = sqlite3.connect(path, check_same_thread=False)
            self._memory.execute(f"CREATE {_TABLE}")
            self._memory_lock = threading.Lock()
            weakref.finalize(self, self._memory.close)
        elif resident:
            self._keep_log()
        if not waits:
            self._timeout = _BRIEF_TIMEOUT

    def get(self, key: str) -> str | None:
        with self._connected() as database:
            return self._get(database, key)

    def list(self, prefix: str = "") -> dict[str, str]:
        with self._connected() as database:
            found = self._list(database, prefix)
        return {key.removeprefix(prefix): text for key, text in found.items()}

    def changes(self, since: Changes | None, beside: str) -> Changes:
        file, kept = identify(self._path) if self._logging else None, self._logging
        if file and kept and (file.inode, file.log) != (kept.inode, kept.log):
            self._keep_log()
        with self._connected() as database, database:
            database.execute("BEGIN")
            revision = self._get(database, REVISION)
            keys = self._logged(database, since and since.revision, revision)
            if keys is None:
                whole = self._list(database, "") | self._list(database, beside)
                return Changes(revision, whole, True)
            followed = [key for key in keys if is_followed(key, beside)]
            texts = dict.fromkeys(followed) | self._get_many(database, followed)
            return Changes(revision, texts, False)

    def transact(self, expected: Expected, changes: Values, lease: int = 0) -> bool:
        with self._connected(create=True) as database, database:
            database.execute("BEGIN IMMEDIATE")
            found = self._get_many(database, [*expected, REVISION])
            if not all(_meets(found.get(key), text) for key, text in expected.items()):
                return False
            if lease and not self._is_held(lease):
                return False
            before = changes.get(REVISION) and found.get(REVISION)
            delete = "DELETE FROM pools WHERE pool = ? AND"
            if lease:
                database.create_function("held", 1, self._is_held)
                ended = "typeof(value) = 'blob' AND NOT held(CAST(value AS INTEGER))"
                database.execute(f"{delete} {ended}", (self._folder,))
            for key, text in changes.items():
                if text is None:
                    database.execute(f"{delete} key = ?", (self._folder_of(key), key))
                else:
                    value = f"{lease} {text}".encode() if lease else text
                    database.execute(_PUT, (self._folder_of(key), key, value))
            if before:
                self._log(database, before, changes)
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
        self._logging = None
        self._lasting.close()
        _close_all(self._idle)

    def _keep_log(self) -> None:
        """With a write-ahead log, a reader that is stopped holds nobody up.

        The log is kept for as long as some connection is open.
        """
        with ExitStack() as stack:
            database = stack.enter_context(self._connected(create=True))
            keep_trying(lambda: _start_log(database), self._timeout, 0.01)
            self._is_set_up(database)
            self._lasting.close()
            self._lasting, self._logging = stack.pop_all(), identify(self._path)

    def _log(self, database: sqlite3.Connection, before: str, changes: Values) -> None:
        log, entry = f"{self._folder}#log", json.dumps([changes[REVISION], list(changes)])
        row = database.execute(_PUT, (log, before, entry)).lastrowid or 0
        if new_id() % _TRIM_EVERY == 0:
            trim = "DELETE FROM pools WHERE pool = ? AND +rowid < ?"
            database.execute(trim, (log, row - _LOG_ROWS))

    def _logged(
        self, database: sqlite3.Connection, start: str | None, end: str | None
    ) -> set[str] | None:
        """The keys that changed between two revisions, unless the log has a gap there."""
        query = "SELECT value FROM pools WHERE pool = ? AND key = ?"
        keys, passed = set[str](), set()
        while start is None or start != end:
            entry = database.execute(query, (f"{self._folder}#log", start)).fetchone()
            if entry is None or start in passed:
                return None
            passed.add(start)
            start, changed = json.loads(entry[0])
            keys.update(changed)
        return keys

    def _get(self, database: sqlite3.Connection, key: str) -> str | None:
        return self._select(database, "key = ?", key).get(key)

    def _get_many(self, database: sqlite3.Connection, keys: Sequence[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for _, group in groupby(sorted(keys), self._folder_of):
            while some := tuple(islice(group, _MAX_VARIABLES)):
                found |= self._select(database, f"key IN ({','.join('?' * len(some))})", *some)
        return found

    def _list(self, database: sqlite3.Connection, prefix: str) -> dict[str, str]:
        return self._select(database, "key >= ? AND key < ?", prefix, prefix + _LAST)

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
        file = None
        try:
            if not self._path:
                with self._memory_lock:
                    yield self._memory
                return
            file = identify(self._path)
            with _forking:
                idle = self._idle.pop() if self._idle and self._idle[-1].file == file else None
            if idle is None:
                file = self._leave_earlier(file)
            database, is_set_up = (idle.database, True) if idle else self._connect(file, create)
            try:
                yield database
            except BaseException:
                database.close()
                raise
            with _forking:
                if file and is_set_up and not self._idle:
                    self._idle.append(_Idle(database, file))
                else:
                    database.close()
        except (OSError, sqlite3.Error) as error:
            if self._logging and _is_damage(error):
                set_aside(self._path, file)
            raise (StoreLocked if _is_busy(error) else StoreError)(
                f"cannot use {self._name}: {error}; check the file and its folder, and that no "
                "process that uses it is stopped"
            ) from error

    def _leave_earlier(self, file: File | None) -> File | None:
        """Close this process's connections to what was at the path, and return what is there."""
        with _forking:
            stores = [each for each in _stores if each._path == self._path]
            earlier = {idle.file for each in stores for idle in each._idle} | {self._logging}
            if file and not self._durable and any(map(file.has_log_of, earlier)):
                file = drop_log(self._path, file)
            # Those of one process share the log's index, so one would mislead the others.
            for each in stores:
                if any(idle.file != file for idle in each._idle):
                    _close_all(each._idle)
        return file

    def _connect(self, file: object, create: bool) -> tuple[sqlite3.Connection, bool]:
        """A new connection, and whether the file had its table."""
        if create and not file:
            create_file(self._path)
        uri = self._uri if file or create else ":memory:"
        database = sqlite3.connect(uri, timeout=self._timeout, uri=True, check_same_thread=False)
        with ExitStack() as on_failure:
            on_failure.enter_context(closing(database))
            if not self._durable:
                database.execute("PRAGMA synchronous = OFF")
            if not (is_set_up := self._is_set_up(database)):
                # A reader leaves the file as it is.
                database.execute(f"CREATE {'' if create else 'TEMP'} {_TABLE}")
            on_failure.pop_all()
        return database, is_set_up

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


def _meets(found: str | None, expected: str | StartsWith | None) -> bool:
    if isinstance(expected, StartsWith):
        return found is not None and found != expected.start and found.startswith(expected.start)
    return found == expected


def _close_all(idle: list[_Idle]) -> None:
    with _forking:
        while idle:
            idle.pop().database.close()


def _tables(database: sqlite3.Connection) -> set[str]:
    return {row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE type='table'")}


def _lock_on(byte: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)


def _is_busy(error: Exception) -> bool:
    # The upper bits say why.
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _start_log(database: sqlite3.Connection) -> bool:
    try:
        database.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError as error:
        # This is one lock that SQLite does not wait for.
        if not _is_busy(error):
            raise
        return False
    return True
