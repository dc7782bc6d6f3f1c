"""The allocator, the order of eviction, pins and leases."""

import random
import time

import pytest
from support.caches import keys
from support.objects import by_lender, data_of, held, put
from support.pools import MIB

from softub.store import Outcome, StoreFull

# Four of these fill the store.
QUARTER = 1_000_000


def test_what_was_used_longest_ago_goes_first(store):
    for key in "abcd":
        put(store, [key], QUARTER)
    assert "a" in store
    store.get("b")
    put(store, ["c"], QUARTER)
    list(store.keys())
    put(store, ["e"], QUARTER)
    assert sorted(store.keys()) == [b"a", b"b", b"c", b"e"]
    put(store, ["f"], 2 * QUARTER)
    assert sorted(store.keys()) == [b"c", b"e", b"f"]
    assert store.counters()["evicted"] == by_lender(store, "evicted")["only"] == 3


def test_a_full_store_refuses_and_loses_nothing(store):
    assert all(put(store, ["a", "b"], QUARTER, pin=True))
    assert all(put(store, ["c", "d"], QUARTER))
    assert store.pin(["c", "absent"]) == [True, False]
    with pytest.raises(StoreFull, match="pinned"):
        store.put("large", bytes(2 * QUARTER))
    with pytest.raises(StoreFull):
        store.put("a", bytes(2 * QUARTER), replace=True)
    assert held(store, [*"abcd"], QUARTER) == [*"abcd"]

    assert put(store, ["e", "f"], QUARTER) == [Outcome.STORED, Outcome.FULL]
    assert store.unpin(["a"]) == [True]
    assert all(put(store, ["f", "g"], QUARTER))
    assert held(store, [*"abcdefg"], QUARTER) == [*"bcfg"]


def test_a_pin_is_set_on_a_key_that_was_there_and_outlasts_a_replacement(store):
    store.put("a", b"old")
    assert not store.put("a", b"ignored", pin=True)
    store.put("a", b"new", replace=True)
    for key in "bcdefg":
        put(store, [key], QUARTER + 39_000)
    assert store.get("a") == b"new"
    store.clear()
    assert (store.get("a"), by_lender(store, "pinned"), by_lender(store, "used")) == (
        None,
        {"only": 0},
        {"only": 0},
    )


def test_a_lease_lasts_until_each_lookup_has_had_its_get(store):
    put(store, [*"abcd"], QUARTER)
    for _ in range(2):
        assert store.contains_many(["d", "absent"], lease=True) == [True, False]
    for turn in range(2):
        assert put(store, keys(f"{turn}-", 4), QUARTER).count(Outcome.FULL) == 1
        assert held(store, ["d"], QUARTER) == ["d"]
    assert all(put(store, keys("last", 4), QUARTER))
    assert "d" not in store


@pytest.mark.slow
def test_a_lease_ends_by_itself(store):
    put(store, [*"abcd"], QUARTER)
    store.contains_many([*"abcd"], lease=True)
    assert put(store, ["e"], QUARTER) == [Outcome.FULL]
    time.sleep(10.1)
    assert put(store, ["e"], QUARTER) == [Outcome.STORED]


@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_large_object_takes_the_gaps_between_pinned_ones(pool, make_store, path):
    pool.lend("4MiB")
    store, names = make_store("4MiB", path=path), keys("k", 500)
    assert all(put(store, names, 8000, pin=True))
    store.remove(names[::2])
    data = data_of("large", 2_000_000)
    assert store.put("large" * 150, data)
    assert store.get("large" * 150) == data
    assert held(store, names, 8000) == names[1::2]
    assert b"large" * 150 in set(store.keys())


def test_every_shard_is_filled_before_any_evicts_and_the_oldest_evicts_first(spread):
    store = spread()
    for key in keys("old", 12):
        assert all(put(store, [key], QUARTER))
    assert (by_lender(store), store.counters()["evicted"]) == (dict.fromkeys("abc", 4), 0)
    time.sleep(0.2)
    for key in keys("new", 12):
        assert all(put(store, [key], QUARTER))
    assert held(store, keys("new", 12), QUARTER) == keys("new", 12)


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_agree_with_a_model_and_leak_nothing(spread, seed):
    handles, dice = [spread(), spread(path="wire")], random.Random(seed)
    # Each key's bytes, and whether it is pinned.
    model = {}
    for turn in range(400):
        store, names = dice.choice(handles), dice.sample(keys("k", 60), dice.randint(1, 6))
        match dice.choices(["put", "get", "remove", "unpin", "clear"], [60, 30, 5, 5, 0.5])[0]:
            case "put":
                pin, replace = dice.random() < 0.1, dice.random() < 0.5
                datas = [data_of(f"{k}{turn}", int(2 ** dice.uniform(0, 22.3))) for k in names]
                outcomes = store.put_many(
                    names, datas, pin=pin, replace=replace, copies=dice.choice([1, 2])
                )
                for key, data, outcome in zip(names, datas, outcomes, strict=True):
                    was_pinned = model.get(key, (None, False))[1]
                    if outcome is Outcome.STORED:
                        assert replace or not was_pinned
                        model[key] = data, pin or was_pinned
                    elif outcome is Outcome.EXISTS:
                        model[key] = model[key][0], pin or was_pinned
                    else:
                        assert outcome is Outcome.FULL
            case "get":
                for key, got in zip(names, store.get_many(names), strict=True):
                    data, is_pinned = model.get(key, (None, False))
                    assert got == data or (got is None and not is_pinned)
            case "remove":
                store.remove(names)
                model = {key: each for key, each in model.items() if key not in names}
            case "unpin":
                store.unpin(names)
                model |= {key: (model[key][0], False) for key in names if key in model}
            case "clear":
                store.clear()
                model = {}
    assert sum(store.counters()["hits"] for store in handles) > 50
    store.remove(keys("k", 60))
    assert by_lender(store, "used") == dict.fromkeys("abc", 0)
    assert store.put("whole", bytes(11 * MIB + MIB // 2))
