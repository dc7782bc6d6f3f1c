"""What a comparison is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

MIB = 1 << 20


class BenchmarkError(Exception):
    """A figure could not be measured, or cannot be trusted."""


@dataclass(frozen=True)
class Work:
    """An operation that is repeated and timed."""

    op: Literal[
        "write",
        "read",
        "stream",
        "blocks",
        "first batch",
        "fetch-add",
        "scan",
        "update",
        "handover",
        "share",
        "idle",
        "start",
        "simulate",
        "memory",
        "all-reduce",
        "all-gather",
        "reduce-scatter",
        "all-to-all",
        "broadcast",
        "send",
        "barrier",
        "open",
        "import",
        "alloc",
        "save",
        "put",
        "hit",
        "miss",
    ]
    """A `write` completes before the next starts; a `stream` keeps many writes in flight.
    `blocks` is one batch that writes each block of `size`, in a shuffled order, and a
    `first batch` writes to each registration of a new peer.
    A `scan` loads every word, and an `update` also stores it.
    A `handover` moves a page between two writers, and `share` has two nodes read the same pages."""
    size: int = 8
    objects: int = 1
    """How many a store's batch has. `size` is of them all."""


Sampler = Callable[[Work, Path], float]
"""Takes the work and the peers' directory. Returns a cost, so lower is better: seconds per
operation, for `idle` the share of one core, for `memory` the peak in MiB, and for `share` a count
of packets. A row in percent takes a fraction."""


@dataclass(frozen=True)
class Contender:
    """One side of a comparison."""

    name: str
    forms: Mapping[str, Sampler]
    """The fair ways to run it, by name. The fastest one is reported."""
    needs_peers: bool = True


@dataclass(frozen=True)
class Unit:
    """How a cost is shown."""

    symbol: str
    convert: Callable[[float, Work], float]


MICROSECONDS = Unit("µs", lambda cost, work: cost * 1e6)
MILLISECONDS = Unit("ms", lambda cost, work: cost * 1e3)
SECONDS = Unit("s", lambda cost, work: cost)
MEBIBYTES = Unit("MiB", lambda cost, work: cost)
PACKETS = Unit("packets", lambda cost, work: cost)
GB_PER_SECOND = Unit("GB/s", lambda cost, work: work.size / cost / 1e9)
MILLIONS_PER_SECOND = Unit("M/s", lambda cost, work: 1e-6 / cost)
PERCENT = Unit("%", lambda cost, work: cost * 100)
PERCENT_OF_CORE = Unit("% of a core", lambda cost, work: cost * 100)


@dataclass(frozen=True)
class Row:
    """One line of the report."""

    name: str
    work: Work
    ours: Contender
    peer: Contender | None
    unit: Unit
    target: float | None
    """With a peer, the least ratio that meets it; without, the figure to stay under."""
    method: str
    floor: bool = False
    """Without a peer, the target is instead the figure to reach."""
