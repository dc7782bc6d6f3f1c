"""Borrowers and lenders that die or stop."""

import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import keepers
from support.homes import pattern
from support.pools import MIB, Borrower, kill, lenders, listing, paused, really_held, used
from support.processes import stop, wait_until

import softub
from softub.memory import LeaseExpired, PoolExhausted, RegionExists, RegionNotFound
from softub.memory._pool._directory._directory import Directory


def test_a_dead_borrowers_memory_comes_back_zeroed_without_waiting_for_its_lease(pool, spawn):
    pool.lend("2MiB", "a")
    borrower = spawn().make(Borrower, lease=3600)
    borrower.alloc("2MiB")
    borrower.write(bytes(pattern(2 * MIB, 1)))
    borrower.process.kill()
    wait_until(lambda: used(pool) == {"a": 0})
    assert pool.alloc("2MiB").read(2 * MIB) == bytes(2 * MIB)


@pytest.mark.slow
def test_a_dead_borrower_loses_its_lease_before_its_parent_collects_it(pool):
    pool.lend("1MiB", "a")
    script = "import os, softub; softub.memory.Pool(lease=3600).alloc(1); os._exit(0)"
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        assert os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT).si_status == 0
        wait_until(lambda: used(pool) == {"a": 0})


def hold_the_interpreter(seconds):
    import ctypes

    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.slow
def test_a_busy_interpreter_and_a_stopped_lender_cost_no_lease(pool, spawn):
    pool.lend("2MiB", "a")
    borrower = spawn().make(Borrower, {"path": "wire", "timeout": 0.3}, lease=1.0)
    borrower.alloc("2MiB")
    borrower.write(b"mine")
    borrower.process.call(hold_the_interpreter, 2)

    pid = lenders(pool)["a"]["pid"]
    stop(pid)
    with pytest.raises(softub.PeerLost, match="lender 'a' is lost"):
        borrower.read(4)
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: lenders(pool)["a"]["state"] == "lending")
    assert borrower.read(4) == b"mine"


@pytest.mark.slow
def test_a_stopped_borrower_loses_its_handle_and_the_named_region_stays(make_pool, spawn):
    pool = make_pool(timeout=0.5)
    pool.lend("1MiB", "a")
    borrower = spawn().make(Borrower, lease=0.5)
    borrower.alloc("1MiB", "shared")
    borrower.write(b"kept")
    borrower.process.stop()
    # The drain must wait until the borrower is out of the way.
    pool.lend("1MiB", "b")
    pool.drain("a")
    borrower.process.resume()
    with pytest.raises(LeaseExpired, match=r"lease of 0\.5 s; open it again"):
        borrower.write(b"late")
    borrower.open("shared")
    assert borrower.read(4) == b"kept"


@pytest.mark.parametrize("path", ["direct", pytest.param("wire", marks=pytest.mark.slow)])
def test_a_second_copy_survives_each_loss_and_is_made_again(make_pool, path):
    pool = make_pool(path=path, timeout=1)
    pool.lend("3MiB", "a")
    pool.lend("3MiB", "b")
    region = pool.alloc("3MiB", copies=2)
    data = bytearray(pattern(3 * MIB, 2))
    data[:8] = bytes(8)
    region.write(data)
    region.fetch_add(0, 7)

    kill(pool, "a")
    assert region.fetch_add(0, 1) == 7
    assert listing(pool, region.id)["state"] == "degraded"
    pool.lend("3MiB", "a")
    wait_until(lambda: listing(pool, region.id)["state"] == "ready")
    region.write(b"after", MIB)

    kill(pool, "b")
    data[0], data[MIB : MIB + 5] = 8, b"after"
    assert region.read(3 * MIB) == data
    kill(pool, "a")
    with pytest.raises(softub.PeerLost, match="lender 'a' is lost"):
        region.read(1)
    assert listing(pool, region.id)["state"] == "lost"
    with pytest.raises(softub.PeerLost, match="only copy"):
        pool.drain("a")
    region.close()
    pool.drain("a")
    pool.drain("b")
    assert lenders(pool) == {}


@pytest.mark.slow
def test_lenders_replace_a_lost_copy_with_no_borrower_about(pool):
    for name in "abc":
        pool.lend("2MiB", name)
    with pool.alloc("2MiB", "idle", copies=2) as region:
        region.write(pattern(2 * MIB, 3))
    pids = {name: each["pid"] for name, each in lenders(pool).items()}
    os.kill(pids["a"], signal.SIGKILL)
    # Asking the pool would itself notice the loss.
    wait_until(lambda: really_held(pids["c"]) == 2)
    wait_until(lambda: listing(pool, "idle")["state"] == "ready")
    os.kill(pids["b"], signal.SIGKILL)
    assert pool.open("idle").read(2 * MIB) == pattern(2 * MIB, 3)


@pytest.mark.slow
def test_a_copy_that_missed_a_write_is_never_read_again(make_pool):
    pool = make_pool(path="wire", timeout=0.5)
    pool.lend("1MiB", "a")
    pool.lend("1MiB", "b")
    region = pool.alloc("1MiB", "shared", copies=2)
    reader = make_pool().open("shared")
    pid = lenders(pool)["a"]["pid"]
    stop(pid)
    region.write(b"new")
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: listing(pool, "shared")["state"] == "ready")
    kill(pool, "b")
    assert reader.read(3) == b"new"


@pytest.mark.slow
def test_other_holders_leave_a_struck_copy_whose_lender_is_stopped(make_pool):
    pool = make_pool(path="wire", timeout=0.5)
    pool.lend("1MiB", "a")
    pool.lend("1MiB", "b")
    region = pool.alloc("1MiB", "shared", copies=2)
    # A stopped lender goes on serving the direct path.
    reader, adder = (make_pool(path="direct").open("shared") for _ in range(2))
    window = reader.map(coherent=False)
    adder._refresh = lambda: None  # as if word had yet to reach it
    stop(pid := lenders(pool)["a"]["pid"])
    region.write(b"new", 8)
    assert region.fetch_add(0, 100) == 0

    assert adder.fetch_add(0, 1) == 100
    assert adder.fetch_add(0, 0) == 101
    assert reader.read(3, 8) == b"new"
    window.invalidate()
    assert window.buffer[8:11] == b"new"
    os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
def test_a_silent_lender_is_not_drained_in_favour_of_a_dead_one(make_pool):
    pool = make_pool(timeout=0.5)
    pool.lend("1MiB", "a")
    pool.lend("1MiB", "b")
    with pool.alloc("1MiB", "kept", copies=2) as region:
        region.write(b"kept")
    pids = {name: each["pid"] for name, each in lenders(pool).items()}
    stop(pids["a"])
    keepers.end(pids["b"], signal.SIGKILL)
    with pytest.raises(softub.PeerLost, match="only copy"):
        pool.drain("a")
    os.kill(pids["a"], signal.SIGCONT)
    wait_until(lambda: lenders(pool)["a"]["state"] == "lending")
    assert pool.open("kept").read(4) == b"kept"


@pytest.mark.slow
def test_an_atomic_whose_lender_dies_halfway_counts_once_or_raises(pool, monkeypatch):
    atomic, steps = softub.RemoteSegment.atomic, []

    def stepping(*arguments, **options):
        if steps and (step := steps.pop(0)):
            step()
        return atomic(*arguments, **options)

    def death():
        if name:
            other.fetch_add(0, 100)  # which takes what the first copy has to the second
        kill(pool, "first")

    monkeypatch.setattr(softub.RemoteSegment, "atomic", stepping)
    pool.lend("1MiB", "second")
    # Before the operation, just after it, and when the second copy has just been given its value.
    for name, requests, result, total in (
        ("word", 0, 100, 101),
        ("word", 2, "in doubt", 101),
        ("word", 5, 0, 101),
        (None, 1, 0, 1),
        (None, 4, 0, 1),
    ):
        pool.lend("2MiB", "first")
        with pool.alloc(8, name, copies=2) as region:
            other = name and pool.open(name)
            steps[:] = [None] * requests + [death]
            if result == "in doubt":
                with pytest.raises(softub.PeerLost, match="once or not at all"):
                    region.fetch_add(0, 1)
            else:
                assert region.fetch_add(0, 1) == result
            assert (steps, region.fetch_add(0, 0)) == ([], total)
            pool.delete(region.id)


class Adder(Borrower):
    def add(self, times):
        for _ in range(times):
            self.fetch_add(0, 1)
            self.atomic("swap", 8, os.getpid())


@pytest.mark.slow
def test_racing_atomics_leave_both_copies_alike(pool, spawn):
    pool.lend("1MiB", "a")
    pool.lend("1MiB", "b")
    region = pool.alloc(16, "words", copies=2)
    adders = [spawn().make(Adder) for _ in range(3)]
    for adder in adders:
        adder.open("words")
    for adder in adders:
        adder.start("add", 3000)
    for adder in adders:
        adder.process.result()
    words = region.read(16)
    kill(pool, "a")
    assert region.read(16) == words
    assert region.fetch_add(0, 0) == 9000


@pytest.mark.slow
def test_alloc_passes_over_lenders_that_have_died_or_run_out_of_memory(pool):
    for name, size in (("dead", "9MiB"), ("short", "8MiB"), ("sound", "2MiB")):
        pool.lend(size, name)
    resource.prlimit(lenders(pool)["short"]["pid"], resource.RLIMIT_FSIZE, (MIB, MIB))
    kill(pool, "dead")
    assert listing(pool, pool.alloc("2MiB").id)["lenders"] == {"sound": 2 * MIB}
    with pytest.raises(PoolExhausted, match="one has failed"):
        pool.alloc("2MiB")
    assert used(pool) == {"dead": 0, "short": 0, "sound": 2}


def die_at_change(number, when):
    """Have this process killed just before or after that change to the directory."""
    change, count = Directory.change, iter(range(1, 100))

    def dying(directory, edit):
        if next(count) == number:
            if when == "after":
                change(directory, edit)
            os.kill(os.getpid(), signal.SIGKILL)
        return change(directory, edit)

    Directory.change = dying


@pytest.mark.slow
def test_a_process_killed_in_alloc_leaves_its_name_and_its_room_free(pool, spawn):
    pool.lend("2MiB", "a")
    pool.lend("2MiB", "b")
    # With the room set aside, and then with the memory taken too.
    for moment in ((1, "after"), (2, "before")):
        borrower = spawn().make(Borrower)
        borrower.process.call(die_at_change, *moment)
        with pytest.raises(AssertionError, match="died: -9"):
            borrower.alloc("4MiB", "half")
        with pytest.raises(RegionNotFound):
            pool.open("half")
        wait_until(lambda: not any(really_held(each["pid"]) for each in lenders(pool).values()))
    pool.alloc("4MiB", "half").write(b"whole")


@pytest.mark.slow
def test_a_drain_goes_on_without_the_process_that_asked_for_it(pool, spawn):
    pool.lend("2MiB", "a")
    region = pool.alloc("2MiB")
    region.write(pattern(2 * MIB, 4))
    pool.lend("2MiB", "b")
    operator = spawn().make(Borrower)
    operator.process.call(die_at_change, 1, "after")
    with pytest.raises(AssertionError, match="died: -9"):
        operator.on_pool("drain", "a")
    wait_until(lambda: used(pool) == {"b": 2})
    assert region.read(2 * MIB) == pattern(2 * MIB, 4)


@pytest.mark.slow
def test_lending_again_stops_a_drain_that_is_waited_for(pool, spawn):
    pool.lend("1MiB", "a")
    borrower = spawn().make(Borrower)
    borrower.alloc("1MiB")
    borrower.process.stop()  # which holds the drain up
    pool.lend("1MiB", "b")
    with ThreadPoolExecutor(1) as threads:
        drain = threads.submit(pool.drain, "a", timeout=20)
        wait_until(lambda: lenders(pool)["a"]["state"] == "draining")
        pool.lend("1MiB", "a")
        with pytest.raises(softub.Error, match="lent again, which stops"):
            drain.result()
    assert lenders(pool)["a"]["state"] == "lending"


def test_exist_ok_replaces_a_region_only_when_all_its_lenders_have_died(make_pool):
    pool = make_pool()
    pool.lend("1MiB", "a")
    pool.lend("1MiB", "b")
    first = pool.alloc("2MiB", "weights", exist_ok=True)
    first.write(b"first")
    assert first.created
    assert not pool.alloc("2MiB", "weights", exist_ok=True).created
    pool.lend("2MiB", "c")

    kill(pool, "a")
    with paused(pool, "b"), pytest.raises(softub.PeerLost):
        make_pool(timeout=0.3).alloc("2MiB", "weights", exist_ok=True)
    assert listing(pool, "weights")["id"] == first.id

    kill(pool, "b")
    with pytest.raises(RegionExists):
        pool.alloc("2MiB", "weights")
    second = pool.alloc("2MiB", "weights", exist_ok=True)
    assert (second.created, second.read(5)) == (True, bytes(5))
