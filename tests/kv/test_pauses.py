"""Lenders and users that are silent for less than the grace.

The grace is the default one, which outlasts any test, so a call that wrongly waits never returns.
"""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.caches import BLOCK, FAR, NEAR, User, get, keys, put
from support.etcd import Etcd
from support.pools import lenders, locked, paused, used
from support.processes import is_stopped, stop, wait_until

from softub.kv import KVCache
from softub.kv._regions import MAX_SILENCE
from softub.memory import Pool

pytestmark = pytest.mark.slow

NONE, ALL = [False] * 128, [True] * 64


def all_hit_again(cache, names):
    wait_until(lambda: cache.lookup(names) == len(names))
    assert all(get(cache, names))


def test_a_silent_lender_costs_misses_on_its_own_blocks_while_it_lasts(pool, filled, caplog):
    cache = filled(path="wire")
    regions = pool.describe()["regions"]
    with paused(pool, "far"):
        assert get(cache, FAR + NEAR) == NONE + ALL
        assert (cache.lookup(NEAR + FAR), cache.lookup(FAR[64:])) == (64, 0)
        assert put(cache, FAR + NEAR) == NONE + ALL
    all_hit_again(cache, NEAR + FAR)
    assert pool.describe()["regions"] == regions
    assert cache.counters()["failures"] == 0
    assert caplog.text.count("does not answer") == 1


@pytest.mark.parametrize("first", [get, put])
def test_a_silent_index_costs_misses_while_it_lasts(pool, filled, first):
    cache = filled(path="wire")
    with paused(pool, "near"):
        assert not any(first(cache, NEAR))
        assert (get(cache, FAR), put(cache, ["new"]), cache.lookup(FAR)) == (NONE, [False], 0)
    all_hit_again(cache, NEAR + FAR)
    assert get(cache, ["new"]) == [False]


def test_open_shards_go_on_working_on_the_direct_path(pool, filled):
    cache = filled(path="direct")
    with paused(pool, "near"), paused(pool, "far"):
        assert {each["state"] for each in lenders(cache._pool).values()} == {"silent"}
        assert all(get(cache, NEAR + FAR))
        assert put(cache, ["new"]) == get(cache, ["new"]) == [True]


@pytest.mark.parametrize("path", ["direct", "wire"])
@pytest.mark.parametrize(("lender", "within_reach"), [("near", 0), ("far", 64)])
def test_a_cache_opens_beside_a_silent_lender(pool, filled, make_cache, path, lender, within_reach):
    filled()
    with paused(pool, lender):
        cache = make_cache("12MiB", path=path)
        assert cache.lookup(NEAR + FAR) == sum(get(cache, NEAR + FAR)) == within_reach
        cache.close()
        cache = make_cache("12MiB", path=path)
    all_hit_again(cache, NEAR + FAR)


def test_a_put_goes_around_a_silent_lender(pool, filled):
    cache, new = filled(path="wire"), keys("new", 8)
    cache.lookup(NEAR[:56])
    with paused(pool, "far"):
        # The first choice is the oldest blocks, and then there are only those of NEAR.
        assert put(cache, new + keys("more", 2)) == [True] * 10
        assert all(get(cache, new))
    all_hit_again(cache, new + FAR[:120])


def test_nothing_is_evicted_for_room_that_is_only_silent(pool, make_cache):
    pool.lend("5MiB", "near")
    cache = make_cache("12MiB", path="wire")
    assert all(put(cache, NEAR))
    pool.lend("16MiB", "far")
    # Before the lender has a shard, and then with room left in one.
    for stored in FAR[:8], FAR:
        with paused(pool, "far"):
            assert put(cache, ["new"]) == [False]
            assert all(get(cache, NEAR))
        wait_until(lambda: all(put(cache, stored)))  # noqa: B023
    assert all(get(cache, NEAR + FAR))
    assert (cache.counters()["evicted"], used(pool)) == (0, {"near": 5, "far": 8})


def test_a_cache_is_made_once_its_only_lender_answers(pool, make_cache):
    pool.lend("8MiB", "only")
    with paused(pool, "only"):
        cache = make_cache("1MiB")
        assert put(cache, ["a"]) == [False]
    wait_until(lambda: put(cache, ["a"]) == [True])
    assert get(cache, ["a"]) == [True]


@pytest.mark.parametrize("lender", ["near", "far"])
@pytest.mark.parametrize("clear", [False, True])
def test_what_is_dropped_during_a_pause_stays_dropped(pool, filled, lender, clear):
    cache = filled(path="wire")
    with ThreadPoolExecutor(1) as thread:
        with paused(pool, lender):
            get(cache, FAR)
            drop = thread.submit(cache.clear) if clear else thread.submit(cache.remove, FAR)
            if lender == "far":
                drop.result()
            else:
                time.sleep(1)
                assert not drop.done()
        drop.result()
    wait_until(lambda: not cache._pool._health.silent)
    assert get(cache, FAR + NEAR) == NONE + [not clear] * 64


@pytest.mark.parametrize("clear", [False, True])
def test_a_writer_that_resumes_at_any_step_undoes_no_drop(pool, make_cache, spawn, clear):
    pool.lend("4MiB")
    cache, writer = make_cache(4 * BLOCK), spawn().make(User, 4 * BLOCK)
    # Step 0 comes before the put has reached the index at all.
    for step in itertools.count(1):
        writer.signal_at(step, signal.SIGSTOP)
        writer.start("put", ["late"])
        wait_until(lambda: is_stopped(writer.process.pid) or writer.process._pipe.poll())
        if not is_stopped(writer.process.pid):
            break
        if clear:
            cache.clear()
        else:
            cache.remove(["late"])
        time.sleep(0.05 if clear else MAX_SILENCE)
        writer.process.resume()
        assert writer.process.result() == [False]
        assert (cache.lookup(["late"]), get(cache, ["late"])) == (0, [False])
    assert step >= 6


def test_a_block_from_before_a_clear_is_no_hit_even_if_its_tag_comes_back(pool, make_cache):
    pool.lend("4MiB")
    cache = make_cache(4 * BLOCK)
    put(cache, ["a"])
    with pool.open("kv.test@index") as index:
        tables = index.read(index.size - 64, 64)
        cache.clear()
        index.write(tables, 64)
    assert (cache.lookup(["a"]), get(cache, ["a"])) == (1, [False])


def test_a_user_that_is_stopped_while_it_makes_a_shard_holds_up_no_other(pool, make_cache, spawn):
    pool.lend("16MiB")
    cache, maker = make_cache("12MiB"), spawn().make(User, "12MiB")
    assert all(maker.put(NEAR))
    maker.stop_when_reserved()
    maker.start("put", ["late"])
    wait_until(lambda: is_stopped(maker.process.pid))
    assert all(put(cache, FAR[:8]))
    maker.process.resume()
    assert maker.process.result() == [True]
    assert all(get(cache, ["late", *NEAR, *FAR[:8]]))


def test_a_handle_leaves_a_cache_that_was_deleted_while_its_lender_is_stopped(pool, filled):
    cache = filled(path="direct")
    with paused(pool, "near"), paused(pool, "far"):
        KVCache.delete(pool, "test")
        wait_until(lambda: not any(get(cache, NEAR + FAR)))


def test_a_user_whose_port_is_down_deletes_nothing(filled, monkeypatch):
    monkeypatch.setattr("softub.kv._cache.RETRY_DELAY", 0.0)
    cache = filled(path="wire")
    cache._pool.device.inject("event=port_down")
    assert get(cache, FAR) == NONE
    cache._pool.device.inject("event=port_active")
    all_hit_again(cache, NEAR + FAR)


def test_a_lender_that_is_blamed_and_answers_keeps_its_shards(pool, filled):
    cache = filled(path="wire")
    for key in pool._state().lenders:
        pool._directory.mark_lost(key)
    with KVCache(pool, "test", size="12MiB", block_bytes=BLOCK) as other:
        other._recover(other._regions, ValueError("a made-up failure"))
    assert all(get(cache, NEAR + FAR))


@pytest.mark.parametrize("path", ["direct", "wire"])
@pytest.mark.parametrize("lender", ["near", "far"])
def test_a_lender_that_only_others_have_given_up_keeps_its_shards(
    pool, filled, make_cache, path, lender
):
    cache = filled(path=path)
    (key,) = (key for key, each in pool._state().lenders.items() if each.name == lender)
    with paused(pool, lender):
        pool._directory.mark_lost(key)  # as a lender of softub 0.1 does after a few seconds
        time.sleep(1.5)
        assert get(cache, FAR) == [path == "direct"] * 128
        assert get(make_cache("12MiB", path=path), FAR) == NONE
    all_hit_again(cache, NEAR + FAR)


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
def test_a_silent_directory_is_waited_for_once_and_evicts_nothing(
    make_cache, tmp_path, monkeypatch, caplog, store
):
    with ExitStack() as stack:
        if store == "etcd":
            etcd = stack.enter_context(Etcd(tmp_path))
            monkeypatch.setenv("SOFTUB_POOL_STORE", etcd.url)
        pool = stack.enter_context(Pool())
        pool.lend("32MiB")
        cache = stack.enter_context(make_cache("16MiB"))
        assert all(put(cache, NEAR[:60]))
        with ExitStack() as silence:
            if store == "etcd":
                stop(etcd._process.pid)
                silence.callback(os.kill, etcd._process.pid, signal.SIGCONT)
            else:
                silence.enter_context(locked(pool))
            assert put(cache, NEAR + FAR) == ALL + NONE
            for _ in range(4):
                time.sleep(1)
                assert put(cache, FAR) == NONE
            assert all(get(cache, NEAR))
        assert caplog.text.count("the pool's directory does not answer") == 1
        wait_until(lambda: all(put(cache, FAR)))
        assert all(get(cache, NEAR + FAR))
        assert cache.counters()["evicted"] == 0
