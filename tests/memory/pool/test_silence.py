"""Lenders and borrowers that are silent for less than the grace.

The grace is the default one, which outlasts any test, so a call that wrongly waits never returns.
"""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import keepers
from support.homes import pattern
from support.pools import MIB, Borrower, kill, lenders, listing, locked, paused, used
from support.processes import MAX_WAIT, wait_until

import softub
from softub._coord import StoreError
from softub.memory._pool._borrower import _client

DATA = bytes(pattern(MIB, 1))


def states(pool):
    return {name: each["state"] for name, each in lenders(pool).items()}


def test_the_default_lease_is_the_grace(make_pool):
    pool = make_pool()
    pool.lend("4MiB")
    handles = (pool, make_pool(timeout=77), make_pool(timeout=77, lease=9))
    regions = [each.alloc(1) for each in handles]
    assert [pool._state().regions[each.id].lease for each in regions] == [300, 77, 9]


@pytest.mark.slow
def test_calls_that_need_a_silent_lender_wait_and_lose_nothing(make_pool):
    pool = make_pool(path="wire")
    pool.lend("3MiB", "a")
    pool.lend("1MiB", "b")
    region = pool.alloc("1MiB", "kept", copies=2)
    with ThreadPoolExecutor(4) as threads:
        with paused(pool, "a"):
            calls = [
                threads.submit(region.write, DATA),
                threads.submit(lambda: (opened := pool.open("kept")).write(DATA) or opened),
                threads.submit(pool.alloc, "2MiB"),
                threads.submit(pool.lend, "4MiB", "a"),
            ]
            assert states(pool) == {"a": "silent", "b": "lending"}
            time.sleep(1)
            assert not any(call.done() for call in calls)
        _, opened, made, _ = (call.result() for call in calls)
    assert listing(pool, made.id)["lenders"] == {"a": 2 * MIB}
    assert listing(pool, "kept")["lenders"] == {"a": MIB, "b": MIB}
    kill(pool, "b")
    assert opened.read(MIB) == DATA


@pytest.mark.slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_calls_that_can_do_without_a_silent_lender_do(make_pool, path):
    pool = make_pool(path=path)
    pool.lend("8MiB", "a")
    named, unnamed, _ = pool.alloc("1MiB", "kept"), pool.alloc(1), pool.alloc(1, "deleted")
    named.write(DATA)
    pool.lend("2MiB", "b")
    with paused(pool, "a"):
        assert listing(pool, pool.alloc("2MiB").id)["lenders"] == {"b": 2 * MIB}
        assert states(pool) == {"a": "silent", "b": "lending"}
        assert listing(pool, "kept")["state"] == "ready"
        pool.lend("1MiB", "c")
        pool.delete("deleted")
        named.close()
        unnamed.close()
    wait_until(lambda: states(pool)["a"] == "lending")
    assert used(pool) == {"a": 1, "b": 2, "c": 0}
    # The lender hears afterwards of what it missed.
    wait_until(lambda: pool._hot_pages("kept", 1) == [(0, 1)])
    assert pool.open("kept").read(MIB) == DATA


@pytest.mark.slow
def test_a_process_exits_and_a_drain_is_forced_beside_a_silent_lender(pool):
    pool.lend("2MiB", "a")
    script = """if True:
        import os, signal, softub
        pool = softub.memory.Pool(softub.open(path="wire"))
        pool.alloc(1, "kept").write(b"1")
        os.kill(pool.describe()["lenders"][0]["pid"], signal.SIGSTOP)
    """
    pid = lenders(pool)["a"]["pid"]
    subprocess.run([sys.executable, "-c", script], check=True, timeout=MAX_WAIT)
    assert states(pool) == {"a": "silent"}
    pool.drain("a", force=True)
    assert (lenders(pool), pool.describe()["regions"]) == ({}, [])
    os.kill(pid, signal.SIGCONT)


@pytest.mark.slow
def test_a_silent_lender_that_dies_fails_the_calls_that_wait_for_it(make_pool):
    pool = make_pool(path="wire")
    pool.lend("1MiB", "a")
    region = pool.alloc(1)
    with ThreadPoolExecutor(1) as thread, paused(pool, "a") as pid:
        write = thread.submit(region.write, b"1")
        assert states(pool) == {"a": "silent"}
        keepers.end(pid, signal.SIGKILL)
        with pytest.raises(softub.PeerLost, match="lender 'a' is lost"):
            write.result()
    assert states(pool) == {"a": "lost"}


@pytest.mark.slow
def test_a_lender_is_given_up_at_the_grace_and_not_waited_for_again(make_pool):
    hasty, patient = make_pool(timeout=3), make_pool()
    patient.lend("1MiB", "a")
    with patient.alloc("1MiB", "kept") as region:
        region.write(DATA)
    with paused(patient, "a"):
        assert states(hasty) == {"a": "silent"}
        wait_until(lambda: patient._state().live_lenders(region._client.record) == set())
        with pytest.raises(softub.PeerLost, match="lender 'a' is lost"):
            patient.open("kept")
    wait_until(lambda: states(patient) == {"a": "lending"})
    assert patient.open("kept").read(MIB) == DATA


@pytest.mark.slow
def test_an_open_region_does_not_wait_for_a_lender_that_it_has_given_up(make_pool, monkeypatch):
    monkeypatch.setattr(_client, "MAX_SILENCE", 0.1)
    pool = make_pool(path="wire", timeout=1.5)
    pool.lend("1MiB", "a")
    region = pool.alloc("1MiB")
    region.write(DATA)
    with paused(pool, "a"):
        with pytest.raises(softub.PeerLost, match=r"did not answer for 1\.5 s"):
            region.read(1)
        for call in (lambda: region.write(b"late"), lambda: region.fetch_add(0, 1)):
            with pytest.raises(
                softub.PeerLost, match=r"is lost.*\(process \d+ on \S+ does not answer\)"
            ):
                call()
    wait_until(lambda: states(pool) == {"a": "lending"})
    assert region.read(MIB) == DATA


@pytest.mark.slow
def test_a_drain_passes_over_a_silent_destination(pool):
    pool.lend("1MiB", "a")
    region = pool.alloc("1MiB")
    region.write(DATA)
    pool.lend("8MiB", "emptiest")
    pool.lend("1MiB", "b")
    with paused(pool, "emptiest"):
        pool.drain("a")
        assert listing(pool, region.id)["lenders"] == {"b": MIB}
    assert region.read(MIB) == DATA


@pytest.mark.slow
def test_a_lost_lenders_copy_is_kept_while_the_other_is_silent(pool):
    for name in "ab":
        pool.lend("1MiB", name)
    pool.alloc("1MiB", "kept", copies=2).close()
    with paused(pool, "b"):
        kill(pool, "a")
        with pytest.raises(softub.Timeout, match="still holds data"):
            pool.drain("a", timeout=0)
    pool.drain("a")
    assert states(pool) == {"b": "lending"}


@pytest.mark.slow
def test_a_stopped_borrower_keeps_its_memory_and_holds_up_no_other(pool, spawn):
    pool.lend("1MiB", "a")
    borrower = spawn().make(Borrower)
    borrower.alloc("1MiB", "shared")
    borrower.write(DATA)
    region = pool.open("shared")
    borrower.process.stop()
    region.read(1)
    assert [offset for offset, _ in region.hot_pages()] == [0]
    borrower.process.resume()
    assert borrower.read(MIB) == DATA


@pytest.mark.slow
def test_a_locked_directory_is_waited_for_until_the_grace(make_pool, monkeypatch):
    monkeypatch.setattr("softub._coord._metadata._sqlite._TIMEOUT", 0.5)
    pool, hasty = make_pool(), make_pool(timeout=1)
    pool.lend("2MiB", "a")
    region = pool.alloc("1MiB")
    with ThreadPoolExecutor(1) as thread:
        with locked(pool):
            with pytest.raises(StoreError, match="locked"):
                hasty.alloc(1)
            region.close()
            alloc = thread.submit(pool.alloc, "2MiB")
            time.sleep(1)
            assert states(pool) == {"a": "lending"}
            assert not alloc.done()
        assert alloc.result().size == 2 * MIB


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_for_a_locked_directory(pool):
    pool.lend("1MiB", "a")
    # A shell has its background jobs ignore the signal.
    heed = "import signal, softub; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", f"{heed}; softub.memory.Pool().alloc(1)"]
    with locked(pool), subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as borrower:
        assert "is locked, and is waited for" in borrower.stderr.readline()
        borrower.send_signal(signal.SIGINT)
        assert borrower.wait(MAX_WAIT) == -signal.SIGINT
    assert used(pool) == {"a": 0}


@pytest.mark.slow
def test_lend_and_drain_say_that_their_lender_is_silent(pool, caplog):
    pool.lend("1MiB", "a")
    with ThreadPoolExecutor(1) as thread:
        with paused(pool, "a") as pid:
            lend = thread.submit(pool.lend, "2MiB", "a")
            with pytest.raises(softub.Timeout, match=f"it is silent: resume.* process {pid}"):
                pool.drain("a", timeout=0)
            assert "drain of 'a' waits, since it is silent" in caplog.text
            wait_until(lambda: "lend as 'a': that lender is silent" in caplog.text)
        lend.result()


@pytest.mark.slow
def test_a_stopped_lender_is_not_started_again_under_another_url(make_pool, tmp_path):
    pool = make_pool()
    pool.lend("1MiB", "a")
    (tmp_path / "link.db").symlink_to(tmp_path / "pool.db")
    other = make_pool(store=tmp_path / "link.db", timeout=0.5)
    with ThreadPoolExecutor(1) as threads:
        with paused(pool, "a") as pid:
            lending = threads.submit(other.lend, "2MiB", "a")
            assert not wait([lending], 3).done
        lending.result()
    assert [(each["pid"], each["size"]) for each in pool.describe()["lenders"]] == [(pid, 2 * MIB)]
