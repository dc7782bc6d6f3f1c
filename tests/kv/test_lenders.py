"""Lenders that die, stop, drain, or are on another host."""

import gc
import signal
import time
from contextlib import ExitStack

import pytest
from support import keepers
from support.caches import BLOCK, FAR, NEAR, SIZE, User, get, keys, put
from support.etcd import Etcd
from support.pools import kill, lenders, paused, used
from support.processes import Process, wait_until

from softub.memory import Pool


@pytest.mark.parametrize("path", ["direct", pytest.param("wire", marks=pytest.mark.slow)])
def test_a_dead_lender_costs_its_blocks_only(pool, filled, make_cache, caplog, path):
    cache = filled(path=path, timeout=2)
    other = make_cache(SIZE, path=path, timeout=2)
    assert all(get(other, FAR))
    kill(pool, "far")
    assert get(cache, FAR[:1] + NEAR) == [False] + [True] * 64
    assert cache.counters()["failures"] == 1
    assert "lost its shard on the lender 'far'" in caplog.text
    assert other.lookup(FAR[64:]) == 0

    pool.lend("8MiB", "new")
    wait_until(lambda: used(pool)["new"])
    assert all(put(other, FAR))
    assert all(get(cache, NEAR + FAR))
    assert used(pool) == {"near": 4, "far": 0, "new": 8}


@pytest.mark.slow
def test_a_put_that_finds_its_lender_dead_goes_elsewhere(pool, filled):
    cache = filled()
    cache.lookup(NEAR)
    kill(pool, "far")
    assert all(put(cache, keys("new", 8)))
    assert get(cache, keys("new", 8) + FAR[:1]) == [True] * 8 + [False]
    assert cache.lookup(NEAR) == 56


@pytest.mark.slow
@pytest.mark.parametrize("first", ["get", "put", "open", "drain"])
def test_no_lender_matters_more_than_another(pool, filled, make_cache, first):
    cache = filled()
    kill(pool, "near")
    if first == "drain":
        pool.drain("near", force=True)
    if first == "open":
        assert make_cache(SIZE).lookup(FAR) == 128
    if first != "put":
        assert get(cache, NEAR + FAR) == [False] * 64 + [True] * 128
    assert all(put(cache, NEAR))
    assert all(get(make_cache(SIZE), NEAR))
    wait_until(lambda: used(pool)["far"] == 12)


@pytest.mark.slow
def test_a_cache_opens_after_a_death_that_nobody_has_noticed(pool, make_cache):
    pool.lend("2MiB", "old")
    with make_cache("1MiB") as cache:
        put(cache, ["a"])
    pid = lenders(pool)["old"]["pid"]
    pool.lend("4MiB", "new")
    with paused(pool, "new"):  # or it would notice
        keepers.end(pid, signal.SIGKILL)
        cache = make_cache("1MiB")
        assert pool._state().regions == {}
    wait_until(lambda: put(cache, ["a"]) == get(cache, ["a"]) == [True])


@pytest.mark.slow
def test_with_no_lender_left_nothing_raises(pool, make_cache):
    pool.lend("8MiB", "only")
    cache = make_cache("1MiB")
    put(cache, ["a"])
    kill(pool, "only")
    assert (put(cache, ["b"]), get(cache, ["a"]), cache.lookup(["a"])) == ([False], [False], 0)
    pool.lend("8MiB", "new")
    assert put(cache, ["a"]) == get(cache, ["a"]) == [True]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_lender_that_is_silent_for_the_grace_is_given_up(pool, filled, path):
    cache = filled(path=path, timeout=2)
    with paused(pool, "far"):
        assert not any(get(cache, FAR))
        cache.remove(FAR[:1])
        assert used(pool) == {"near": 4, "far": 0}
        assert all(get(cache, NEAR))
        assert cache.counters()["failures"] == 1
    wait_until(lambda: used(pool)["far"] == 8)
    assert put(cache, FAR) == get(cache, FAR) == [True] * 128


@pytest.mark.slow
def test_a_drain_loses_nothing(pool, filled):
    cache = filled()
    pool.drain("near")
    assert all(get(cache, NEAR + FAR))
    assert cache.counters()["failures"] == 0


@pytest.mark.slow
def test_without_the_directory_the_open_shards_go_on(make_cache, tmp_path, monkeypatch):
    with Etcd(tmp_path) as etcd:
        monkeypatch.setenv("SOFTUB_POOL_STORE", etcd.url)
        with Pool() as pool:
            pool.lend("4MiB")
        cache = make_cache("64MiB")
        assert all(put(cache, NEAR))
        etcd.kill()
        assert put(cache, FAR[:8]) == get(cache, FAR[:8]) == [True] * 8
        assert get(cache, NEAR) == [True] * 56 + [False] * 8
        cache.clear()
        assert not any(get(cache, NEAR))
        assert cache.counters()["failures"] == 0


@pytest.mark.slow
def test_a_user_that_outsleeps_its_lease_carries_on(pool, spawn):
    pool.lend("8MiB")
    user = spawn().make(User, "4MiB", lease=1)
    user.put(NEAR)
    user.process.stop()
    time.sleep(3)
    user.process.resume()
    assert all(user.get(NEAR))
    assert user.counters()["failures"] == 0


@pytest.mark.slow
def test_a_cache_fills_its_own_host_and_spills_to_another(hosts, spawn, tmp_path, monkeypatch):
    monkeypatch.delenv("SOFTUB_POOL_STORE")
    with Etcd(tmp_path, hosts[0]) as etcd, ExitStack() as stack:

        def join(host):
            stack.callback(host.adopt(stack.enter_context(Process())).call, keepers.end_all)
            device = {"address": host.address, "trusted": True}
            return host.adopt(spawn()).make(User, SIZE, device=device, store=etcd.url)

        def lent():
            return {e["name"]: e["used"] >> 20 for e in left.on_pool("describe")["lenders"]}

        left, right = map(join, hosts)
        left.on_pool("lend", "4MiB", "left")
        right.on_pool("lend", "64MiB", "right")
        assert all(left.put(NEAR))
        assert lent() == {"left": 4, "right": 8}
        assert [each["objects"] for each in left.shards()] == [64, 0]
        assert all(left.put(FAR))
        assert all(right.get(NEAR + FAR))
        assert all(right.put(["back"]))
        assert left.get(["back", *NEAR, *FAR]).count(False) == 1


def test_a_put_that_finds_no_room_lets_go_of_its_buffers(pool, make_cache, request, caplog):
    caplog.set_level("ERROR", "softub.kv")  # a captured warning keeps its exception
    pool.lend("4MiB")
    cache, block = make_cache(SIZE), bytearray(BLOCK)
    put(cache, NEAR)
    request.addfinalizer(gc.enable)
    gc.disable()
    assert cache.put(["new"], [block]) == [True]
    block.clear()  # which raises while it is exported
