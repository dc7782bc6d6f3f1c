"""Users add to one counter, and read it."""

import softub
from softub.memory import Counter

from .. import blocks, checks
from ..plan import TIMEOUTS, Target

VARIANTS = {"memory": ("alloc", "register")}
DEADLINES = TIMEOUTS
CASES = {"user": Target("user-0", "add"), "Home": Target("home")}


def home(worker):
    blocks.serve(worker, bytes(Counter.SIZE))


def user(worker):
    device = softub.open()

    def turn(at):
        kind = worker.rng.choice(["add", "add", "read"])
        with worker.call(kind, counter=at.home) as results:
            counter = Counter(at.remote)
            results["count"] = counter.add() if kind == "add" else counter.value

    worker.repeat(turn, lambda: blocks.imported(worker, device))


ROLES = {"home": home} | {f"user-{n}": user for n in range(2)}
check = checks.counters
