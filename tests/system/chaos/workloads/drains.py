"""An operator drains one lender after another, while users write, read and add."""

import softub
from softub.memory import PoolExhausted

from .. import pools
from ..plan import TIMEOUTS, Target
from ..pools import MIB, VARIANTS, audit, check, own_pool

__all__ = ["CASES", "DEADLINES", "ROLES", "VARIANTS", "audit", "check"]

DEADLINES = TIMEOUTS
CASES = {
    "lender": Target("lender-0"),
    "writer": Target("user-0", "write"),
    "operator": Target("operator", "drain"),
}
BLOCKS = 5


def operator(worker):
    worker.lookup("striped"), worker.lookup("mirrored")

    def turn(_):
        running = [each for each in pools.lenders() if each["state"] != "lost"]
        holders = [each["name"] for each in running if each["used"]]
        if not holders or [each["state"] for each in running].count("lending") < len(pools.LENDERS):
            return False
        name = worker.rng.choice(holders)
        # A SIGTERM may have ended that lender, or taken the room that it needs.
        with (
            worker.expecting(softub.InvalidSetting, PoolExhausted),
            worker.call("drain", lender=name),
        ):
            own_pool().drain(name)
            return True
        return False

    worker.repeat(turn)


def user(worker):
    pools.await_lenders(worker)
    rng = worker.rng
    # The first has two stripes, and a block that is in both.
    regions = (
        pools.Shared(worker, "striped", 33 * MIB, 1, BLOCKS),
        pools.Shared(worker, "mirrored", 2 * MIB, 2, BLOCKS),
    )

    def use(region):
        region.write(rng.randrange(BLOCKS)) if rng.random() < 0.7 else region.add()
        region.read(rng.randrange(BLOCKS))

    def turn(_):
        for region in rng.sample(regions, 2):
            region.use(use)

    worker.repeat(turn)


ROLES = pools.LENDERS | {"operator": operator} | dict.fromkeys(("user-0", "user-1"), user)
