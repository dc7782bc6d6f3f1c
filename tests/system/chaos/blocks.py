"""Blocks of words that tell which write they came from, and Homes that hold them."""

from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

import softub

# One word; one packet; several; and more than one segment of 64 KiB.
SIZES = (8, 8, 512, 512, 6 << 10, 72 << 10)
OFFSETS = (0, *accumulate(SIZES))
TOTAL = OFFSETS[-1]
# Mixed into each word, so that one in the wrong place is no write's value.
_PLACES = np.arange(max(SIZES) // 8, dtype=np.uint64) * np.uint64(0x9E37_79B9_7F4A_7C15)
# Garbage has a run for every word, and its start is proof enough.
MAX_RUNS = 200


def filled(value, nbytes):
    return _PLACES[: nbytes // 8] ^ np.uint64(value)


def runs(data):
    """The values in a block, as (first word, end, value)."""
    words = np.frombuffer(data, np.uint64)
    values = words ^ _PLACES[: len(words)]
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(words)]
    return [(first, end, int(values[first])) for first, end in pairwise(edges[:MAX_RUNS])]


def initial():
    return b"".join(filled(0, size).tobytes() for size in SIZES)


def watch(worker, read):
    """Record each block of this process's own memory. No fault of the network hides it."""
    for block, size in enumerate(SIZES):
        with worker.call("look", block=f"{worker.name}/{block}") as results:
            results["saw"] = runs(read(OFFSETS[block], size))


class Import(NamedTuple):
    home: str
    remote: softub.RemoteSegment


def serve(worker, contents, look=lambda memory: None):
    """Be a Home, whose turn is to `look` at its memory."""
    device = softub.open(**worker.plan.variant.get("home", {}))
    if worker.plan.variant["memory"] == "alloc":
        segment = device.alloc(len(contents))
    else:
        segment = device.register(np.empty(len(contents), np.uint8))
    segment.buffer[:] = contents
    worker.publish("home", (worker.name, str(segment.grant())))
    worker.repeat(lambda _: look(segment.buffer))


@contextmanager
def imported(worker, device):
    """The memory of the latest Home."""
    home, ticket = worker.lookup("home")
    with worker.call("import") as results:
        remote = device.import_segment(ticket)
        results["path"] = remote.path
    with remote:
        yield Import(home, remote)
