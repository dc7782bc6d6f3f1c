"""Users race to write the blocks of one region that has two copies, and read and add there."""

import os
import signal
import time

from .. import pools
from ..plan import TIMEOUTS, Target
from ..pools import MIB, VARIANTS, check, own_pool

__all__ = ["CASES", "DEADLINES", "ROLES", "VARIANTS", "audit", "check"]

DEADLINES = TIMEOUTS
CASES = {
    "lender": Target("lender-0"),
    "another lender": Target("lender-1"),
    "writer": Target("user-0", "write"),
}
# All write the same block at each tick. It is then left alone for so long that, if its copies
# differ, the audit finds them so. Block 0 is written at any time.
TICK, RACED = 0.1, 95


def user(worker):
    pools.await_lenders(worker)
    rng, shared = worker.rng, pools.Shared(worker, "region", 2 * MIB, 2, 1 + RACED)

    def turn(region):
        tick = int(time.monotonic() / TICK) + 1
        if not worker.status.hurry:
            time.sleep(max(0, tick * TICK - time.monotonic()))
        # One that only reads goes on while the writers wait for a lender.
        if worker.role != "reader":
            region.write(1 + tick % RACED)
            region.write(0) if rng.random() < 0.5 else region.add()
        region.read(0)
        region.read(1 + (tick - rng.randrange(10)) % RACED)

    worker.repeat(lambda _: shared.use(turn))


def audit(worker):
    """Reads each copy, by killing the lender of the other once the region has two again."""
    audit = pools.Audit(worker)
    audit.read_regions()
    owed = {made.region for made in audit.owed}

    def listed():
        return [each for each in own_pool().describe()["regions"] if each["name"] in owed]

    def degraded():
        running = {each["name"] for each in pools.lenders() if each["state"] == "lending"}
        return [it for it in listed() if it["state"] != "ready" or it["lenders"].keys() - running]

    for number in range(2):
        if not (audit.expect("a lost copy was not made again", degraded) and listed()):
            break
        if number == 0:
            holders = list(listed()[0]["lenders"])
            worker.rng.shuffle(holders)
        pids = {each["name"]: each["pid"] for each in pools.lenders()}
        with worker.call("kill", lender=holders[number]):
            os.kill(pids[holders[number]], signal.SIGKILL)
        audit.read_regions()
    audit.empty_the_pool()


ROLES = pools.LENDERS | dict.fromkeys(("user-0", "reader", "user-1"), user)
