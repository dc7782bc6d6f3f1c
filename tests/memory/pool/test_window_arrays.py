"""The arrays of a window that is closed, or that a forked child has inherited."""

import multiprocessing
import os
import signal
import threading
import time
import zlib

import numpy as np
import pytest
from support.homes import pattern
from support.pools import MIB, Borrower, kill, listing, used
from support.processes import MAX_WAIT, send_stderr_to, wait_until

# A child is forked beside a device's thread.
pytestmark = pytest.mark.unsanitized
slow = pytest.mark.slow
SIZE = 4 * MIB
FIRST, SECOND, THIRD = (bytes(pattern(SIZE, seed)) for seed in range(3))
WAYS = {
    "shared": ("direct", 1, {}),
    "paged": ("wire", 1, {}),
    "not coherent": ("wire", 1, {"coherent": False}),
    "two copies": ("direct", 2, {"coherent": False}),
}


class Keeper(Borrower):
    """It has an array on all but the first byte, which a child of its own may read instead."""

    _child = None

    def make_array(self, owner, **options):
        self.window = self.region.map(1, **options)
        self._array = np.frombuffer(self.window.buffer, np.uint8)
        if owner == "child":
            self._child, there = multiprocessing.Pipe()
            if os.fork() == 0:
                self._child.close()
                self._serve(there)
            there.close()
            del self._array
        if owner == "parent":
            self.window.close()

    def _serve(self, parent):
        try:
            while True:
                parent.send(getattr(self, parent.recv())())
        finally:
            os._exit(0)

    def ask(self, method):
        if self._child is None:
            return getattr(self, method)()
        self._child.send(method)
        assert self._child.poll(MAX_WAIT)
        return self._child.recv()

    def checksum(self):
        return zlib.crc32(self._array)

    def keep_reading(self):
        def read():
            while self._seen is not None:
                self._seen.add(self._array.tobytes())  # with the interpreter's lock held
                time.sleep(0.001)

        self._seen = set()
        threading.Thread(target=read, daemon=True).start()

    def seen(self):
        return {zlib.crc32(each) for each in self._seen.copy()}

    def close_all(self):
        self.pool.close()
        self.pool.device.close()
        del self.window, self.region, self.pool


def checksum(data):
    return zlib.crc32(data[1:])


@pytest.fixture(params=["parent", "child"])
def owner(request):
    return request.param


@pytest.fixture
def keeper_of(spawn, owner, tmp_path):
    def make(way, name=None, **more):
        path, copies, options = WAYS[way]
        keeper = spawn().make(Keeper, {"path": path})
        keeper.process.call(send_stderr_to, tmp_path / "stderr")
        keeper.alloc(SIZE, name, copies=copies)
        keeper.write(FIRST)
        keeper.make_array(owner, **options | more)
        return keeper

    return make


@slow
@pytest.mark.parametrize("userfaultfd", "10")
@pytest.mark.parametrize("way", WAYS)
def test_an_array_follows_drains_and_then_keeps_its_bytes(
    pool, keeper_of, monkeypatch, way, userfaultfd
):
    monkeypatch.setenv("SOFTUB_USERFAULTFD", userfaultfd)
    for name in "ab":
        pool.lend(SIZE * WAYS[way][1] // 2, name)
    keeper = keeper_of(way)
    keeper.ask("keep_reading")
    for old, new in ("ac", "bd", "ce"):
        pool.lend(SIZE, new)
        pool.drain(old)
    assert keeper.ask("checksum") == checksum(FIRST)
    assert keeper.ask("seen") == {checksum(FIRST)}
    keeper.write(SECOND)
    assert keeper.ask("checksum") == checksum(SECOND)

    keeper.write(THIRD)
    keeper.close_all()
    wait_until(lambda: not any(used(pool).values()))
    pool.alloc(2 * SIZE).write(FIRST * 2)
    assert keeper.ask("checksum") == checksum(THIRD)


@pytest.mark.parametrize("name", [None, "named"])
def test_an_array_that_was_never_touched_outlives_its_region_and_its_lender(pool, keeper_of, name):
    pool.lend(SIZE, "a")
    keeper = keeper_of("shared", name)
    keeper.close_all()
    kill(pool, "a")
    assert keeper.ask("checksum") == checksum(FIRST)


@slow
def test_an_array_on_two_copies_outlives_each_of_their_lenders(pool, keeper_of):
    for name in "ab":
        pool.lend(SIZE, name)
    keeper = keeper_of("two copies", "kept")
    for old, new in ("ac", "bd"):
        assert keeper.ask("checksum") == checksum(FIRST)
        kill(pool, old)
        pool.lend(SIZE, new)
        wait_until(lambda: new in listing(pool, "kept")["lenders"])  # noqa: B023
        wait_until(lambda: listing(pool, "kept")["state"] == "ready")
    keeper.write(SECOND)
    assert keeper.ask("checksum") == checksum(SECOND)


@slow
@pytest.mark.parametrize("end", ["deleted", "closed above its cap"])
def test_an_array_whose_bytes_are_gone_gets_sigbus(pool, keeper_of, owner, tmp_path, end):
    pool.lend(SIZE, "a")
    keeper = keeper_of("paged", max_resident=None if end == "deleted" else MIB)
    if end == "deleted":
        pool.delete(pool.describe()["regions"][0]["id"])
    keeper.close_all()
    wait_until(lambda: not any(used(pool).values()))
    pool.alloc(SIZE).write(SECOND)
    death = (AssertionError, f"died: {-signal.SIGBUS}") if owner == "parent" else (EOFError, None)
    with pytest.raises(death[0], match=death[1]):
        keeper.ask("checksum")
    assert "too many to keep" in (tmp_path / "stderr").read_text()
