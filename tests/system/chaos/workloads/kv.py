"""Users look up, put and get the blocks of one cache, which two lenders hold."""

import functools
import time
from contextlib import contextmanager
from itertools import compress

import numpy as np

from softub.kv import KVCache
from softub.memory import Pool

from .. import blocks, checks
from ..plan import TIMEOUTS, Target

VARIANTS = {}
DEADLINES = TIMEOUTS
CASES = {
    "lender": Target("first"),
    "user": Target("user-0", "put"),
}
BLOCK = 64 << 10
# The first lender has room for this many blocks, and a few more.
SHARD = 64


def open_cache(worker, pool):
    """One that evicts nothing if nothing may be lost, and otherwise one that is too small."""
    size = "32MiB" if worker.plan.gentle else "5MiB"
    with worker.call("open"):
        return KVCache(pool, "chaos", size=size, block_bytes=BLOCK)


def put(worker, cache, keys):
    """Returns the keys that the cache has."""
    values = [worker.value() for _ in keys]
    data = [blocks.filled(value, BLOCK) for value in values]
    with worker.call("put", keys=keys, values=values) as results:
        results["stored"] = list(compress(keys, cache.put(keys, data)))
        results["noticed"] = cache.counters()["failures"] > 0
    return results["stored"]


def get(worker, cache, keys):
    """Returns the keys that were hits."""
    out = np.zeros((len(keys), BLOCK // 8), np.uint64)
    with worker.call("get", keys=keys) as results:
        found = zip(keys, out, cache.get(keys, out), strict=True)
        results["hits"] = [(key, blocks.runs(block)) for key, block, hit in found if hit]
        results["noticed"] = cache.counters()["failures"] > 0
    return {key for key, _ in results["hits"]}


def lender(worker):
    """Starts a lender, which takes this role's faults, and puts blocks that nobody puts again."""
    first = worker.role == "first"
    if not first:
        worker.lookup("first")

    @contextmanager
    def lend():
        with Pool() as pool:
            with worker.call("lend"):
                pool.lend("5MiB" if first else "32MiB", worker.name)
                lenders = pool.describe()["lenders"]
                (worker.status.pid,) = (it["pid"] for it in lenders if it["name"] == worker.name)
            if worker.life == 0:
                keys = [f"{worker.role}-{number}" for number in range(SHARD if first else 8)]
                with open_cache(worker, pool) as cache:
                    worker.publish(worker.role, put(worker, cache, keys))
        yield

    worker.repeat(lambda _: None, lend)


def user(worker):
    old, stored = worker.lookup("first") + worker.lookup("second"), set()
    # One handle for all its life, since a new one would hide an old one that never recovers.
    handle = functools.cache(lambda: open_cache(worker, Pool()))

    def turn(_):
        cache = handle()
        keys = [f"key-{number}" for number in worker.rng.sample(range(SHARD), 2)]
        with worker.call("lookup", keys=keys) as results:
            results["found"] = cache.lookup(keys)
        stored.update(put(worker, cache, keys))
        # A cache may miss during a fault. Afterwards it has all that it had, unless a process died.
        if worker.plan.gentle and worker.status.healed:
            time.sleep(0.3)
            return get(worker, cache, [*old, *stored]) == {*old, *stored}
        return get(worker, cache, keys + worker.rng.sample(old, min(len(old), 1))) >= set(keys)

    worker.repeat(turn)


ROLES = {"first": lender, "second": lender, "user-0": user, "user-1": user}
check = checks.caches
