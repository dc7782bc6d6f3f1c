"""The store of a pool's directory, and its faults. Each yields the seconds between its steps."""

import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress

from support.etcd import Etcd

from .network import ROUTER

POLL = 0.05


class InSqlite:
    def __init__(self, folder):
        self._home, self._backup = folder / "directory", folder / "backup.db"
        self._home.mkdir()
        self.url = self._home / "pool.db"

    def back_up(self):
        # A process may be stopped while it holds a lock. A file that is missing is an empty one.
        while True:
            self._backup.write_bytes(b"")
            with suppress(sqlite3.OperationalError):
                if self.url.exists():
                    with closing(sqlite3.connect(self.url, timeout=0)) as database:
                        database.execute("VACUUM INTO ?", [str(self._backup)])
                return
            yield POLL

    def go_away(self, seconds):
        """As when its file system is unmounted."""
        away = self._home.rename(self._home.with_name("away"))
        yield seconds
        shutil.rmtree(self._home, ignore_errors=True)
        away.rename(self._home)

    def replace(self, *, from_backup):
        for file in sorted(self._home.iterdir()):
            file.unlink(missing_ok=True)
        if from_backup:
            self._backup.rename(self.url)
        yield 0


class InEtcd:
    """On the router. The caller's mount namespace must be its own."""

    def __init__(self, folder):
        # In memory, so that its large files end with the run.
        (home := folder / "directory").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", home], check=True)
        quick_election = "--heartbeat-interval=20", "--election-timeout=100"
        self._etcd, self._backup = Etcd(home, None, ROUTER, options=quick_election), home / "backup"
        self.url = self._etcd.url

    def back_up(self):
        shutil.rmtree(self._backup, ignore_errors=True)
        self._etcd.back_up(self._backup)
        yield 0

    def go_away(self, seconds):
        self._etcd.kill()
        yield seconds
        self._etcd.start(wait=False)
        yield from self._await_service()

    def replace(self, *, from_backup):
        self._etcd.restore(self._backup if from_backup else None, wait=False)
        yield from self._await_service()

    def _await_service(self):
        while not self._etcd.serves():
            yield POLL


STORES = {"sqlite": InSqlite, "etcd": InEtcd}
