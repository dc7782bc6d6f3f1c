"""Lenders that come, pause, drain and die, and shards that are not what they should be."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import keepers
from support.caches import keys
from support.objects import by_lender, data_of, held, put
from support.pools import MIB, kill, lenders, paused, used
from support.processes import wait_until

import softub
from softub.memory import Pool, PoolExhausted
from softub.store import Outcome, Store, StoreUnavailable

NAMES = keys("k", 90)


class User(Store):
    def __init__(self, address, directory, lend=None, **settings):
        pool = Pool(softub.open(address=address, trusted=True, **settings), store=directory)
        if lend:
            pool.lend(lend)
        super().__init__("test", pool, size="4MiB")


def test_the_size_is_shared_evenly_and_a_small_lender_is_made_up_for(pool, make_store):
    for name, size in ("a", 64), ("b", 64), ("c", 6):
        pool.lend(size * MIB, name)
    with ThreadPoolExecutor(3) as threads:
        stores = list(threads.map(make_store, ["46MiB"] * 3))
    assert used(pool) == {"a": 20, "b": 20, "c": 6}
    assert all(put(stores[0], NAMES))
    assert held(stores[1], NAMES) == held(stores[2], NAMES) == NAMES


def test_a_quota_bounds_a_store(pool, make_store):
    pool.lend("32MiB", "a")
    pool.set_quota("default", "8MiB")
    assert make_store("32MiB").describe()["size"] == 8 * MIB
    with pytest.raises(PoolExhausted):
        make_store("32MiB", "other")


def test_what_is_put_on_a_new_lender_is_found_at_once_by_every_handle(pool, make_store):
    writer, reader = make_store("all"), make_store("all")
    with pytest.raises(StoreUnavailable):
        writer.put("a", b"x")
    for turn, name in enumerate("abc"):
        pool.lend("2MiB", name)
        writer.refresh()
        assert all(put(writer, [name], 2_000_000, pin=True))
        assert held(reader, [*"abc"], 2_000_000) == [*"abc"][: turn + 1]


def test_a_store_that_is_made_anew_is_not_cleared_by_a_handle_of_the_old(pool, store, make_store):
    store.clear()
    Store.delete(pool, "test")
    make_store("4MiB").put("a", b"x", pin=True)
    assert store.get("a") == b"x"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_two_copies_outlast_any_one_pause_or_death(pool, spread, path):
    store = spread(copies=2, path=path)
    assert all(put(store, NAMES))
    assert sum(by_lender(store).values()) == 2 * len(NAMES)
    for name in "abc":
        with paused(pool, name):
            assert held(store, NAMES) == NAMES
            assert all(put(store, [name]))
        wait_until(lambda: set(by_lender(store, "state").values()) == {"ready"})
    kill(pool, "a")
    assert held(store, [*NAMES, *"abc"]) == [*NAMES, *"abc"]
    kill(pool, "b")
    assert all(put(store, ["last"]))
    assert store.counters()["single_copies"] == 1


def test_room_is_kept_for_a_second_lender_that_comes_late_or_again(pool, make_store, caplog):
    pool.lend("16MiB", "a")
    store = make_store("8MiB", copies=2)
    assert all(put(store, ["alone"]))
    assert "only one copy" in caplog.text
    for name in "b", "c":
        pool.lend("16MiB", name)
        store.refresh()
        assert by_lender(store, "size") == {"a": 4 * MIB, name: 4 * MIB}
        assert all(put(store, keys(name, 20)))
        kill(pool, "a" if name == "c" else name)
        assert held(store, keys(name, 20)) == keys(name, 20)
    assert store.counters()["single_copies"] == 1


@pytest.mark.slow
def test_a_drain_keeps_the_copies_apart(pool, make_store):
    for name in "ab":
        pool.lend("64MiB", name)
    store = make_store("8MiB", copies=2)
    put(store, NAMES)
    pool.lend("4MiB", "small")
    pool.drain("b")
    kill(pool, "a")
    assert held(store, NAMES, timeout=60) == NAMES


@pytest.mark.slow
def test_a_timeout_waits_for_a_silent_lender_if_the_answer_depends_on_it(pool, spread):
    store = spread()
    put(store, NAMES)
    with ThreadPoolExecutor(1) as thread, paused(pool, "a"):
        near = held(store, NAMES)
        assert 0 < len(near) < len(NAMES)
        assert held(store, near, timeout=60) == near
        assert all(put(store, ["new"], timeout=60))
        for call in store.get_many, store.contains_many, store.pin:
            with pytest.raises(softub.Timeout):
                call(NAMES, timeout=0.05)
        with pytest.raises(softub.Timeout):
            store.put(near[0], b"never", replace=True, timeout=0.05)
        waiting = thread.submit(held, store, NAMES, timeout=60)
        time.sleep(0.5)
        assert not waiting.done()
        thread.shutdown(wait=False)
    assert waiting.result() == NAMES


@pytest.mark.slow
def test_a_clear_that_one_shard_has_missed_is_whole_for_every_handle(pool, spread):
    store, other = spread(), spread()
    put(store, NAMES, pin=True)
    with paused(pool, "a"):
        with pytest.raises(softub.Timeout):
            store.clear(timeout=1)
        assert all(put(store, ["after"]))
        store.close()
    assert held(other, [*NAMES, "after"], timeout=60) == ["after"]


@pytest.mark.slow
def test_a_shard_that_is_made_while_the_others_are_silent_keeps_its_objects(pool, make_store):
    pool.lend("2MiB", "a")
    store = make_store("all")
    store.clear()
    with paused(pool, "a"):
        pool.lend("2MiB", "b")
        store.refresh()
        assert make_store("all").put("new", b"x", pin=True)
    assert make_store().get("new", timeout=60) == store.get("new", timeout=60) == b"x"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_drain_under_load_loses_nothing(pool, spread, path):
    store, done, written = spread(path=path), threading.Event(), []
    pool.lend("16MiB", "d")

    def write():
        while not done.wait(0.001):
            key = f"k{len(written)}"
            assert all(put(store, [key], 100, pin=True, timeout=60))
            written.append(key)
            assert held(store, written[-5:], 100, timeout=60) == written[-5:]

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            wait_until(lambda: len(written) > 20)
            for name in "abc":
                pool.drain(name)
        finally:
            done.set()
        writing.result()
    assert held(store, written, 100) == written
    assert (list(by_lender(store)), store.counters()["failures"]) == (["d"], 0)


@pytest.mark.slow
def test_a_store_that_takes_all_leaves_a_newcomer_to_a_lender_that_is_stopping(pool, make_store):
    # With no lender that stays, it would not wait at all.
    pool.lend("1MiB", "full")
    pool.lend("4MiB", "old")
    store = make_store("all")
    put(store, NAMES)
    os.kill(lenders(pool)["old"]["pid"], signal.SIGTERM)
    wait_until(lambda: lenders(pool)["old"]["state"] == "draining")
    with paused(pool, "old"):
        pool.lend("4MiB", "new")
        store.refresh()
    wait_until(lambda: set(by_lender(store)) == {"full", "new"})
    assert held(store, NAMES, timeout=60) == NAMES


@pytest.mark.slow
def test_a_user_that_is_cut_off_for_its_grace_deletes_no_shard(hosts, spawn, tmp_path):
    here, there = (host.adopt(spawn()) for host in hosts)
    keeper = here.make(User, hosts[0].address, tmp_path / "pool", lend="4MiB")
    try:
        keeper.put("a", b"x", pin=True)
        hosts[0].filter("drop")
        user = there.make(User, hosts[1].address, tmp_path / "pool", timeout=1)
        assert user.get("a") is None
        with pytest.raises(softub.Timeout):
            user.remove(["other"], timeout=5)
        hosts[0].filter()
        assert user.get("a", timeout=60) == keeper.get("a") == b"x"
    finally:
        here.call(keepers.end_all)


def test_a_get_that_races_replacements_has_one_whole_value(spread):
    writer, reader, done = spread(), spread(), threading.Event()
    values = [data_of(str(n), 1000 + 3000 * n) for n in range(4)]
    writer.put("k", values[0])

    def replace():
        while not done.is_set():
            writer.put("k", random.choice(values), replace=True)

    with ThreadPoolExecutor(1) as thread:
        replacing, seen = thread.submit(replace), set()
        try:
            while len(seen) < len(values) or reader.counters()["hits"] < 300:
                seen.add(values.index(reader.get("k")))
        finally:
            done.set()
        replacing.result()
    assert sum(by_lender(writer).values()) == 1


@pytest.mark.parametrize("step", range(1, 5))
def test_a_request_that_fails_at_this_end_leaves_no_object(store, step):
    store.pool.device.inject(f"after={step - 1},status=loc_access")
    with pytest.raises(softub.Error):
        put(store, ["a"])
    store.pool.device.inject("none")
    assert held(store, ["a"]) in ([], ["a"])
    assert put(store, ["a"])[0] in (Outcome.STORED, Outcome.EXISTS)
    assert held(store, ["a"]) == ["a"]
    assert by_lender(store, "used")["only"] < 2000


@pytest.mark.slow
def test_a_put_whose_commit_is_answered_too_late_has_still_stored(store):
    # After the lookup, the reservation and the write.
    store.pool.device.inject("after=3,late=60s")
    assert store.put("a", b"x", timeout=60)
    assert store.get("a") == b"x"
    assert by_lender(store, "stored") == {"only": 1}


@pytest.mark.parametrize("seed", range(3))
def test_a_shard_that_is_written_over_does_its_lender_no_harm(pool, store, seed):
    put(store, NAMES)
    with pool.open("st.test@1") as region:
        region.write(random.Random(seed).randbytes(region.size - 64), 64)
    assert held(store, NAMES) == []
    wait_until(lambda: all(put(store, NAMES)))
    assert held(store, NAMES) == NAMES
    assert store.counters()["failures"] == 1


def test_a_later_format_or_a_strangers_region_is_refused_and_left_untouched(pool, make_store):
    pool.lend("8MiB")
    for name, start, words in ("new", b"softST\2\0", "version 2"), ("other", b"mine", "no shard"):
        with pool.alloc(MIB, f"st.{name}@1") as region:
            region.write(start)
            with pytest.raises(softub.InvalidSetting, match=words):
                make_store(MIB, name)
            assert region.read(MIB) == start.ljust(MIB, b"\0")
