"""A transfer engine with some memory, for use here or, by `Process.make`, in another process."""

import logging
import mmap
import os
import random
from logging.handlers import BufferingHandler

from softub._core import Buffer
from softub.transfer import TransferEngine

SIZE = 1 << 20


class Peer:
    """`size` random bytes at `base` are registered, and as many again after them are not."""

    def __init__(
        self,
        size=SIZE,
        *,
        host="127.0.0.1",
        server="P2PHANDSHAKE",
        devices="",
        managed=False,
        **options,
    ):
        self.engine = TransferEngine(**options)
        assert self.engine.initialize(host, server, "rdma", devices) == 0
        self.name = f"{host}:{self.engine.get_rpc_port()}" if server == "P2PHANDSHAKE" else host
        if managed:
            self.base = self.engine.allocate_managed_buffer(size)
            self.memory = Buffer.at(self.base, size).view()
        else:
            self.memory = memoryview(mmap.mmap(-1, 2 * size))
            self.base = Buffer.borrow(self.memory, True).address
            assert self.engine.register_memory(self.base, size) == 0
        self.memory[:] = os.urandom(len(self.memory))
        self.size = size

    def where(self):
        return self.name, self.base

    def bytes(self, start=0, length=None):
        return bytes(self.memory[start : start + (self.size if length is None else length)])

    def call(self, method, *arguments):
        return getattr(self.engine, method)(*arguments)

    def write(self, where, length=None):
        """From the start of its memory to the start of another's."""
        name, base = where
        return self.engine.transfer_sync_write(name, self.base, base, length or self.size)

    def read(self, where):
        name, base = where
        return self.engine.transfer_sync_read(name, self.base, base, self.size)

    def why_not(self, where):
        """What a write logs, which must fail."""
        logger, handler = logging.getLogger("softub.transfer"), BufferingHandler(1000)
        logger.addHandler(handler)
        try:
            assert self.write(where) < 0
        finally:
            logger.removeHandler(handler)
        return handler.buffer[-1].getMessage()

    def scramble(self):
        self.memory[:] = os.urandom(len(self.memory))

    def counter(self, name):
        return [device.counters()[name] for device in self.engine.devices]

    def descriptors(self):
        return len(os.listdir("/proc/self/fd"))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.engine.close()


def assert_transfers(caller, callee):
    """A write and a read bring the right bytes, and some of them by TCP."""
    for _ in range(4):
        for source, move in ((caller, caller.write), (callee, caller.read)):
            source.scramble()
            expected = source.bytes()
            assert move(callee.where()) == 0
            assert caller.bytes() == callee.bytes() == expected
    assert all(sum(end.counter("bytes_streamed")) > 0 for end in (caller, callee))


def scattered(seed, size, count):
    """`count` local offsets, remote offsets and lengths. Some are neighbours, and none overlap."""
    chance, slot = random.Random(seed), size // count
    slots = list(range(count))
    for start in range(0, count, 16):
        slots[start : start + 8] = chance.sample(slots[start : start + 8], len(slots[start:][:8]))
    lengths = [chance.choice([slot, slot, chance.randrange(slot)]) for _ in slots]
    return [n * slot for n in range(count)], [n * slot for n in slots], lengths


def cause(caplog):
    """The one line that the last failure logged."""
    ours = [each for each in caplog.records if each.name == "softub.transfer"]
    (record,) = [each for each in ours if "still waiting" not in each.getMessage()]
    assert record.levelno == logging.ERROR
    caplog.clear()
    return record.getMessage()
