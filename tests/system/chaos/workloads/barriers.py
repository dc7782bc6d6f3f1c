"""Members meet at one barrier, round after round."""

from itertools import count

import softub
from softub.memory import Barrier

from .. import blocks, checks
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
    return checks.rounds(ops, PARTIES, lambda op, _: op.round)
