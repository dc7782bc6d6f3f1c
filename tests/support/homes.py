"""A device that lends memory, to be kept in another process with `Process.make`."""

import time
import zlib

import numpy as np
from support.processes import MAX_WAIT

import softub


def pattern(size, seed=0):
    """Bytes with no period, so that a misplaced piece never compares equal."""
    words = np.random.SFC64(seed).random_raw(-(-size // 8))
    return words.view(np.uint8)[:size].data


class Home:
    """One segment, made by `memory` ("alloc" or "register"), and one Jetty."""

    def __init__(self, memory="alloc", size=1 << 20, **settings):
        self.device = softub.open(**settings)
        if memory == "alloc":
            self.segment = self.device.alloc(size)
        else:
            # Aligned for the widest atomic, as memory from alloc is.
            block = np.zeros(size + 64, np.uint8)
            self.segment = self.device.register(block[-block.ctypes.data % 64 :][:size])
        self.buffer = self.segment.buffer
        self.jetty = self.device.create_jetty()

    def address(self):
        return self.device.address

    def counters(self):
        return self.device.counters()

    def grant(self, *args, **kwargs):
        return self.segment.grant(*args, **kwargs)

    def revoke(self, ticket):
        self.segment.revoke(ticket)

    def rotate(self, ticket):
        return self.segment.rotate(ticket)

    def close(self, what="device"):
        getattr(self, what).close()

    def peek(self, nbytes=None, offset=0):
        return bytes(self.buffer[offset:][:nbytes])

    def poke(self, data, offset=0):
        self.buffer[offset : offset + len(data)] = data

    def word(self, offset=0):
        return int.from_bytes(self.peek(8, offset), "little")

    def checksum(self, nbytes=None, offset=0):
        return zlib.crc32(self.buffer[offset:][:nbytes])

    def jetty_ticket(self):
        return self.jetty.grant()

    def post_recvs(self, *sizes, after=0):
        time.sleep(after)
        for size in sizes:
            out = bytearray(size)
            self.jetty.post_recv(out, wr_id=out)

    def received(self, count=1):
        """The bytes, or the error, and the immediate of each of the next receives."""
        done = self.jetty.wait(count, MAX_WAIT)
        return [(bytes(c.wr_id[: c.nbytes]) if c.ok else c.error, c.immediate) for c in done]
