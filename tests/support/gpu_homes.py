"""A Home, and a user's buffers, in each kind of host and GPU memory."""

import numpy as np
from support import gpu
from support.homes import Home
from support.processes import MAX_WAIT, wait_until

import softub

HOST_MEMORIES = ["alloc", "register"]
GPU_MEMORIES = ["gpu-alloc", "gpu-register", "gpu-unexportable"]
MEMORIES = HOST_MEMORIES + GPU_MEMORIES
# The user's memory and the Home's, wherever either is a GPU's.
PAIRINGS = [("host", memory) for memory in GPU_MEMORIES] + [("gpu", memory) for memory in MEMORIES]
# A registered range starts this far into its allocation, and ends as far before its end.
MARGIN = 4099


def buffer(kind, data):
    """A copy of `data` in "host", "gpu" or "gpu-unexportable" memory."""
    if kind == "host":
        return np.frombuffer(data, np.uint8).copy()
    return gpu.array(data, exportable=kind == "gpu")


def assert_same(found, expected):
    """pytest would take minutes to describe how two long strings of bytes differ."""
    found, expected = np.frombuffer(found, np.uint8), np.frombuffer(expected, np.uint8)
    if len(found) != len(expected):
        raise AssertionError(f"{len(found):,} bytes, not {len(expected):,}")
    if len(wrong := np.flatnonzero(found != expected)):
        raise AssertionError(f"{len(wrong):,} wrong bytes, from {wrong[0]:,} to {wrong[-1]:,}")


class GpuHome(Home):
    """A zeroed segment of one of MEMORIES, a flag in host memory, and a Jetty."""

    def __init__(self, memory, size=1 << 20, **settings):
        self.device = softub.open(**settings)
        self.jetty = self.device.create_jetty()
        self.flag = self.device.alloc(8)
        self.block = None
        if memory.endswith("alloc"):
            self.segment = self.device.alloc(size, device="cpu" if memory == "alloc" else "cuda:0")
        else:
            kind = {"register": "host", "gpu-register": "gpu"}.get(memory, memory)
            self.block = buffer(kind, bytes(size + 2 * MARGIN))
            self.segment = self.device.register(self.block[MARGIN:-MARGIN])
        self.on_gpu = memory in GPU_MEMORIES
        self.buffer = self.segment.buffer if self.block is None else self.block[MARGIN:-MARGIN]
        if not self.on_gpu:
            self.buffer = memoryview(self.buffer)

    def close(self, what="device"):
        """Memory from alloc is freed, and registered memory can still be inspected."""
        if self.block is None:
            self.buffer = None
        super().close(what)

    def discard(self):
        self.close()
        vars(self).clear()

    def peek(self, nbytes=None, offset=0):
        if not self.on_gpu:
            return super().peek(nbytes, offset)
        return gpu.read(self.buffer, nbytes, offset)

    def poke(self, data, offset=0):
        if not self.on_gpu:
            return super().poke(data, offset)
        return gpu.write(self.buffer, data, offset)

    def margins_are_blank(self):
        margins = [] if self.block is None else [self.block[:MARGIN], self.block[-MARGIN:]]
        return not any(any(margin.tobytes()) for margin in margins)

    def flag_ticket(self):
        return self.flag.grant()

    def peek_at_flag(self):
        """The segment's bytes, as soon as the flag is set."""
        wait_until(lambda: any(self.flag.buffer))
        return self.peek()

    def peek_at_receive(self):
        """The immediate, and the segment's bytes as soon as it has come."""
        self.jetty.post_recv(bytearray(8))
        (done,) = self.jetty.wait(1, MAX_WAIT)
        return done.immediate, self.peek()

    def post_recvs_in(self, kind, *sizes):
        for size in sizes:
            out = buffer(kind, bytes(size))
            self.jetty.post_recv(out, wr_id=out)

    def received(self, count=1):
        """Each receive's bytes, read as soon as it completes, or its error; and its immediate."""
        results = []
        for _ in range(count):
            (done,) = self.jetty.wait(1, MAX_WAIT)
            found = done.wr_id[: done.nbytes].tobytes() if done.ok else done.error
            results.append((found, done.immediate, done))
        # Only now are the buffers freed, which would have waited for every stream.
        return [result[:2] for result in results]

    def outcomes(self):
        """Whether each receive that has completed succeeded."""
        return [done.ok for done in self.jetty.poll()]
