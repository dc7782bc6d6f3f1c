"""Loads and stores on a region, while its lenders and leases come and go."""

import ctypes
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.homes import pattern
from support.live import has_ended
from support.pools import MIB, Borrower, kill, lenders, listing, really_held, used
from support.processes import is_stopped, send_stderr_to, stop, wait_until

import softub
from softub.memory import LeaseExpired, Pool

slow = pytest.mark.slow
PATHS = ["direct", pytest.param("wire", marks=slow)]


@pytest.fixture(params=["userfaultfd", "protection"])
def pager(request, monkeypatch):
    """That of the processes which are started from here on."""
    monkeypatch.setenv("SOFTUB_USERFAULTFD", str(int(request.param == "userfaultfd")))


def last_words(borrower, tmp_path, method, *arguments):
    """The one line with which that call ends its process."""
    borrower.process.call(send_stderr_to, tmp_path / "stderr")
    with pytest.raises(AssertionError, match=f"died: {-signal.SIGBUS}"):
        getattr(borrower, method)(*arguments)
    (line,) = (tmp_path / "stderr").read_text().splitlines()
    return line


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


def test_a_window_on_two_copies_must_be_asked_for_as_one_that_is_not_coherent(pool):
    pool.lend("1MiB", "a")
    pool.lend("1MiB", "b")
    region = pool.alloc("1MiB", copies=2)
    for options in ({}, {"kind": "paged"}, {"max_resident": MIB}):
        with pytest.raises(softub.PathUnavailable, match=r"copies=1.*coherent=False"):
            region.map(**options)
    ways = [{"coherent": False}, {"strict": True}, {"kind": "explicit"}]
    for value, options in enumerate(ways, 1):
        with region.map(**options) as window, window.own("write"):
            assert (window.coherent, window.buffer[0]) == (False, value - 1)
            window.buffer[0] = value
    assert region.read(1) == b"\3"


class Viewer(Borrower):
    def written(self):
        return self.window.counters()["bytes_written"]

    def has_failed(self):
        """Without a call that would tell the handle."""
        native = self.window._native
        native.confirm(0, self.window.size, native.mark())
        return self.window._has_failed()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize(
    "ending",
    ["deleted", pytest.param("stopped", marks=slow), pytest.param("lender killed", marks=slow)],
)
def test_a_window_that_loses_its_memory_never_meets_the_next_tenants(
    make_pool, spawn, tmp_path, path, ending, is_told
):
    pool = make_pool(tenant="second", timeout=0.5)
    pool.lend("4MiB", "a")
    first = spawn().make(
        Viewer, {"path": path, "timeout": 1}, lease=0.5 if ending == "stopped" else 30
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

    wait_until(first.has_failed)
    for call in (first.flush, first.flush, lambda: first.read(1)) * is_told:
        with pytest.raises(softub.PeerLost if ending == "lender killed" else LeaseExpired):
            call()
    access = ("store", b"\3" * 4 * MIB) if is_told else ("load", 4 * MIB)
    line = last_words(first, tmp_path, *access)
    assert re.search("has gone|is lost|silent" if ending == "lender killed" else "deleted", line)
    assert second.read(4 * MIB) == b"\2" * 4 * MIB


@pytest.mark.parametrize("options", [{"kind": "explicit"}, {"strict": True}, {"coherent": False}])
@pytest.mark.parametrize("access", [("load", 1), ("store", b"x")])
def test_a_cache_that_is_not_coherent_keeps_no_page_of_a_deleted_region(
    pool, spawn, tmp_path, pager, options, access
):
    pool.lend("1MiB", "a")
    borrower = spawn().make(Borrower)
    region = borrower.alloc("1MiB")
    borrower.map(**options)
    borrower.hoard(0)
    pool.delete(region)
    with pytest.raises(LeaseExpired):
        borrower.flush()
    assert "deleted" in last_words(borrower, tmp_path, *access)


@slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_with_a_second_copy_no_flushed_store_is_lost(make_pool, path):
    pool = make_pool(path=path, timeout=1)
    for name in "abc":
        pool.lend("8MiB", name)
    region = pool.alloc("8MiB", "kept", copies=2)
    window = region.map(max_resident=MIB, coherent=False)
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
    window = pool.alloc("1MiB", "shared", copies=2).map(coherent=False)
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
def test_drains_under_borrowers_that_keep_storing_lose_nothing(pool, spawn, pager, copies):
    for name in "ab":
        pool.lend(2 * copies * MIB, name)
    region = pool.alloc("4MiB", "busy", copies=copies)
    storers = []
    for word, (path, cap) in enumerate([("direct", None), ("wire", MIB)], 1):
        storers.append(spawn().make(Storer, {"path": path}))
        storers[-1].open("busy")
        shared = path == "direct" and copies == 1
        kind = storers[-1].map(max_resident=cap, coherent=copies == 1)
        assert kind == ("shared" if shared else "paged")
        storers[-1].begin(word, flushing=False)
    for old, new in ("ac", "bd"):
        pool.lend("4MiB", new)
        go_on(storers)
        pool.drain(old)
    go_on(storers)
    assert used(pool).keys() == {"c", "d"}
    assert_nothing_lost(region, storers)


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


class Adder(Borrower):
    """Adds with the CPU to a word in each MiB of its windows, and keeps the GIL while it does."""

    def begin(self, *names):
        self._windows = [self.pool.open(name).map() for name in names]
        self._rounds, self._done = 0, False
        self._thread = threading.Thread(target=self._add)
        self._thread.start()

    def _add(self):
        add = ctypes.PyDLL("libatomic.so.1")["__atomic_fetch_add_8"]
        add.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
        words = [w.address + offset for w in self._windows for offset in range(0, w.size, MIB)]
        while not self._done:
            for word in words:
                add(word, 1, 5)
            self._rounds += 1
            time.sleep(0)

    def rounds(self):
        return self._rounds

    def end(self):
        self._done = True
        self._thread.join()
        return self._rounds


def adders(spawn, paths, *names):
    made = [spawn().make(Adder, {"path": path}) for path in paths]
    for adder in made:
        adder.begin(*names)
    go_on(made)
    return made


def assert_no_add_lost(regions, adders):
    go_on(adders)
    total = sum(adder.end() for adder in adders)
    for region in regions:
        assert {region.fetch_add(offset, 0) for offset in range(0, region.size, MIB)} == {total}


@slow
@pytest.mark.parametrize("paths", [["direct", "direct"], ["direct", "wire", "wire"]], ids="-".join)
def test_cpu_atomics_lose_nothing_while_two_lenders_drain_at_once(pool, spawn, pager, paths):
    for name in "ab":
        pool.lend("3MiB", name)
    regions = [pool.alloc(size, name) for size, name in [("4MiB", "x"), ("1MiB", "y"), (8, "z")]]
    busy = adders(spawn, paths, "x", "y", "z")
    for old, new in ("ab", "cd"), ("cd", "ef"):
        for name in new:
            pool.lend("6MiB", name)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(pool.drain, old))
        go_on(busy)
    assert used(pool).keys() == {"e", "f"}
    assert_no_add_lost(regions, busy)


def signal_once_the_windows_have_left(pid, number):
    """Have this borrower signal a process when its windows next leave a stripe."""
    from softub._core import Follower

    init = Follower.__init__

    def watch(follower):
        follower.await_leaving()
        os.kill(pid, number)

    def starting(follower, *arguments):
        Follower.__init__ = init
        init(follower, *arguments)
        threading.Thread(target=watch, args=[follower]).start()

    Follower.__init__ = starting


@slow
@pytest.mark.parametrize(
    ("victim", "fate"),
    [("a", "stopped"), ("b", "stopped"), ("idler", "stopped"), ("idler", "killed")],
)
def test_coherent_windows_outlast_a_party_that_fails_in_their_move(pool, spawn, victim, fate):
    pool.lend("16MiB", "a")
    region = pool.alloc("16MiB", "busy")
    pool.lend("16MiB", "b")
    busy, idler = adders(spawn, ["direct", "wire"], "busy"), spawn().make(Borrower)
    idler.open("busy")
    idler.map()
    pid = idler.process.pid if victim == "idler" else lenders(pool)[victim]["pid"]
    number = signal.SIGSTOP if fate == "stopped" else signal.SIGKILL
    idler.process.call(signal_once_the_windows_have_left, pid, number)
    with ThreadPoolExecutor(1) as thread:
        drained = thread.submit(pool.drain, "a")
        if fate == "stopped":
            wait_until(lambda: is_stopped(pid))
            time.sleep(2.5)  # past the silence after which a mover calls off
            os.kill(pid, signal.SIGCONT)
        drained.result()
    assert_no_add_lost([region], busy)


@slow
def test_coherent_windows_outlast_the_death_of_their_moves_target(pool, spawn):
    pool.lend("2MiB", "a")
    region = pool.alloc("2MiB", "busy")
    pool.lend("3MiB", "b")
    pool.lend("2MiB", "c")
    busy, killer = adders(spawn, ["direct", "wire"], "busy"), spawn().make(Borrower)
    killer.open("busy")
    killer.process.call(kill_in_the_next_move, pid := lenders(pool)["b"]["pid"])
    pool.drain("a")
    assert has_ended(pid)
    assert_no_add_lost([region], busy)


@slow
def test_a_registered_part_of_a_shared_window_holds_its_stripe_up(pool):
    pool.lend("1MiB", "a")
    window = pool.alloc("1MiB").map()
    pool.lend("1MiB", "b")
    window.buffer[:4] = b"kept"
    with pool.device.register(window.buffer[:4096]):
        with pytest.raises(softub.Timeout):
            pool.drain("a", timeout=0)
        wait_until(lambda: "registered or posted" in (lenders(pool)["a"]["problem"] or ""))
    pool.drain("a")
    assert (window.kind, window.buffer[:4]) == ("shared", b"kept")


@slow
def test_poison_moves_with_a_drain_until_it_is_healed(pool, spawn, tmp_path):
    pool.lend("2MiB", "a")
    pool.lend("2MiB", "b")
    region = pool.alloc("4MiB", "sick")
    region.write(data := pattern(4 * MIB))
    writer, reader = spawn().make(Borrower, {"path": "wire"}), spawn().make(Borrower)
    for borrower in writer, reader:
        borrower.open("sick")
        borrower.map()
    for offset in (2 * MIB - 4096, 2 * MIB):
        writer.hoard(offset)
    writer.process.kill()
    pool.lend("4MiB", "c")
    pool.drain("a")
    pool.drain("b")

    for offset in (2 * MIB - 1, 2 * MIB):
        with pytest.raises(softub.RequestFailed, match=r"poisoned.*heal\(\)"):
            region.read(1, offset)
    assert reader.load(MIB, 3 * MIB) == region.read(MIB, 3 * MIB) == data[3 * MIB :]
    assert "poisoned" in last_words(reader, tmp_path, "load", 1, 2 * MIB)
    with pytest.raises(softub.AccessDenied, match="access='r'"):
        pool.open("sick", "r").heal()
    with pytest.raises(softub.AccessDenied, match="outside"):
        region.heal(MIB, 4 * MIB)
    region.heal(2 * MIB - 4096, 8192)
    assert region.read(4 * MIB) == data
    with region.map() as window:
        assert (window.buffer, window.kind) == (data, "shared")


@slow
def test_a_borrower_that_is_killed_long_after_its_last_store_leaves_no_poison(pool, spawn):
    pool.lend("4MiB", "a")
    region = pool.alloc("4MiB", "kept")
    writer = spawn().make(Viewer, {"path": "wire"})
    writer.open("kept")
    writer.map()
    writer.store(data := bytes(pattern(3 * MIB)))
    wait_until(lambda: writer.written() >= len(data) * 0.99)
    time.sleep(1.5)
    writer.process.kill()
    assert region.read(4 * MIB) == data + bytes(MIB)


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
    storer.map(coherent=False)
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
