"""A pool's store on one host."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from softub._coord import StoreError, keep_trying

_PATIENCE = 10.0
_TABLE = "CREATE TABLE IF NOT EXISTS pools (pool, key, value, PRIMARY KEY (pool, key))"


class SqliteStore:
    """Each use has a connection of its own, since one must not be carried through fork()."""

    def __init__(self, path: str, pool: str, resident: bool) -> None:
        self.name = f"the pool's store {path}"
        self._path = Path(path)
        self._pool = pool
        self._lasting = ExitStack()
        if resident:
            # With a write-ahead log, a reader that is stopped holds nobody up. The log is kept for
            # as long as some connection is open.
            with ExitStack() as stack:
                database = stack.enter_context(self._connected(create=True))
                self._is_set_up(database)
                keep_trying(lambda: _start_log(database), _PATIENCE, 0.01)
                self._is_set_up(database)
                self._lasting = stack.pop_all()

    def revision(self) -> str:
        return self._select("AND key = 'revision'").get("revision", "")

    def load(self) -> dict[str, str]:
        return self._select("")

    def commit(self, revision: str, changes: Mapping[str, str | None]) -> bool:
        with self._connected(create=True) as database, database:
            # Lenders end with their host, so nothing here need outlast it.
            database.execute("PRAGMA synchronous = OFF")
            database.execute("BEGIN IMMEDIATE")
            if not self._is_set_up(database):
                database.execute(_TABLE)
            query = "SELECT value FROM pools WHERE pool = ? AND key = 'revision'"
            if (database.execute(query, (self._pool,)).fetchone() or ("",))[0] != revision:
                return False
            for key, value in changes.items():
                database.execute("DELETE FROM pools WHERE pool = ? AND key = ?", (self._pool, key))
                if value is not None:
                    database.execute("INSERT INTO pools VALUES (?, ?, ?)", (self._pool, key, value))
            return True

    def close(self) -> None:
        self._lasting.close()

    def _select(self, condition: str) -> dict[str, str]:
        if not self._path.exists():
            return {}
        with self._connected() as database:
            if not self._is_set_up(database):
                return {}
            query = f"SELECT key, value FROM pools WHERE pool = ? {condition}"
            return dict(database.execute(query, (self._pool,)))

    def _is_set_up(self, database: sqlite3.Connection) -> bool:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        if tables not in ([], [("pools",)]):
            raise StoreError(f"{self.name} is another program's database; choose another path")
        return bool(tables)

    @contextmanager
    def _connected(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            # Closing any descriptor of a file drops every lock that this process has on it.
            if create and not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            uri = f"{self._path.as_uri()}?mode=rw"
            database = sqlite3.connect(uri, timeout=_PATIENCE, uri=True, check_same_thread=False)
            with closing(database):
                yield database
        except (OSError, sqlite3.Error) as error:
            raise StoreError(
                f"cannot use {self.name}: {error}; check the file and its folder, and that no "
                "process of the pool is stopped"
            ) from error


def _start_log(database: sqlite3.Connection) -> bool:
    try:
        database.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError as error:
        # This is one lock that SQLite does not wait for.
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
