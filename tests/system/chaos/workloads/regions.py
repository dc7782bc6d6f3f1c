"""Users make, write and delete regions of one copy, and open and read each other's."""

from softub.memory import LeaseExpired

from .. import blocks, pools
from ..plan import TIMEOUTS, Target
from ..pools import BLOCK, MIB, VARIANTS, Blocks, audit, check, own_pool

__all__ = ["CASES", "DEADLINES", "ROLES", "VARIANTS", "audit", "check"]

DEADLINES = TIMEOUTS
CASES = {
    "lender": Target("lender-0"),
    "maker": Target("user-0", "make"),
    "user": Target("user-1"),
}
USERS = ("user-0", "user-1")
BLOCKS = 2
# How many regions a user keeps, and how many of its latest names it tells.
KEPT, TOLD = 3, 6


def user(worker):
    pools.await_lenders(worker)
    rng, mine, told = worker.rng, [], []

    def renew():
        # The first stays for the audit, so that it meets every fault.
        if len(mine) == KEPT:
            with mine.pop(1) as old, worker.call("delete", region=old.name):
                own_pool().delete(old.name)
        mine.append(Blocks.make(worker, 2 * MIB, 1, BLOCKS))
        told.append(mine[-1].name)
        worker.publish(worker.role, told[-TOLD:])

    def write():
        rng.choice(mine).write(rng.randrange(BLOCKS))

    def visit():
        name = rng.choice(worker.lookup(rng.choice(USERS)))
        # Its owner may delete it meanwhile.
        with worker.expecting(LeaseExpired):
            if opened := Blocks.open(worker, name, BLOCKS):
                with opened:
                    opened.read(rng.randrange(BLOCKS))

    def borrow():
        """One with no name, which its lease frees if this process dies."""
        with worker.call("borrow") as results, own_pool().alloc(MIB) as region:
            results["dirty"] = any(region.read(BLOCK))
            region.write(blocks.filled(worker.value(), BLOCK))

    def turn(_):
        for action in rng.sample([renew, write, visit, borrow], 4) if mine else [renew]:
            action()

    worker.repeat(turn)


ROLES = pools.LENDERS | dict.fromkeys(USERS, user)
