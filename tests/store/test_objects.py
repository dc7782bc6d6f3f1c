"""Putting and getting, with every form of buffer."""

import asyncio
import gc
import itertools
import os
import threading

import numpy as np
import pytest
from support.caches import keys
from support.objects import data_of, held, put
from support.pools import MIB
from support.processes import wait_until

import softub
from softub.store import Addresses, ObjectTooLarge, Outcome, Store, StoreNotFound

SIZES = [0, 1, 63, 64, 65, 4096, 65_537, MIB + 3]


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_objects_of_any_size_come_back_through_another_handle(spread, make_store, path):
    writer, names = spread(path=path), keys("k", len(SIZES))
    datas = [data_of(key, size) for key, size in zip(names, SIZES, strict=True)]
    assert writer.put_many(names, datas) == [Outcome.STORED] * len(SIZES)
    writer.close()

    store = make_store(path=path)
    assert store.get_many([*names, "absent"]) == [*datas, None]
    assert store.sizes(["absent", *names]) == [None, *SIZES]
    outs = [bytearray(size) for size in SIZES]
    assert store.get_many(names, outs) == store.contains_many(names) == [True] * len(SIZES)
    assert outs == datas
    assert sorted(store.keys()) == [key.encode() for key in names]
    counts = store.counters()
    assert (counts["hits"], counts["misses"], counts["bytes_read"]) == (16, 1, 2 * sum(SIZES))


def test_a_key_keeps_its_bytes_unless_it_is_replaced(store):
    assert (store.put("é", b"first"), store.put("é".encode(), b"second")) == (True, False)
    assert store.get("é") == b"first"
    assert store.put("é", b"a longer third", replace=True)
    assert store.get("é") == b"a longer third"
    assert store.remove(["é", "absent"]) == [True, False]
    assert ("é" in store, store.get("é"), store.get_into("é", bytearray(3))) == (False, None, False)


def test_a_key_that_a_batch_has_twice_is_as_if_put_in_turn(store):
    names, datas = ["a", "b", "a"], [b"1", b"2", b"3"]
    assert store.put_many(names, datas) == [Outcome.STORED, Outcome.STORED, Outcome.EXISTS]
    assert store.get_many(names) == [b"1", b"2", b"1"]
    assert store.put_many(names, datas, replace=True) == [Outcome.STORED] * 3
    assert store.get_many(names) == [b"3", b"2", b"3"]
    assert all(store.put_many(iter("cd"), iter([b"same"] * 2)))


def test_parts_rows_and_addresses_are_gathered_and_scattered(store):
    layers = np.arange(3 * 4 * 8, dtype=np.float32).reshape(3, 4, 8)
    names, whole = keys("k", 4), layers.swapaxes(0, 1)
    assert all(store.put_many(names, [list(layers[:, n]) for n in range(4)]))

    rows = np.zeros((8, 3, 8), np.float32)
    assert all(store.get_many(names, rows[:4]))
    assert all(store.get_many(names[:2], rows[4::2]))
    assert np.array_equal(rows[:4], whole)
    assert np.array_equal(rows[4::2], whole[:2])

    for convert in np.asarray, np.ndarray.tolist:
        out = np.zeros_like(layers)
        starts = out.ctypes.data + 32 * np.arange(12).reshape(3, 4).T
        assert all(store.get_many(names, Addresses(convert(starts), convert(np.full((4, 3), 32)))))
        assert np.array_equal(out, layers)
    assert all(store.put_many(["all"], Addresses([layers.ctypes.data], [layers.nbytes])))
    assert store.get("all") == layers.tobytes()


def test_ranges_are_read_as_far_as_the_object_goes(store):
    store.put("k", b"0123456789")
    outs = [bytearray(b"....") for _ in range(4)]
    assert store.read_many(["k", "k", "k", "no"], outs, [0, 8, 99, 0]) == [10, 10, 10, None]
    assert outs[:3] == [b"0123", b"89..", b"...."]


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_an_object_may_be_larger_than_any_shard(spread, path):
    store, data = spread(path=path), data_of("large", 10 * MIB)
    assert all(put(store, keys("small", 3000)))
    assert store.put("large", [data[:5], data[5:]])
    assert store.get("large") == data
    assert store.read_many(["large"], [out := bytearray(6 * MIB)], [3 * MIB]) == [10 * MIB]
    assert out == data[3 * MIB : 9 * MIB]

    # Without one of its pieces it is a miss, and can be put again.
    put(store, keys("later", 3), MIB)
    assert ("large" in store, b"large" in set(store.keys())) == (False, False)
    assert store.put("large", data[::-1])
    assert store.get("large") == data[::-1]


@pytest.mark.slow
def test_a_batch_may_have_more_keys_than_one_round_takes(pool, make_store):
    for name in "ab":
        pool.lend("32MiB", name)
    store, names = make_store("64MiB"), keys("k", 100_000)
    values = np.arange(len(names)).reshape(-1, 1)
    assert all(store.put_many(names, values))
    assert all(store.get_many(names, out := np.zeros_like(values)))
    assert np.array_equal(out, values)
    assert sorted(store.keys()) == sorted(key.encode() for key in names)


def test_asynchronous_calls_are_futures_and_come_before_a_later_clear(store):
    async def round_trip():
        assert await asyncio.wrap_future(store.put_many_async(["a"], [b"1"])) == [Outcome.STORED]
        return await asyncio.wrap_future(store.get_many_async(["a", "b"]))

    assert asyncio.run(round_trip()) == [b"1", None]
    assert store.contains_many_async(["a", "b"]).result() == [True, False]
    names = keys("k", 200)
    futures = [store.put_many_async([key], [b"old"]) for key in names]
    store.clear()
    assert all(future.result() == [Outcome.STORED] for future in futures)
    assert not any(store.contains_many(names))


def test_too_many_asynchronous_calls_are_refused(store):
    go_on = threading.Event()
    for _ in range(4):
        store._threads.submit(go_on.wait)
    try:
        futures = [store.contains_many_async(["a"]) for _ in range(4096)]
        with pytest.raises(softub.LimitReached, match="4,096"):
            store.contains_many_async(["a"])
    finally:
        go_on.set()
    assert all(future.result() == [False] for future in futures)


def test_bad_arguments_are_refused_and_lose_nothing(pool, store):
    put(store, names := keys("k", 3000))
    out = bytearray(1000)
    for error, words, call in [
        (ObjectTooLarge, "5,242,880 bytes", lambda: store.put("big", bytes(5 * MIB))),
        (ValueError, "1 to 768 bytes", lambda: store.put("", b"x")),
        (ValueError, "number 1 has 769", lambda: store.put_many(["a", "x" * 769], [b"", b""])),
        (UnicodeError, "surrogate", lambda: store.get("\udc80")),
        (TypeError, "bytes or str", lambda: store.put(7, b"x")),
        (TypeError, "bytes or str", lambda: None in store),
        (TypeError, "one key", lambda: store.remove("k1")),
        (TypeError, "one buffer", lambda: store.put_many(["a"], b"x")),
        (TypeError, "str", lambda: store.put("a", "text")),
        (TypeError, "None", lambda: store.put("a", None)),
        (TypeError, "None", lambda: store.put_many(["a"], None)),
        (TypeError, "read-only", lambda: store.get_into("k1", bytes(1000))),
        (ValueError, "1,000 bytes, and its buffer 3", lambda: store.get_into("k1", bytearray(3))),
        (ValueError, "2 keys and 1 buffers", lambda: store.put_many(["a", "b"], [b"x"])),
        (ValueError, "more buffers", lambda: store.put_many(["a"], itertools.repeat(b"x"))),
        (ValueError, "overlap", lambda: store.get_many(["k1", "k2"], [out, out])),
        (ValueError, "overlap", lambda: store.put_many(["a", "b"], iter([out, out]))),
        (ValueError, "offset", lambda: store.read_many(["k1"], [out], [-1])),
        (ValueError, "null", lambda: store.put_many(["a"], Addresses([0], [8]))),
        (ValueError, "negative", lambda: store.put_many(["a"], Addresses([8], [-1]))),
        (ValueError, "a size for each", lambda: store.put_many(["a"], Addresses([[8, 9]], [1]))),
        (TypeError, "integers", lambda: Addresses(np.ones(1), np.ones(1))),
        (ValueError, "copies", lambda: store.put("a", b"x", copies=3)),
        (ValueError, "timeout", lambda: store.get("k1", timeout=-1)),
        (softub.LimitReached, "1,048,576", lambda: store.contains_many(itertools.repeat("a"))),
        (ValueError, "name", lambda: Store("org/model", pool, size=MIB)),
        (ValueError, "size", lambda: Store("other", pool, size="lots")),
        (TypeError, "Pool", lambda: Store(pool, "test")),
        (StoreNotFound, "does not have", lambda: Store("other", pool)),
        (softub.InvalidSetting, "size=4194304", lambda: Store("test", pool, size="8MiB")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert store.put_many(["big", "a"], [bytes(5 * MIB), b""]) == [
        Outcome.TOO_LARGE,
        Outcome.STORED,
    ]
    assert held(store, names) == names
    assert (store.put_many([], []), store.get_many([]), store.remove([])) == ([], [], [])
    assert Store.names(pool) == ["test"]


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_closed_or_inherited_handle_says_so(store):
    if not (child := os.fork()):
        try:
            store.put("a", b"x")
        except softub.Closed:
            store.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert store.put("a", b"x")
    store.close()
    for call in store.get, store.__contains__, lambda key: store.put(key, b""):
        with pytest.raises(softub.Closed):
            call("a")
    for call in store.clear, store.describe, lambda: store.get_many_async(["a"]):
        with pytest.raises(softub.Closed):
            call()


def test_a_handle_that_is_dropped_lets_go_of_its_regions(pool):
    pool.lend("4MiB")
    Store("test", pool, size="4MiB").put("a", b"x")
    gc.collect()
    wait_until(lambda: not pool._regions)
