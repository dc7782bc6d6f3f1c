"""Loads and stores on a region, while its lenders and leases come and go."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.homes import pattern
from support.pools import MIB, Borrower, kill, lenders, listing, really_held, used
from support.processes import stop, wait_until

import softub
from softub.memory import LeaseExpired, Pool

slow = pytest.mark.slow
PATHS = ["direct", pytest.param("wire", marks=slow)]


def test_a_buffer_that_overlaps_its_destination_or_is_transposed_is_refused(pool):
    pool.lend("2MiB", "a")
    pool.lend("2MiB", "b")
    region = pool.alloc("4MiB")
    region.write(data := pattern(4 * MIB))
    with region.map(kind="shared") as window:
        # In the second, the piece for each stripe is apart from its own destination.
        for offset in (100, 3 * MIB // 2):
            with pytest.raises(ValueError, match="use a separate buffer"):
                region.write(window.buffer[MIB // 2 : 2 * MIB], offset)
        with pytest.raises(ValueError, match="not contiguous in C order"):
            region.write(np.ones((2, 8)).T)
        assert window.buffer == data


def test_a_window_crosses_lenders_and_its_use_is_counted(pool):
    pool.lend("2MiB", "a")
    pool.lend("2MiB", "b")
    region = pool.alloc("4MiB")
    for kind in ("shared", "paged"):
        data = pattern(5000, len(kind))
        with region.map(2 * MIB - 1001, 5000, kind=kind) as window:
            window.buffer[:] = data
        assert region.read(5000, 2 * MIB - 1001) == data
    window = region.map()
    np.frombuffer(window.buffer, np.uint8)[3 * MIB :] += 1
    assert region.hot_pages(1) == [(3 * MIB, 256)]
    region.close()
    with pytest.raises(softub.Closed):
        window.flush()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "ending",
    ["deleted", pytest.param("stopped", marks=slow), pytest.param("lender killed", marks=slow)],
)
def test_a_window_that_loses_its_memory_never_meets_the_next_tenants(
    make_pool, spawn, path, ending
):
    pool = make_pool(tenant="second", timeout=0.5)
    pool.lend("4MiB", "a")
    first = spawn().make(
        Borrower, {"path": path, "timeout": 1}, lease=0.5 if ending == "stopped" else 30
    )
    region = first.alloc("4MiB")
    first.map()
    first.store(b"\1" * MIB)
    first.flush()

    if ending == "deleted":
        pool.delete(region)
    elif ending == "stopped":
        first.process.stop()
        wait_until(lambda: used(pool) == {"a": 0})
    else:
        kill(pool, "a")
        pool.lend("4MiB", "a")
    second = pool.alloc("4MiB")
    assert second.read(4 * MIB) == bytes(4 * MIB)
    second.write(b"\2" * 4 * MIB)
    if ending == "stopped":
        wait_until(lambda: really_held(lenders(pool)["a"]["pid"]) == 4)
        first.process.resume()

    assert set(first.load(4 * MIB)) <= {0, 1}
    first.store(b"\3" * 4 * MIB)
    for call in (first.flush, first.flush, lambda: first.read(1)):
        with pytest.raises(softub.PeerLost if ending == "lender killed" else LeaseExpired):
            call()
    assert set(first.load(4 * MIB)) <= {0, 1, 3}
    assert second.read(4 * MIB) == b"\2" * 4 * MIB
    first.close()


@slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_with_a_second_copy_no_flushed_store_is_lost(make_pool, path):
    pool = make_pool(path=path, timeout=1)
    for name in "abc":
        pool.lend("8MiB", name)
    region = pool.alloc("8MiB", "kept", copies=2)
    window = region.map(max_resident=MIB)
    array = np.frombuffer(window.buffer, np.uint64)
    expected = np.arange(len(array), dtype=np.uint64)
    array[:] = expected
    window.flush()
    for name in "ab":
        wait_until(lambda: listing(pool, "kept")["state"] == "ready")
        kill(pool, name)
        array += 1
        expected += 1
        window.flush()
        assert make_pool().open("kept").read(8 * MIB) == expected.tobytes()
    assert listing(pool, "kept")["lenders"] == {"c": 8 * MIB}


@slow
def test_a_copy_that_missed_a_flush_is_struck_before_the_flush_returns(make_pool):
    pool = make_pool(path="wire", timeout=0.5)
    pool.lend("1MiB", "a")
    pool.lend("1MiB", "b")
    window = pool.alloc("1MiB", "shared", copies=2).map()
    window.buffer[:3] = b"new"
    pid = lenders(pool)["a"]["pid"]
    stop(pid)
    window.flush()
    assert listing(pool, "shared")["lenders"] == {"b": MIB}
    os.kill(pid, signal.SIGCONT)
    assert make_pool().open("shared").read(3) == b"new"


class Storer(Borrower):
    """Adds to its own word of every page, again and again, so that any lost store shows."""

    def begin(self, word, flushing):
        self._rounds, self._done, self._error = 0, False, None
        self._doubts = 0
        self._thread = threading.Thread(target=self._store, args=(word, flushing))
        self._thread.start()

    def _store(self, word, flushing):
        words = self.window.buffer.cast("Q")
        try:
            while not self._done:
                for place in range(word, len(words), 512):
                    words[place] += 1  # with the interpreter's lock held
                self._add()
                self._rounds += 1
                time.sleep(0)  # or each step of a move would wait 5 ms for the interpreter
                if flushing:
                    self.window.flush()
            self.window.flush()
        except softub.Error as error:
            self._error = error

    def _add(self):
        try:
            self.region.fetch_add(0, 1)
        except softub.PeerLost as error:
            if "once or not at all" not in str(error):
                raise
            self._doubts += 1

    def doubts(self):
        return self._doubts

    def rounds(self):
        if self._error:
            raise self._error
        return self._rounds

    def end(self):
        self._done = True
        self._thread.join()
        return self.rounds()


def go_on(storers):
    before = [storer.rounds() for storer in storers]
    wait_until(lambda: all(s.rounds() > n + 1 for s, n in zip(storers, before, strict=True)))


def assert_nothing_lost(region, storers, deaths=0):
    rounds = [storer.end() for storer in storers]
    words = np.frombuffer(region.read(region.size), np.uint64).reshape(-1, 512)
    assert (words[:, 1 : 1 + len(rounds)] == rounds).all()
    doubts = sum(storer.doubts() for storer in storers)
    assert sum(rounds) - int(words[0, 0]) in range(doubts + 1)
    assert doubts <= deaths


@slow
@pytest.mark.parametrize("copies", [1, 2])
def test_drains_under_borrowers_that_keep_storing_lose_nothing(pool, spawn, copies):
    for name in "ab":
        pool.lend(2 * copies * MIB, name)
    region = pool.alloc("4MiB", "busy", copies=copies)
    storers = []
    for word, (path, cap) in enumerate([("direct", None), ("wire", MIB)], 1):
        storers.append(spawn().make(Storer, {"path": path}))
        storers[-1].open("busy")
        shared = path == "direct" and copies == 1
        assert storers[-1].map(max_resident=cap) == ("shared" if shared else "paged")
        storers[-1].begin(word, flushing=False)
    for old, new in ("ac", "bd"):
        pool.lend("4MiB", new)
        go_on(storers)
        pool.drain(old)
    go_on(storers)
    assert used(pool).keys() == {"c", "d"}
    assert_nothing_lost(region, storers)


@slow
def test_without_userfaultfd_a_shared_window_moves_when_it_is_flushed(pool, spawn, monkeypatch):
    pool.lend("1MiB", "a")
    region = pool.alloc("1MiB", "busy")
    monkeypatch.setenv("SOFTUB_USERFAULTFD", "0")
    storer = spawn().make(Storer)
    storer.open("busy")
    assert storer.map() == "shared"
    pool.lend("1MiB", "b")
    with pytest.raises(softub.Timeout, match="goes on draining"):
        pool.drain("a", timeout=0)
    wait_until(lambda: "during its flush" in (lenders(pool)["a"]["problem"] or ""))
    storer.begin(1, flushing=True)
    pool.drain("a")
    go_on([storer])
    assert_nothing_lost(region, [storer])


@slow
def test_owners_take_turns_in_a_region_that_moves_and_loses_a_copy(pool, make_pool):
    for name in "abc":
        pool.lend("1MiB", name)
    first = pool.alloc("1MiB", "turns", copies=2).share()
    second = make_pool(path="wire").open("turns").share()
    with first.own("write", 0, 4) as mine:
        mine.buffer[:] = b"mine"
        pool.drain("a")
        with pytest.raises(softub.Timeout), second.own("read", 0, 4, timeout=0.05):
            pass
        kill(pool, "b")
    with first, second, second.own("read", 0, 4) as seen:
        assert seen.buffer == b"mine"


def kill_in_the_next_move(pid):
    """Have this borrower kill a process just when it has paused for a move."""
    from softub.memory._pool._borrower._pause import Pause

    follow = Pause._follow

    def killing(pause):
        Pause._follow = follow
        os.kill(pid, signal.SIGKILL)
        follow(pause)

    Pause._follow = killing


@slow
@pytest.mark.parametrize("victim", ["source", "target", "borrower"])
def test_a_death_in_the_middle_of_a_move_leaves_nobody_paused(pool, spawn, victim):
    pool.lend("2MiB", "a")
    pool.lend("2MiB", "b")
    region = pool.alloc("2MiB", "busy", copies=2)
    pool.lend("3MiB", "c")
    pool.lend("2MiB", "d")
    storer, killer = spawn().make(Storer), spawn().make(Borrower)
    storer.open("busy")
    storer.map()
    storer.begin(1, flushing=True)
    killer.open("busy")
    pids = {name: each["pid"] for name, each in lenders(pool).items()}
    pid = {"source": pids["a"], "target": pids["c"], "borrower": killer.process.pid}[victim]
    killer.process.call(kill_in_the_next_move, pid)

    pool.drain("a")
    wait_until(lambda: listing(pool, "busy")["state"] == "ready")
    go_on([storer])
    assert_nothing_lost(region, [storer], deaths=victim == "source")
    assert sum(used(pool).values()) == 4
    status = Path(f"/proc/{pid}/status")
    assert not status.exists() or "State:\tZ" in status.read_text()


def work_through(size, cap):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    with softub.open(path="wire") as device, Pool(device) as pool:
        before = peak()
        window = pool.alloc(size, "large").map(max_resident=cap)
        array = np.frombuffer(window.buffer, np.uint64)
        for start in range(0, len(array), MIB // 8):
            array[start : start + MIB // 8] = np.arange(start, start + MIB // 8)
        return int(array.sum()), peak() - before


@slow
@pytest.mark.timeout(400)
def test_a_cache_of_256_mib_works_through_2_gib_on_two_lenders(pool, spawn):
    pool.lend("1GiB", "a")
    pool.lend("1GiB", "b")
    process = spawn()
    process.start(work_through, 2 << 30, 256 * MIB)
    total, growth = process.result(360)
    count = (2 << 30) // 8
    assert total == count * (count - 1) // 2
    # Beside the cache there are its staging buffers and tables, and numpy's temporaries.
    assert 128 * MIB < growth < (256 + 32) * MIB, growth / MIB
    assert [really_held(each["pid"]) for each in lenders(pool).values()] == [1024, 1024]

    region, chunk = pool.open("large"), np.empty(MIB, np.uint64)
    for start in range(0, count, len(chunk)):
        region.read_into(chunk, 8 * start)
        assert (chunk == np.arange(start, start + len(chunk), dtype=np.uint64)).all()
