"""Trainers save, and often start again with a new handle and the guide's restart recipe."""

import warnings
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed.checkpoint as dcp

from softub.memory import Pool
from softub.torch import Checkpoints

from .. import blocks, checks, pools
from ..plan import TIMEOUTS, Target
from ..pools import VARIANTS
from ..worker import FAILURES, Failed

__all__ = ["CASES", "DEADLINES", "ROLES", "VARIANTS", "audit", "check"]

DEADLINES = TIMEOUTS
CASES = {
    "lender": Target("lender-0"),
    "saver": Target("trainer-0", "save"),
    "loader": Target("trainer-1", "resume"),
}
NBYTES = 64 << 10

warnings.filterwarnings("ignore", "torch.distributed is disabled")


def state_of(value):
    return {"weights": torch.from_numpy(blocks.filled(value, NBYTES).view("i8"))}


@contextmanager
def unwrapped():
    try:
        yield
    except dcp.CheckpointException as failure:
        cause = failure.failures[0][0]
        # Of an error in reading the metadata, torch keeps only the text.
        raise (Failed(cause) if "metadata read failed" in str(cause) else cause) from None


def resume(worker, series, name):
    with worker.call("resume", region=name) as results, unwrapped():
        state = state_of(0)
        if series.list():
            dcp.load(state, storage_reader=series.reader())
        results["loaded"] = blocks.runs(state["weights"].numpy())


def save(worker, series, name):
    value = worker.value()
    facts = {"region": name, "value": value, "hasty": bool(worker.plan.deadline)}
    with worker.call("save", **facts), unwrapped():
        dcp.save(state_of(value), storage_writer=series.writer(str(value)))
    with worker.call("list", **facts) as results:
        # The first release does not say.
        saves = (getattr(each, "copies", 1) for each in series.list() if each.id == str(value))
        results["copies"] = next(saves, 0)


def trainer(worker):
    pools.await_lenders(worker)
    if not worker.has_news(worker.role):
        worker.publish(worker.role, worker.name)

    job, name, series = ExitStack(), None, None

    def restart():
        nonlocal name, series
        series = None
        job.close()
        name = worker.lookup(worker.role)
        opened = job.enter_context(Checkpoints(name, job.enter_context(Pool())))
        try:
            resume(worker, opened, name)
        except FAILURES:
            # It may be lost, which the audit judges.
            if worker.status.healed:
                pools.give_up_unreported(worker)
                worker.publish(worker.role, f"{worker.value():x}")
            raise
        series = opened

    def turn(_):
        if series is None or worker.rng.random() < 0.5:
            restart()
        save(worker, series, name)

    worker.repeat(turn)


def audit(worker):
    audit = pools.Audit(worker)
    for name in (op.region for op in audit.owed):
        series = Checkpoints(name, pools.own_pool())
        audit.expect(checks.LOST, lambda series=series, name=name: resume(worker, series, name))
    audit.empty_the_pool()


def check(ops):
    yield from checks.restarts(ops)
    yield from checks.audits(ops)


ROLES = pools.LENDERS | dict.fromkeys(("trainer-0", "trainer-1"), trainer)
