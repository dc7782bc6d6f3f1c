"""Lenders and users that are silent for less than the grace.

The grace is the default one, which outlasts any test, so a call that wrongly waits never returns.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.caches import BLOCK, FAR, NEAR, SIZE, User, get, keys, put
from support.etcd import Etcd
from support.pools import locked, paused, used
from support.processes import is_stopped, stop, wait_until

from softub.kv import KVCache
from softub.memory import Pool

pytestmark = pytest.mark.slow

NONE, ALL = [False] * 128, [True] * 64


def all_hit_again(cache, names):
    wait_until(lambda: cache.lookup(names) == len(names))
    assert all(get(cache, names))


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_silent_lender_costs_misses_on_its_own_blocks_while_it_lasts(pool, filled, caplog, path):
    cache = filled(path=path)
    regions = pool.describe()["regions"]
    with paused(pool, "far"):
        assert get(cache, FAR + NEAR) == NONE + ALL
        assert (cache.lookup(NEAR + FAR), cache.lookup(FAR[64:])) == (64, 0)
        assert put(cache, FAR + NEAR) == NONE + ALL
    all_hit_again(cache, NEAR + FAR)
    assert pool.describe()["regions"] == regions
    assert cache.counters()["failures"] == 0
    assert caplog.text.count("does not answer") == 1


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_cache_opens_beside_a_silent_lender(pool, filled, make_cache, path):
    filled()
    with paused(pool, "far"):
        cache = make_cache(SIZE, path=path)
        assert cache.lookup(NEAR + FAR) == sum(get(cache, NEAR + FAR)) == 64
        cache.close()
        cache = make_cache(SIZE, path=path)
    all_hit_again(cache, NEAR + FAR)


def test_a_put_goes_around_a_silent_lender(pool, filled):
    cache, new = filled(path="wire"), keys("new", 8)
    cache.lookup(NEAR[:56])
    with paused(pool, "far"):
        assert put(cache, new + keys("more", 2)) == [True] * 10
        assert all(get(cache, new))
    all_hit_again(cache, new + FAR)


def test_nothing_is_evicted_for_room_that_is_only_silent(pool, make_cache):
    pool.lend("4MiB", "near")
    cache = make_cache(SIZE, path="wire")
    assert all(put(cache, NEAR))
    pool.lend("16MiB", "far")
    # Perhaps before the lender has a shard, and then with room left in one.
    for stored in FAR[:8], FAR:
        with paused(pool, "far"):
            time.sleep(0.1)  # for which a put may overlook a new lender
            assert put(cache, ["new"]) == put(make_cache(SIZE), ["new"]) == [False]
            assert all(get(cache, NEAR))
        wait_until(lambda: all(put(cache, stored)))  # noqa: B023
    assert all(get(cache, NEAR + FAR))
    assert (cache.counters()["evicted"], used(pool)) == (0, {"near": 4, "far": 8})


def test_a_cache_is_made_once_its_only_lender_answers(pool, make_cache):
    pool.lend("8MiB", "only")
    with paused(pool, "only"):
        cache = make_cache("1MiB")
        assert put(cache, ["a"]) == [False]
    wait_until(lambda: put(cache, ["a"]) == [True])
    assert get(cache, ["a"]) == [True]


@pytest.mark.parametrize("clear", [False, True])
def test_what_is_dropped_during_a_pause_stays_dropped(pool, filled, clear):
    cache = filled(path="wire")
    with ThreadPoolExecutor(1) as thread:
        with paused(pool, "far"):
            drop = thread.submit(cache.clear) if clear else thread.submit(cache.remove, FAR)
            time.sleep(1)
            assert not drop.done()
        drop.result()
    assert get(cache, FAR + NEAR) == NONE + [not clear] * 64


def test_a_user_that_is_stopped_while_it_makes_a_shard_holds_up_no_other(pool, make_cache, spawn):
    pool.lend("4MiB", "near")
    maker = spawn().make(User, SIZE)
    assert all(maker.put(NEAR))
    maker.stop_when_reserved()
    pool.lend("8MiB", "far")
    wait_until(lambda: is_stopped(maker.process.pid))
    cache = make_cache(SIZE)
    assert all(put(cache, FAR[:8]))
    maker.process.resume()
    wait_until(lambda: all(put(cache, NEAR + FAR)))
    assert all(maker.get(NEAR + FAR))


def test_opening_waits_for_the_first_shard_that_another_is_making(pool, make_cache, spawn):
    pool.lend("16MiB")
    maker = spawn().make(User, SIZE)
    maker.stop_when_reserved()
    maker.start("put", ["a"])
    wait_until(lambda: is_stopped(maker.process.pid))
    with ThreadPoolExecutor(1) as thread:
        putting = thread.submit(lambda: put(make_cache(SIZE), ["b"]))
        time.sleep(1.5)
        maker.process.resume()
        assert putting.result() == maker.process.result() == [True]


def test_a_handle_leaves_a_cache_that_was_deleted_while_its_lender_is_stopped(pool, filled):
    cache = filled(path="direct")
    with paused(pool, "near"), paused(pool, "far"):
        KVCache.delete(pool, "test")
    wait_until(lambda: not any(get(cache, NEAR + FAR)))
    assert used(pool) == {"near": 0, "far": 0}


def test_a_user_whose_port_is_down_deletes_nothing(filled):
    cache = filled(path="wire")
    cache._shards._pool.device.inject("event=port_down")
    assert get(cache, FAR) == NONE
    cache._shards._pool.device.inject("event=port_active")
    all_hit_again(cache, NEAR + FAR)


def test_a_lender_that_is_blamed_and_answers_keeps_its_shards(pool, filled):
    cache = filled(path="wire")
    for key in pool._state().lenders:
        pool._directory.mark_lost(key)
    with KVCache(pool, "test", size=SIZE, block_bytes=BLOCK) as other:
        assert all(get(other, NEAR + FAR))
    assert all(get(cache, NEAR + FAR))


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_lender_that_only_others_have_given_up_keeps_its_shards(pool, filled, make_cache, path):
    cache = filled(path=path)
    (key,) = (key for key, each in pool._state().lenders.items() if each.name == "far")
    with paused(pool, "far"):
        pool._directory.mark_lost(key)  # as a lender of softub 0.1 does after a few seconds
        time.sleep(1.5)
        assert get(cache, FAR) == NONE
        assert get(make_cache(SIZE, path=path), FAR) == NONE
    all_hit_again(cache, NEAR + FAR)


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
def test_a_silent_directory_holds_up_no_call_for_long(make_cache, tmp_path, monkeypatch, store):
    with ExitStack() as stack:
        if store == "etcd":
            etcd = stack.enter_context(Etcd(tmp_path))
            monkeypatch.setenv("SOFTUB_POOL_STORE", etcd.url)
        pool = stack.enter_context(Pool())
        pool.lend("4MiB", "near")
        cache = stack.enter_context(make_cache(SIZE))
        with ExitStack() as silence:
            if store == "etcd":
                stop(etcd._process.pid)
                silence.callback(os.kill, etcd._process.pid, signal.SIGCONT)
            else:
                silence.enter_context(locked(pool))
            for _ in range(4):
                assert put(cache, NEAR + FAR) == ALL + NONE
                assert all(get(cache, NEAR))
                cache.clear()
                assert not any(get(cache, NEAR))
                time.sleep(0.5)
        pool.lend("8MiB", "far")
        wait_until(lambda: all(put(cache, NEAR + FAR)))
        assert all(get(cache, NEAR + FAR))
