"""Pools of a test's own, and borrowers to put in other processes."""

import os
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

from support.processes import stop

import softub
from softub.memory import Pool

MIB = 1 << 20


def lenders(pool):
    return {each["name"]: each for each in pool.describe()["lenders"]}


def used(pool):
    """The MiB that each lender has lent."""
    return {name: each["used"] // MIB for name, each in lenders(pool).items()}


def listing(pool, region):
    """The description of a region, given by its name or id."""
    found = (each for each in pool.describe()["regions"] if region in (each["id"], each["name"]))
    return next(found, None)


def kill(pool, lender):
    # Here, since the chaos suite imports this module under the first release too.
    from support import keepers

    keepers.end(lenders(pool)[lender]["pid"], signal.SIGKILL)


@contextmanager
def paused(pool, lender):
    stop(pid := lenders(pool)[lender]["pid"])
    try:
        yield pid
    finally:
        if Path(f"/proc/{pid}").exists():
            os.kill(pid, signal.SIGCONT)


@contextmanager
def locked(pool):
    """Hold the lock of its SQLite directory, as a process does that is stopped inside a change."""
    with closing(sqlite3.connect(pool._site.store)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


def really_held(pid):
    """The MiB in a lender's segments, according to the kernel."""
    sizes = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if os.readlink(link).startswith("/memfd:"):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
        except FileNotFoundError:
            continue
    return sum(size // MIB for size in sizes.values())


class Borrower:
    """A pool, with one region and perhaps a window on it. Other methods are the region's."""

    def __init__(self, device=None, **options):
        self.device = softub.open(**device or {})
        self.pool = Pool(self.device, **options)

    def __getattr__(self, name):
        return getattr(self.region, name)

    def counters(self):
        return self.device.counters()

    def on_pool(self, method, *arguments, **options):
        return getattr(self.pool, method)(*arguments, **options)

    def alloc(self, *arguments, **options):
        self.region = self.pool.alloc(*arguments, **options)
        return self.region.id

    def open(self, *arguments):
        self.region = self.pool.open(*arguments)

    def map(self, **options):
        self.window = self.region.map(**options)
        return self.window.kind

    def store(self, data, offset=0):
        self.window.buffer[offset : offset + len(data)] = data

    def load(self, nbytes, offset=0):
        return bytes(self.window.buffer[offset : offset + nbytes])

    def flush(self):
        self.window.flush()

    def hoard(self, offset):
        """Keep a page for writing, with a store that its lender has not got."""
        self.window.prefetch(offset, 1, write=True)
        self.store(b"lost", offset)

    def unmap(self):
        self.window.close()
