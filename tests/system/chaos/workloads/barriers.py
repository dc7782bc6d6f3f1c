"""Members meet at one barrier, round after round."""

import math
from itertools import count

import softub
from softub.memory import Barrier

from .. import blocks, checks
from ..history import FAILED
from ..plan import Target

PARTIES = 3
VARIANTS = {"memory": ("alloc", "register")}
# A member that has been lost cannot rejoin.
DEADLINES = ()
CASES = {"member": Target("member-0", "wait"), "Home": Target("home")}


def home(worker):
    blocks.serve(worker, bytes(Barrier.size_for(PARTIES)))


def member(worker):
    rank, rounds = int(worker.role[-1]), count()

    def turn(_):
        with worker.call("wait", round=next(rounds), rank=rank, value=None) as results:
            results["result"] = barrier.wait()

    with blocks.imported(worker, softub.open()) as at:
        barrier = Barrier(at.remote, parties=PARTIES, rank=rank)
        worker.repeat(turn)


ROLES = {"home": home} | {f"member-{n}": member for n in range(PARTIES)}


def check(ops):
    # Once a member has been lost, rounds rightly go on without it.
    waits = [op for op in ops if op.kind == "wait"]
    lost = min((op.round for op in waits if op.outcome == FAILED), default=math.inf)
    return checks.rounds([op for op in waits if op.round <= lost], PARTIES, lambda op, _: op.round)
