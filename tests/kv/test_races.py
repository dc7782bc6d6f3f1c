"""Readers and writers that meet, stop and die."""

import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.caches import BLOCK, User, get, keys, put
from support.processes import MAX_WAIT, is_stopped, wait_until

from softub.memory import Region


class Racer(User):
    def race(self, seed, writes):
        """Put or get until the readers have had enough hits, and lost enough races."""
        dice, deadline = random.Random(seed), time.monotonic() + MAX_WAIT / 2
        with self.pool.alloc(16, "seen", exist_ok=True) as seen:
            while time.monotonic() < deadline:
                before = self.counters()
                (self.put if writes else self.get)(keys(f"{dice.randrange(2)}-", 8))
                gains = [self.counters()[name] - before[name] for name in ("hits", "overwritten")]
                if min(seen.fetch_add(0, gains[0]), seen.fetch_add(8, gains[1])) >= 50:
                    break
        return self.counters()


@pytest.mark.slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_a_get_that_races_an_eviction_has_the_right_bytes_or_misses(pool, make_cache, spawn, path):
    pool.lend("16MiB")
    shape = ("4MiB", 512 << 10)
    racers = [spawn().make(Racer, *shape, {"path": path}) for _ in range(4)]
    for seed, racer in enumerate(racers):
        racer.start("race", seed, writes=seed < 2)
    counts = [racer.process.result() for racer in racers]

    assert sum(each["overwritten"] for each in counts) >= 50
    assert sum(each["hits"] for each in counts) >= 50
    assert sum(each["failures"] for each in counts) == 0
    cache = make_cache(*shape)
    assert put(cache, keys("after", 8)) == get(cache, keys("after", 8)) == [True] * 8


def test_an_eviction_between_finding_and_reading_is_a_miss(pool, make_cache, spawn, monkeypatch):
    pool.lend("4MiB")
    cache, other = make_cache(2 * BLOCK), spawn().make(User, 2 * BLOCK)
    put(cache, ["a", "b"])
    read_many = Region.read_many

    def evict_first(region, pieces):
        if region.name == "kv.test@0":
            other.put(["c"])
        read_many(region, pieces)

    monkeypatch.setattr(Region, "read_many", evict_first)
    assert get(cache, ["a", "b"]) == [True, False]
    assert cache.counters()["overwritten"] == 1
    assert other.get(["a", "b", "c"]) == [True, False, True]


@pytest.mark.slow
def test_a_writer_killed_at_any_step_blocks_nobody_and_leaks_nothing(pool, make_cache, spawn):
    pool.lend("4MiB")
    cache = make_cache(4 * BLOCK)
    for step in itertools.count():
        old, new, later = (keys(f"{word}{step}-", 4) for word in ("old", "new", "later"))
        put(cache, old)
        writer = spawn().make(User, 4 * BLOCK)
        writer.signal_at(step)
        try:
            writer.put(new[:2])
            break
        except AssertionError as error:
            if "died: -9" not in str(error):
                raise
        assert get(cache, old + new)[:2] == [True, True]
        assert put(cache, new[:2]) == get(cache, new[:2]) == [True] * 2
        assert put(cache, later) == get(cache, later) == [True] * 4
    assert step >= 7
    assert cache.counters()["overwritten"] == 0


def test_a_stopped_writer_that_resumes_over_another_block_causes_a_miss(pool, make_cache, spawn):
    pool.lend("4MiB")
    cache, writer = make_cache(2 * BLOCK), spawn().make(User, 2 * BLOCK)
    writer.signal_at(0, signal.SIGSTOP, only="kv.test@0")
    writer.start("put", ["late"])
    wait_until(lambda: is_stopped(writer.process.pid))
    assert put(cache, ["a", "b"]) == get(cache, ["a", "b"]) == [True, True]

    writer.process.resume()
    writer.process.result()
    assert sorted(get(cache, ["a", "b"])) == [False, True]
    assert put(cache, ["a", "b"]) == get(cache, ["a", "b"]) == [True, True]


def test_a_damaged_block_is_a_miss_and_can_be_put_again(pool, make_cache):
    pool.lend("4MiB")
    cache = make_cache(2 * BLOCK)
    put(cache, ["a", "b"])
    with pool.open("kv.test@0") as shard:
        shard.atomic("xor", BLOCK - 1, 1, width=1)
    assert get(cache, ["a", "b"]) == [False, True]
    assert put(cache, ["a"]) == [True]
    assert get(cache, ["a", "b"]) == [True, True]


class Filler(User):
    def fill(self, mine):
        def work(thread):
            for turn in range(10):
                assert all(self.put(keys(f"ours{turn}-", 8) + keys(f"{mine}{thread}.{turn}-", 8)))

        self.counters()
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(work, range(2)))
        return self.counters()


@pytest.mark.slow
def test_writers_that_start_together_lose_nothing_while_there_is_room(pool, make_cache, spawn):
    pool.lend("64MiB")
    shape = (1024 * 16384, 16384)
    fillers = {name: spawn().make(Filler, *shape) for name in "abc"}
    for name, filler in fillers.items():
        filler.start("fill", name)
    assert [filler.process.result()["evicted"] for filler in fillers.values()] == [0, 0, 0]

    owners = ["ours"] + [f"{name}{thread}." for name in fillers for thread in range(2)]
    names = [key for owner in owners for turn in range(10) for key in keys(f"{owner}{turn}-", 8)]
    cache = make_cache(*shape)
    assert all(get(cache, names))
    # Nor did those who put the same key keep a slot each.
    assert all(put(cache, keys("rest", 1024 - len(names))))
    assert all(get(cache, names))
