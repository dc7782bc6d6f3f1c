"""Transfer engines write and read the blocks of one target, over one rail or two."""

import os
from contextlib import nullcontext

import numpy as np

from softub.transfer import TransferEngine

from .. import blocks, checks
from ..blocks import OFFSETS, SIZES, TOTAL
from ..network import address
from ..plan import TIMEOUTS, Deadline, Target
from ..worker import Failed

VARIANTS = {"rails": (1, 2), "memory": ("registered", "managed"), "slice": (None, 4096)}
DEADLINES = (*TIMEOUTS, Deadline("MC_TRANSFER_TIMEOUT", 5))
CASES = {"target": Target("target"), "initiator": Target("initiator-0", "write")}


def start(worker):
    """Returns an engine and its name."""
    variant = worker.plan.variant
    if variant["slice"]:
        os.environ["MC_SLICE_SIZE"] = str(variant["slice"])
    if os.environ.pop("SOFTUB_ADDRESS", None):
        rails = [address(worker.host, rail) for rail in range(variant["rails"])]
    else:
        rails = ["127.0.0.1"] * variant["rails"]
    engine = TransferEngine()
    assert engine.initialize(rails[0], "P2PHANDSHAKE", "ub", ",".join(rails)) == 0
    return engine, f"{rails[0]}:{engine.get_rpc_port()}"


def target(worker):
    engine, name = start(worker)
    if worker.plan.variant["memory"] == "managed":
        base = engine.allocate_managed_buffer(TOTAL)
    else:
        memory = np.empty(TOTAL, np.uint8)
        base = memory.ctypes.data
        assert engine.register_memory(base, TOTAL) == 0
    assert engine.write_bytes_to_buffer(base, blocks.initial(), TOTAL) == 0
    worker.publish("target", (worker.name, name, base))

    def read(offset, size):
        return engine.read_bytes_from_buffer(base + offset, size)

    worker.repeat(lambda _: blocks.watch(worker, read))


def initiator(worker):
    engine, _ = start(worker)
    local = np.empty(max(SIZES) // 8, np.uint64)
    here = local.ctypes.data
    assert engine.register_memory(here, local.nbytes) == 0

    def write_async(name, *piece):
        batch = engine.batch_transfer_async_write(name, *([each] for each in piece))
        return engine.get_batch_transfer_status([batch]) if batch else -1

    def turn(target):
        owner, name, base = target
        block = worker.rng.randrange(len(SIZES))
        size, there, words = SIZES[block], base + OFFSETS[block], local[: SIZES[block] // 8]
        if worker.rng.random() < 0.75:
            value = worker.value()
            words[:] = blocks.filled(value, size)
            write = worker.rng.choice([engine.transfer_sync_write, write_async])
            with worker.call("write", block=f"{owner}/{block}", value=value):
                succeed(write(name, here, there, size))
        else:
            words[:] = worker.value()
            with worker.call("read", block=f"{owner}/{block}") as results:
                succeed(engine.transfer_sync_read(name, here, there, size))
                results["saw"] = blocks.runs(words)

    worker.repeat(turn, lambda: nullcontext(worker.lookup("target")))


def succeed(code):
    if code != 0:
        raise Failed(f"it returned {code}")


ROLES = {"target": target} | {f"initiator-{n}": initiator for n in range(3)}
check = checks.registers
