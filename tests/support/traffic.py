"""Steady streams of writes on a fabric in virtual time, and what they achieve."""

import dataclasses
import random
import statistics

CHUNK = 1 << 20


def pattern(size, seed=0):
    return random.Random(seed).randbytes(size)


def port(fabric, node, toward):
    return next(each for each in fabric.counters(node)["ports"] if each["to"] == toward)


def jain(shares):
    return sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares))


class Stream:
    """`count` writes of one chunk, all posted at once."""

    def __init__(self, user, home, count, size=CHUNK, **jetty):
        self.user = user
        self.data = pattern(size, user.eid)
        self.segment = home.alloc(size)
        self.remote = user.import_segment(self.segment.grant())
        self.jetty = user.create_jetty(**jetty)
        self.count = count

    def start(self):
        for _ in range(self.count):
            self.jetty.post_write(self.remote, self.data)
        return self

    @property
    def sent(self):
        return self.user.counters()["bytes_sent"]

    def finish(self):
        assert [done.error for done in self.jetty.wait(self.count, 1)] == [None] * self.count
        assert self.segment.buffer == self.data


@dataclasses.dataclass
class Measured:
    # In bits per second: each stream's payload, and everything on the watched port.
    rates: list
    carried: float
    mean_queue: float


def measure(fabric, streams, node, toward, *, warm_up, span, samples=200):
    """Start the streams, and watch one port while they all run."""
    for stream in streams:
        stream.start()
    fabric.sleep(warm_up)
    before = [stream.sent for stream in streams]
    carried = port(fabric, node, toward)["bytes_sent"]
    queues = []
    for _ in range(samples):
        fabric.sleep(span / samples)
        queues.append(port(fabric, node, toward)["queued_bytes"])
    return Measured(
        [8 * (stream.sent - first) / span for stream, first in zip(streams, before, strict=True)],
        8 * (port(fabric, node, toward)["bytes_sent"] - carried) / span,
        statistics.mean(queues),
    )
