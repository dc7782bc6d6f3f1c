import itertools
import random
import time

import numpy as np
import pytest
from support.caches import BLOCK, User, block, get, keys, put
from support.pools import MIB, listing, used

import softub
from softub.kv import KVCache
from softub.memory import PoolExhausted
from softub.store import Store


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_blocks_outlive_the_process_that_put_them(pool, make_cache, spawn, path):
    pool.lend("16MiB")
    writer = spawn().make(User, "8MiB", device={"path": path})
    names = keys("a", 100)
    assert writer.put(names) == [True] * 100
    writer.process.kill()

    cache = make_cache("8MiB", path=path)
    assert cache.lookup([*names[:70], "absent", *names[70:]]) == 70
    assert get(cache, ["absent", *names, names[0]]) == [False] + [True] * 101
    assert (cache.counters()["hits"], cache.counters()["misses"]) == (101, 1)
    assert make_cache("1MiB", name="other").lookup(names) == 0


def test_blocks_are_gathered_and_scattered_and_never_replaced(pool, make_cache):
    pool.lend("4MiB")
    cache = make_cache("1KiB", 96)
    layers = np.arange(3 * 4 * 8, dtype=np.float32).reshape(3, 4, 8)
    names = [b"a", b"b", "é", b"a"]
    assert cache.put(names, [list(layers[:, n]) for n in range(4)]) == [True] * 4
    assert cache.put([b"b"], [bytes(96)]) == [True]
    assert cache.counters()["stored"] == 3

    whole, parts = np.zeros((3, 3, 8), np.float32), (bytearray(5), bytearray(0), bytearray(91))
    assert cache.get(["a", "b", "é".encode()], whole) == [True] * 3
    assert np.array_equal(whole, layers.swapaxes(0, 1)[:3])
    assert cache.get(["b"], [parts]) == [True]
    assert b"".join(parts) == whole[1].tobytes()
    assert (cache.put([], []), cache.get([], []), cache.lookup([])) == ([], [], 0)


@pytest.mark.parametrize(("put_parts", "get_parts"), [(2, 50), (50, 2)])
def test_a_block_may_be_read_in_other_parts_than_it_was_put(pool, make_cache, put_parts, get_parts):
    pool.lend("16MiB")
    cache, names = make_cache("8MiB", 200_000), keys("a", 30)
    data = np.array([block(key, 200_000) for key in names])
    # Room with gaps.
    put(cache, keys("b", 10))
    cache.remove(keys("b", 10)[::3])
    assert all(cache.put(names, [np.split(row, put_parts) for row in data]))
    out = np.zeros_like(data[::-2])
    assert all(cache.get(names[::-2], [np.split(row, get_parts) for row in out]))
    assert np.array_equal(out, data[::-2])
    assert sum(get(cache, keys("b", 10))) == 6


def test_a_prompt_is_evicted_from_its_end(pool, make_cache):
    pool.lend("4MiB")
    cache, prompt = make_cache(16 * BLOCK), keys("prompt", 20)
    assert put(cache, prompt) == [True] * 16 + [False] * 4
    for count in range(1, 5):
        assert all(put(cache, keys(f"other{count}-", 3)))
        assert cache.counters()["evicted"] == 3 * count
    assert cache.lookup(prompt) == 4
    assert get(cache, prompt) == [True] * 4 + [False] * 16


@pytest.mark.parametrize(("capacity", "longest", "calls"), [(24, 8, 400), (3000, 400, 80)])
def test_two_handles_behave_as_one_lru_list(pool, make_cache, capacity, longest, calls):
    pool.lend("4MiB")
    handles = [make_cache(8 * capacity, 8) for _ in range(2)]
    dice, model = random.Random(1), {}

    def use(names):
        for key in reversed(names):
            model[key] = model.pop(key, None)

    for _ in range(calls):
        cache, names = (
            dice.choice(handles),
            keys(f"{dice.randrange(30)}-", dice.randint(1, longest)),
        )
        held = [key for key in names if key in model]
        match dice.choice(["put", "put", "get", "lookup"]):
            case "put":
                assert all(put(cache, names))
                use(names)
                for key in list(model)[:-capacity]:
                    del model[key]
            case "get":
                assert get(cache, names) == [key in model for key in names]
                use(held)
            case "lookup":
                assert cache.lookup(names) == len(held)
                use(held)
    assert all(get(handles[0], list(model)))
    assert sum(cache.counters()["evicted"] for cache in handles) > capacity / 2


def test_removed_blocks_make_room(pool, make_cache):
    pool.lend("4MiB")
    cache = make_cache(4 * BLOCK)
    put(cache, ["a", "b", "c", "d"])
    cache.remove(["a", "absent"])
    put(cache, ["e"])
    assert get(cache, ["a", "b", "c", "d", "e"]) == [False, True, True, True, True]
    cache.clear()
    assert get(cache, ["b", "c", "d", "e"]) == [False] * 4
    assert all(put(cache, ["b", "f", "g", "h"]))
    assert cache.counters()["evicted"] == 0


def test_it_takes_up_new_lenders_and_evicts_until_it_has_its_size(pool, make_cache):
    pool.lend("8MiB", "first")
    cache = make_cache("64MiB")
    assert used(pool) == {"first": 8}
    assert all(put(cache, keys("a", 128)))
    pool.lend("8MiB", "second")
    time.sleep(0.1)  # for which a put may overlook it
    assert all(put(cache, keys("b", 128)))
    assert used(pool) == {"first": 8, "second": 8}
    assert all(get(cache, keys("b", 128)))
    time.sleep(0.1)
    assert all(get(cache, keys("a", 128)))

    assert all(put(cache, keys("c", 128)))
    assert (cache.lookup(keys("a", 128)), cache.lookup(keys("b", 128))) == (128, 0)

    KVCache.delete(pool, "test")
    assert used(pool) == {"first": 0, "second": 0}
    assert get(cache, ["a0"]) == [False]
    assert pool.describe()["regions"] == []
    assert put(cache, ["a0"]) == get(cache, ["a0"]) == [True]


@pytest.mark.parametrize("lenders", [1, 3])
@pytest.mark.parametrize("block_bytes", [1000, BLOCK, 5 * MIB + 1])
def test_it_holds_exactly_its_capacity(pool, make_cache, lenders, block_bytes):
    for number in range(lenders):
        pool.lend("64MiB", f"lender{number}")
    cache = make_cache("32MiB", block_bytes)
    blocks = [bytes(block_bytes)] * (cache.capacity + 1)
    assert cache.put(keys("a", len(blocks)), blocks) == [True] * cache.capacity + [False]


def test_a_cache_with_no_room_is_refused_and_leaves_nothing(pool, make_cache):
    pool.lend("2MiB")
    with pytest.raises(PoolExhausted, match="lend more"):
        make_cache("64MiB")
    assert pool.describe()["regions"] == []


def test_another_shape_is_refused_and_changes_nothing(pool, make_cache):
    pool.lend("8MiB")
    cache = make_cache("1MiB")
    put(cache, ["a"])
    regions = pool.describe()["regions"]
    for size, block_bytes in (("2MiB", BLOCK), ("2MiB", 2 * BLOCK), (MIB + 1, BLOCK)):
        with pytest.raises(softub.InvalidSetting, match=f"block_bytes={BLOCK} and size={MIB}"):
            make_cache(size, block_bytes)
    with pytest.raises(softub.InvalidSetting, match="block_bytes"):
        Store("test", pool, size=MIB)
    with Store("test", pool) as store, pytest.raises(softub.InvalidSetting, match="KV cache"):
        store.put("b", b"short")
    assert pool.describe()["regions"] == regions
    assert get(cache, ["a", "b"]) == [True, False]


def test_bad_arguments_are_refused_and_lose_nothing(pool, make_cache):
    pool.lend("4MiB")
    cache = make_cache(2 * BLOCK)
    put(cache, ["a", "b"])
    good, transposed = block("c"), np.zeros((2, BLOCK // 2), "u1").T
    for error, words, call in [
        (ValueError, "block 1 has 3 bytes", lambda: cache.put(["c", "d"], [good, b"abc"])),
        (ValueError, "2 keys and 1 buffers", lambda: cache.put(["c", "d"], [good])),
        (ValueError, "more buffers", lambda: cache.put(["c"], itertools.repeat(good))),
        (softub.LimitReached, "1,048,576 keys", lambda: cache.lookup(itertools.repeat("a"))),
        (TypeError, "one key", lambda: cache.lookup("a")),
        (TypeError, "one buffer", lambda: cache.put(["c"], good)),
        (TypeError, "bytes or str", lambda: cache.put([7], [good])),
        (TypeError, "read-only", lambda: cache.get(["a"], [bytes(BLOCK)])),
        (ValueError, "contiguous", lambda: cache.put(["c"], [np.zeros(2 * BLOCK, "u1")[::2]])),
        (ValueError, "C order", lambda: cache.put(["c"], [transposed])),
        (ValueError, "C order", lambda: cache.get(["a"], [transposed])),
        (ValueError, "overlap", lambda: cache.get(["a", "b"], [bytearray(BLOCK)] * 2)),
        (ValueError, "overlap", lambda: cache.put(["c", "d"], iter([bytearray(BLOCK)] * 2))),
        (ValueError, "no room for a block", lambda: KVCache(pool, "x", size=1, block_bytes=2)),
        (ValueError, "at most", lambda: KVCache(pool, "x", size="1GiB", block_bytes=8)),
        (ValueError, "size", lambda: KVCache(pool, "x", size="lots", block_bytes=8)),
        (ValueError, "name", lambda: KVCache(pool, "org/model", size=8, block_bytes=8)),
        (TypeError, "Pool", lambda: KVCache("default", "x", size=8, block_bytes=8)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert get(cache, ["a", "b", "c"]) == [True, True, False]
    assert listing(pool, "st.x@1") is None

    other = KVCache(pool, "test", size=2 * BLOCK, block_bytes=BLOCK)
    pool.close()
    cache.close()
    for closed in (cache, other, other):
        with pytest.raises(softub.Closed):
            closed.lookup(["a"])
