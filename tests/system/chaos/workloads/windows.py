"""Users store, load and add through pointers and by requests, while an operator drains.

Nobody heals: a region with poison is replaced. So every access that returns must fit one history.
"""

import ctypes
import os
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

import softub

from .. import blocks, checks, pools
from ..plan import TIMEOUTS, Target
from ..pools import BLOCK, MIB

DEADLINES = TIMEOUTS
# By turns, the users' SOFTUB_USERFAULTFD.
VARIANTS = pools.VARIANTS | {"pagers": ("10", "1", "0")}
CASES = {
    "lender": Target("lender-0"),
    "storer": Target("user-0", "store"),
    "operator": Target("operator", "drain"),
}
MAY_LOSE_MEMORY = True
USERS = ("user-0", "user-1", "user-2")
BLOCKS, PAGE, SEQ_CST = 5, 4096, 5


class Mapped(pools.Blocks):
    """Every access through a pointer holds the GIL."""

    @classmethod
    def open(cls, worker, name, count):
        if opened := super().open(worker, name, count):
            with ExitStack() as on_failure:
                on_failure.enter_context(opened)
                opened.probe()
                with worker.call("map"):
                    opened.window = opened.region.map()
                on_failure.pop_all()
        return opened

    def probe(self):
        """Raise if a page that is in use has poison."""
        with self._worker.call("probe"):
            self.region.read(PAGE)
            self.region.read(self.count * BLOCK + 2 * PAGE, self._first - PAGE)

    @contextmanager
    def _access(self, kind, **facts):
        with self._worker.call(kind, **facts) as results:
            yield results
            # A node that has been given up goes on with the pages that it has, until it hears.
            if self._worker.plan.deadline:
                self.window.flush()

    def _bytes(self, block):
        return self.window.buffer[self._first + block * BLOCK :][:BLOCK]

    def store(self, block):
        value = self._worker.value()
        with self._access("store", block=f"{self.name}/{block}", value=value):
            self._bytes(block)[:] = blocks.filled(value, BLOCK).view(np.uint8)

    def load(self, block):
        with self._access("load", block=f"{self.name}/{block}") as results:
            results["saw"] = blocks.runs(bytes(self._bytes(block)))

    def add_with_the_cpu(self):
        add = ctypes.PyDLL("libatomic.so.1")["__atomic_fetch_add_8"]
        add.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
        add.restype = ctypes.c_uint64
        with self._access("add", counter=self.name) as results:
            results["count"] = add(self.window.address, 1, SEQ_CST)


def user(worker):
    pagers = worker.plan.variant["pagers"]
    os.environ["SOFTUB_USERFAULTFD"] = pagers[USERS.index(worker.role) % len(pagers)]
    pools.await_lenders(worker)
    rng = worker.rng
    # It has two stripes, and a block that is in both.
    shared = pools.Shared(worker, "striped", 33 * MIB, 1, BLOCKS, Mapped)

    def use(region):
        for _ in range(3):
            rng.choice([region.store, region.store, region.write])(rng.randrange(BLOCKS))
            rng.choice([region.add_with_the_cpu, region.add_with_the_cpu, region.add])()
            rng.choice([region.load, region.load, region.read])(rng.randrange(BLOCKS))

    def turn(_):
        with worker.expecting(softub.RequestFailed):
            shared.use(use)
            return True
        shared.replace()
        return False

    worker.repeat(turn)


def audit(worker):
    def has_poison(made):
        with suppress(*pools.FAILURES):
            with worker.expecting(softub.RequestFailed):
                if opened := Mapped.open(worker, made.region, made.blocks):
                    opened.region.close()
                return False
            return True
        return False

    audit = pools.Audit(worker)
    audit.owed = [made for made in audit.owed if not has_poison(made)]
    audit.read_regions()
    audit.empty_the_pool()


def check(ops):
    yield from pools.check(ops)
    yield from checks.losses(ops)


ROLES = pools.LENDERS | {"operator": pools.operator} | dict.fromkeys(USERS, user)
