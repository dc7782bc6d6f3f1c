"""An operator drains one lender after another, while users write, read and add."""

from .. import pools
from ..plan import TIMEOUTS, Target
from ..pools import MIB, VARIANTS, audit, check

__all__ = ["CASES", "DEADLINES", "ROLES", "VARIANTS", "audit", "check"]

DEADLINES = TIMEOUTS
CASES = {
    "lender": Target("lender-0"),
    "writer": Target("user-0", "write"),
    "operator": Target("operator", "drain"),
}
BLOCKS = 5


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


ROLES = pools.LENDERS | {"operator": pools.operator} | dict.fromkeys(("user-0", "user-1"), user)
