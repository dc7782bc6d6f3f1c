"""Contenders read a word under one lock, think, and write its successor."""

import time
from contextlib import contextmanager

import softub
from softub.memory import Lock

from .. import blocks, checks
from ..plan import TIMEOUTS, Deadline, Target
from ..worker import PACE

VARIANTS = {"memory": ("alloc", "register")}
DEADLINES = (TIMEOUTS[0], Deadline("lease", 0.3), Deadline("lease", 0.6))
CASES = {
    "holder": Target("contender-0", "update"),
    "waiter": Target("contender-1", "acquire", PACE),
    "Home": Target("home"),
}
WORD = Lock.SIZE


def home(worker):
    blocks.serve(worker, bytes(Lock.SIZE + 8))


def contender(worker):
    device = softub.open()

    @contextmanager
    def connect():
        with blocks.imported(worker, device) as (home, remote):
            yield home, remote, Lock(remote, lease=worker.plan.seconds("lease"))

    def turn(handle):
        home, remote, lock = handle
        with worker.call("acquire", lock=home) as results:
            held = lock.acquire()
            results.update(fence=held.fence, noticed=held.previous_died)
        try:
            with worker.call("read", lock=home) as results:
                results["head"] = head = int.from_bytes(remote.read(8, WORD), "little")
            value = worker.value()
            with worker.call("update", lock=home, fence=held.fence, parent=head, value=value):
                time.sleep(worker.rng.uniform(0, 2 * PACE))
                remote.write(value.to_bytes(8, "little"), WORD)
                held.release()
        finally:
            held.close()

    worker.repeat(turn, connect)


ROLES = {"home": home} | {f"contender-{n}": contender for n in range(3)}
check = checks.locks
