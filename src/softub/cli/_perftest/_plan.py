"""What `softub perf` is to measure, from its options."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from softub._base import MAX_DEPTH, checked_size, headers
from softub.cli._failure import BadUsage

DEFAULT_PORT = 21115
# Every sample is kept, for the percentiles.
_MAX_SAMPLES = 10_000_000
# The default iterations stop at this many bytes, or large sizes would run for hours.
_DEFAULT_VOLUME = 4 << 30


class Test(StrEnum):
    write_lat = "write_lat"
    read_lat = "read_lat"
    send_lat = "send_lat"
    atomic_lat = "atomic_lat"
    write_bw = "write_bw"
    read_bw = "read_bw"
    send_bw = "send_bw"
    atomic_bw = "atomic_bw"

    @property
    def operation(self) -> str:
        return self.partition("_")[0]

    @property
    def is_latency(self) -> bool:
        return self.endswith("_lat")

    @property
    def sizes(self) -> range:
        limits = {"atomic": range(8, 9), "send": range(1, headers.MAX_SEND + 1)}
        return limits.get(self.operation, range(1, (256 << 20) + 1))


Atomic = Literal["faa", "cas"]


@dataclass(frozen=True)
class Plan:
    test: Test
    sizes: list[int]
    iterations: int | None
    duration: float | None
    depth: int
    atomic: Atomic | None
    heap: bool

    def iterations_for(self, size: int) -> int:
        usual = 10_000 if self.test.is_latency else 50_000
        return self.iterations or min(usual, _DEFAULT_VOLUME // size)


def plan(
    test: Test,
    size: str | None,
    all_sizes: bool,
    iterations: int | None,
    duration: float | None,
    depth: int | None,
    atomic: Atomic | None,
    heap: bool,
) -> Plan:
    if iterations is not None and duration is not None:
        raise BadUsage("give --iterations or --duration, not both")
    if iterations is not None and iterations < 1:
        raise BadUsage(f"--iterations must be 1 or more, not {iterations}")
    if test.is_latency and (iterations or 0) > _MAX_SAMPLES:
        raise BadUsage(f"{test} keeps at most {_MAX_SAMPLES:,} samples; use --duration for more")
    if duration is not None and not 0 < duration < math.inf:
        raise BadUsage(f"--duration must be a positive number of seconds, not {duration:g}")
    if depth is not None and not 1 <= depth <= MAX_DEPTH:
        raise BadUsage(f"--depth must be from 1 to {MAX_DEPTH:,}, not {depth}")
    if test.is_latency and depth not in (None, 1):
        raise BadUsage(f"{test} has one request in flight; --depth is for {test.operation}_bw")
    if atomic is not None and test.operation != "atomic":
        raise BadUsage("--atomic is for atomic_lat and atomic_bw")
    return Plan(
        test=test,
        sizes=_sizes(test, size, all_sizes),
        iterations=iterations,
        duration=duration,
        depth=depth or (1 if test.is_latency else 128),
        atomic=(atomic or "faa") if test.operation == "atomic" else None,
        # Messages land in plain buffers, whatever was asked for.
        heap=heap or test.operation == "send",
    )


def _sizes(test: Test, text: str | None, all_sizes: bool) -> list[int]:
    if test.operation == "atomic":
        if all_sizes or (text is not None and size_option(text) != 8):
            raise BadUsage(f"{test} has one size, 8 bytes")
        return [8]
    usual = 2 if test.is_latency and not all_sizes else 64 << 10
    size = usual if text is None else size_option(text)
    if size not in test.sizes:
        raise BadUsage(f"--size of {test} must be from 1 to {test.sizes[-1]:,} bytes, not {size:,}")
    smaller = [1 << n for n in range(1, (size - 1).bit_length())] if all_sizes else []
    return [*smaller, size]


def size_option(text: str, option: str = "--size") -> int:
    try:
        return checked_size(option, text)
    except ValueError as error:
        raise BadUsage(str(error)) from None
