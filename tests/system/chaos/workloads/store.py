"""Users put and get the objects of one store, while keepers replace, remove, pin and clear them."""

import functools
import os
import random
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_64_intdigest as digest

from softub.store import Store

from .. import checks, history, objects, pools
from ..plan import TIMEOUTS, Target

# What each lender has, by the store's size. Only a fixed size leaves room to drain into.
LENT = {"all": "8MiB", "48MiB": "64MiB"}
# A clear ends what is owed to pinned objects, so not every run has any.
VARIANTS = pools.VARIANTS | {"copies": (2, 1), "size": tuple(LENT), "clears": (False, True)}
DEADLINES = TIMEOUTS
CASES = {
    "lender": Target("lender-0"),
    "user": Target("user-0", "put"),
    "reader": Target("user-1", "get"),
    "keeper": Target("keeper-0", "remove"),
}
SHARED = [f"key-{number}" for number in range(24)]
SIZES = (1, 7, 100, 4096, 16 << 10, 16 << 10, 70_001, 300_000) * 2 + ((3 << 20) + 5,)
SMALL = SIZES[:4]
TICK, PATIENT = 0.05, 60


class Client:
    """One for a process's life, since a new handle would hide an old one that never recovers."""

    def __init__(self, worker):
        self._worker, self._ticks = worker, 0
        with worker.call("open"):
            settings = {name: worker.plan.variant[name] for name in ("size", "copies")}
            self.store = Store("chaos", pools.own_pool(), **settings)
        threading.Thread(target=self._tick, daemon=True).start()

    def put(self, keys, sizes=SIZES, **options):
        """Returns the keys that it stored."""
        rng = self._worker.rng
        datas = [random.Random(self._worker.value()).randbytes(rng.choice(sizes)) for _ in keys]
        options = {"pin": False, "replace": False} | options
        facts = {"values": list(map(digest, datas)), "copies": self._worker.plan.variant["copies"]}
        with self._call("put", keys, not options["replace"], **facts, **options) as results:
            results["answers"] = [each.name for each in self.store.put_many(keys, datas, **options)]
        return [key for key, it in zip(keys, results["answers"], strict=True) if it == "STORED"]

    def get(self, keys, timeout=None):
        """Returns whether all were hits."""
        plan = self._worker.plan
        # Past a short grace, a silent lender counts as dead.
        facts = {"patient": bool(timeout) and not plan.deadline, "drains": can_drain(plan)}
        with self._call("get", keys, not timeout, **facts) as results:
            found = self.store.get_many(keys, timeout=timeout)
            results["answers"] = [None if data is None else digest(data) for data in found]
        return None not in found

    def read(self, keys):
        """A get as an engine makes it: a lookup with a lease, and then into buffers."""
        with self._call("look up", keys, True) as results:
            results["answers"] = sizes = self.store.sizes(keys, lease=True)
        outs = {key: bytearray(size) for key, size in zip(keys, sizes, strict=True) if size}
        with self._call("get", list(outs), True, patient=False) as results:
            sizes = self.store.read_many(list(outs), list(outs.values()))
            # An object may have been replaced by one that does not fit.
            results["answers"] = [
                digest(out[:size]) if size and size <= len(out) else None
                for out, size in zip(outs.values(), sizes, strict=True)
            ]

    def change(self, kind, keys):
        with self._call(kind, keys, False) as results:
            results["answers"] = getattr(self.store, kind)(keys)

    def clear(self):
        with self._worker.call("clear"):
            self.store.clear()

    @contextmanager
    def _call(self, kind, keys, quick, **facts):
        before = self._ticks
        with self._worker.call(kind, keys=keys, **facts) as results:
            yield results
            if quick:
                results["waited"] = round((self._ticks - before) * TICK, 2)

    def _tick(self):
        """Counts sleeps, which leaves pauses out, and weighs each by a thread's share of a core."""
        cores = len(os.sched_getaffinity(0))
        while True:
            time.sleep(TICK)
            runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
            self._ticks += cores / max(cores, runnable)


def can_drain(plan):
    return plan.variant["size"] != "all"


def work(worker, act):
    """Each turn ends with a get. After gentle faults, its first pinned objects must be hits."""
    pools.await_lenders(worker)
    client, first = functools.cache(lambda: Client(worker)), []

    def turn(_):
        if not first:
            keys = [f"{worker.name}-{worker.value():x}" for _ in range(6)]
            first.extend(client().put(keys, SIZES[:-1], pin=True))
        keys = worker.rng.sample(SHARED, worker.rng.randint(1, 4))
        act(client(), keys, first)
        client().get(keys)
        if worker.status.healed and worker.plan.gentle and not worker.plan.variant["clears"]:
            return client().get(first)
        return bool(first)

    worker.repeat(turn)


def user(worker):
    """Makes only calls that wait for no silent lender."""

    def act(client, keys, _):
        client.read(worker.rng.sample(SHARED, 3))
        client.put(keys)
        if worker.rng.random() < 0.2:
            client.put([f"{worker.name}-{worker.value():x}"], SMALL, pin=True)

    work(worker, act)


def keeper(worker):
    weights = {"remove": 6, "replace": 6, "pin": 1, "unpin": 2, "get": 4}
    weights["clear"] = worker.plan.variant["clears"]

    def act(client, keys, pinned):
        (kind,) = worker.rng.choices(list(weights), list(weights.values()))
        if kind == "replace":
            client.put(keys, replace=True, pin=worker.rng.random() < 0.2)
        elif kind == "get":
            client.get([*pinned, *keys], PATIENT)
        elif kind == "clear":
            client.clear()
        else:
            client.change(kind, keys)

    work(worker, act)


def lender(worker):
    pools.lender(worker, LENT[worker.plan.variant["size"]])


def audit(worker):
    """Asks for every key that was ever put."""
    audit = pools.Audit(worker, can_drain=can_drain(worker.plan))
    client = functools.cache(lambda: Client(worker))
    keys = sorted({key for op in history.read(worker.folder) for key in getattr(op, "keys", ())})

    def complaint():
        client().get(keys, PATIENT)

    audit.expect("a new process cannot read the store", complaint)


def check(ops):
    for checker in objects.hits, objects.pins, objects.waits, checks.audits:
        yield from checker(ops)


ROLES = dict.fromkeys(pools.LENDERS, lender)
ROLES |= {"keeper-0": keeper, "keeper-1": keeper, "user-0": user, "user-1": user}
