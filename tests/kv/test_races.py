"""Readers and writers that meet, stop and die."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.caches import BLOCK, User, get, keys, put
from support.processes import MAX_WAIT, is_stopped, wait_until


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


def stopped_in(user, method, key):
    user.counters()
    user.start(method, key)
    wait_until(lambda: is_stopped(user.process.pid))


@pytest.mark.unsanitized
def test_an_eviction_in_the_middle_of_a_get_is_a_miss(pool, make_cache, spawn):
    pool.lend("4MiB")
    cache, reader = make_cache(2 * BLOCK), spawn().make(User, 2 * BLOCK)
    put(cache, ["a"])
    stopped_in(reader, "get_with_a_stop", "a")
    assert put(cache, ["b", "c"]) == [True, True]
    reader.process.resume()
    assert reader.process.result() is False
    assert reader.counters()["overwritten"] == 1


@pytest.mark.unsanitized
def test_a_writer_killed_in_the_middle_blocks_nobody_and_leaks_nothing(pool, make_cache, spawn):
    pool.lend("4MiB")
    cache, writer = make_cache(2 * BLOCK), spawn().make(User, 2 * BLOCK)
    with pytest.raises(AssertionError, match="died: -9"):
        writer.put_with_a_signal("a", signal.SIGKILL)
    assert get(cache, ["a"]) == [False]
    assert put(cache, ["a"]) == get(cache, ["a"]) == [True]
    wait_until(lambda: put(cache, ["a", "b"]) == [True, True])
    assert get(cache, ["a", "b"]) == [True, True]


@pytest.mark.unsanitized
@pytest.mark.parametrize("lease", [None, pytest.param(0.5, marks=pytest.mark.slow)])
def test_the_room_of_a_stopped_writer_is_not_given_to_another(pool, make_cache, spawn, lease):
    pool.lend("4MiB")
    cache, writer = make_cache(2 * BLOCK), spawn().make(User, 2 * BLOCK, lease=lease)
    stopped_in(writer, "put_with_a_signal", "late")
    # Not even once its lease has ended, since it is still in the middle of its copy.
    time.sleep(3 if lease else 0)
    assert put(cache, ["a", "b"]) == [True, False]

    writer.process.resume()
    assert writer.process.result() == [True]
    # With its lease gone it has put again, which may have evicted the other.
    assert get(cache, ["late"] if lease else ["a", "late"]) == [True] * (1 if lease else 2)
    wait_until(lambda: put(cache, ["a", "late"]) == get(cache, ["a", "late"]) == [True, True])


@pytest.mark.unsanitized
@pytest.mark.parametrize("clear", [False, True])
def test_a_writer_that_resumes_undoes_no_drop(pool, make_cache, spawn, clear):
    pool.lend("4MiB")
    cache, writer = make_cache(BLOCK), spawn().make(User, BLOCK)
    stopped_in(writer, "put_with_a_signal", "late")
    if clear:
        cache.clear()
    else:
        cache.remove(["late"])
    writer.process.resume()
    assert writer.process.result() == [False]
    assert (cache.lookup(["late"]), get(cache, ["late"])) == (0, [False])
    assert put(cache, ["a"]) == [True]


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
