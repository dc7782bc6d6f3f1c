"""Initiators write, read, swap and add at one Home, and cancel Jetties that keep them waiting."""

import softub

from .. import blocks, checks
from ..blocks import OFFSETS, SIZES, TOTAL
from ..history import CANCELLED
from ..plan import TIMEOUTS, Target

# The Home's timeout decides how long its stamps live, and need not be its initiators'.
VARIANTS = {"memory": ("alloc", "register"), "home": ({}, {}, {"timeout": 300})}
DEADLINES = TIMEOUTS
CASES = {"Home": Target("home"), "initiator": Target("initiator-0", "write")}
# Block 0 takes only swaps, which are not atomic with a copy.
BLOCKS = range(1, len(SIZES))


def home(worker):
    def look(memory):
        blocks.watch(worker, lambda offset, size: bytes(memory[offset : offset + size]))

    blocks.serve(worker, blocks.initial() + bytes(8), look)


def initiator(worker):
    device = softub.open()
    rng = worker.rng

    def write(home, remote):
        block, value = rng.choice(BLOCKS), worker.value()
        data = blocks.filled(value, SIZES[block]).view("u1")
        offset, half = OFFSETS[block], len(data) // 16 * 8
        with worker.call("write", block=f"{home}/{block}", value=value):
            if half and rng.random() < 0.3 and hasattr(remote, "write_many"):
                remote.write_many([(offset + half, data[half:]), (offset, data[:half])])
            else:
                remote.write(data, offset)

    def read(home, remote):
        block = rng.randrange(len(SIZES))
        with worker.call("read", block=f"{home}/{block}") as results:
            results["saw"] = blocks.runs(remote.read(SIZES[block], OFFSETS[block]))

    def swap(home, remote):
        value = worker.value()
        with worker.call("swap", block=f"{home}/0", value=value) as results:
            results["saw"] = [(0, 1, remote.atomic("swap", 0, value))]

    def add(home, remote):
        with worker.call("add", counter=home) as results:
            results["count"] = remote.fetch_add(TOTAL, 1)

    def post(home, remote):
        block, value = rng.choice(BLOCKS), worker.value()
        how = rng.choice(["close", "fail", "reset"])
        with (
            device.create_jetty(depth=4) as jetty,
            worker.call("post", block=f"{home}/{block}", value=value, how=how) as results,
        ):
            jetty.post_write(remote, blocks.filled(value, SIZES[block]), OFFSETS[block])
            try:
                (done,) = jetty.wait(timeout=rng.choice([0, 0.05, 0.2]))
            except softub.Timeout:
                results["outcome"] = CANCELLED
                getattr(jetty, how)()
                if how == "fail":
                    jetty.wait(timeout=None)
            else:
                if done.error:
                    raise done.error

    calls = [write, write, write, post, post, read, read, swap, add]
    worker.repeat(lambda at: rng.choice(calls)(*at), lambda: blocks.imported(worker, device))


ROLES = {"home": home} | {f"initiator-{n}": initiator for n in range(3)}


def check(ops):
    yield from checks.registers(ops)
    yield from checks.counters(ops)
