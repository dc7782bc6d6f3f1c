"""Ranks call collectives on numpy arrays, and form a new group whenever theirs ends."""

import random
import zlib
from contextlib import contextmanager
from itertools import count

import numpy as np

import softub
from softub.collectives import Group

from .. import blocks, checks
from ..plan import TIMEOUTS, Deadline, Target
from ..worker import Failed

SIZE = 3
VARIANTS = {"algorithm": (None, "ring", "halving-doubling")}
DEADLINES = (*TIMEOUTS, Deadline("group", 1))
CASES = {f"rank {rank}": Target(f"rank-{rank}", "collective") for rank in range(SIZE)}
# In one packet; in several; and through a whole schedule.
NBYTES = (24, 6 << 10, 6 << 10, 72 << 10)

# What a rank must end with, given what every rank began with.
RESULTS = {
    "all_reduce": lambda data, rank: sum(data),
    "broadcast": lambda data, rank: data[0],
    "all_gather": lambda data, rank: np.concatenate(data),
    "reduce_scatter": lambda data, rank: np.split(sum(data), SIZE)[rank],
    "all_to_all": lambda data, rank: np.concatenate([np.split(d, SIZE)[rank] for d in data]),
}


def perform(group, call, data):
    out = data
    if call == "all_reduce":
        group.all_reduce(data)
    elif call == "broadcast":
        group.broadcast(data, 0)
    else:
        out = np.zeros_like(RESULTS[call]([data] * SIZE, 0))
        getattr(group, call)(out, data)
    return out


def take_part(worker, name, perform, calls=tuple(RESULTS)):
    """Returns a function that makes this rank's next call in the group of that name."""
    agreed, steps = random.Random(f"{worker.plan.seed} {name}"), count()

    def turn():
        call, nbytes, value = agreed.choice(calls), agreed.choice(NBYTES), worker.value()
        facts = {"round": f"{name}/{next(steps)}", "call": call, "nbytes": nbytes}
        with worker.call("collective", rank=rank_of(worker), value=value, **facts) as results:
            results["result"] = zlib.crc32(perform(call, blocks.filled(value, nbytes)))

    return turn


def rank_of(worker):
    return int(worker.role[-1])


class Meeting:
    """The store of the newest group, or of a newer one if this rank has been in that."""

    def __init__(self, worker):
        self._worker = worker
        self.number = self._newest()
        if any(worker.folder.glob(f"{self.number}.{worker.role}.joined")):
            self.number += 1
        (worker.folder / f"{self.number}.{worker.role}.joined").touch()

    def set(self, key, value):
        self._worker.publish(key, value)

    def get(self, key):
        return self._worker.lookup(key, self._check)

    def _check(self):
        if self._newest() > self.number:
            raise Failed("another rank has given this group up")

    def _newest(self):
        joined = self._worker.folder.glob("*.joined")
        return max((int(path.name.split(".")[0]) for path in joined), default=0)


def rank(worker):
    device = softub.open()
    options = {"algorithm": worker.plan.variant["algorithm"]}
    if timeout := worker.plan.seconds("group"):
        options["timeout"] = timeout

    @contextmanager
    def join():
        store = Meeting(worker)
        name = f"group-{store.number}"
        with worker.call("join", name=name):
            group = Group(device, rank_of(worker), SIZE, store, name=name, **options)
        with group:
            yield take_part(worker, name, lambda call, data: perform(group, call, data))

    worker.repeat(lambda turn: turn(), join)


ROLES = {f"rank-{number}": rank for number in range(SIZE)}


def check(ops):
    def expected(op, values):
        data = [blocks.filled(value, op.nbytes) for value in values]
        return zlib.crc32(RESULTS[op.call](data, op.rank))

    return checks.rounds(ops, SIZE, expected)
