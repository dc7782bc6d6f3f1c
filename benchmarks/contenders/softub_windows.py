"""Loads and stores on windows. Run alone, for profiling, it prints one figure:

python -m benchmarks.contenders.softub_windows wire scan 268435456
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from benchmarks import cores, processes, timing
from benchmarks.contenders import softub_home
from benchmarks.model import GB_PER_SECOND, BenchmarkError, Contender, Sampler, Work

_MODULE = "benchmarks.contenders.softub_windows"
_KINDS = {"direct": "shared", "wire": "paged"}


def _contender(name: str, way: str) -> Contender:
    def sample(*options: str) -> Sampler:
        command = [sys.executable, "-m", _MODULE, way, "--raw", *options]
        return lambda work, peers: processes.run_for_figure([*command, work.op, str(work.size)])

    forms = {"pinned": sample()}
    if way in ("wire", "read_into"):
        # A paged window has a thread of its own, which can use the time that the Home leaves.
        forms["unpinned"] = sample("--unpinned")
    return Contender(name, forms, needs_peers=False)


DIRECT = _contender("softub", "direct")
WIRE = _contender("softub", "wire")
LOCAL = _contender("local memory", "local")
READ_INTO = _contender("softub's read_into", "read_into")


def _cost(once: Callable[[], object]) -> float:
    def loop(count: int) -> None:
        for _ in range(count):
            once()

    return timing.time_each(loop, timing.warm_up(loop))


def _compute(op: str, memory: memoryview, source: memoryview, window: Any) -> float:
    """Time passes over `memory`, which starts as a copy of `source`. Both end up the same."""
    import numpy as np

    words, expected = np.frombuffer(memory, np.uint64), np.frombuffer(source, np.uint64)
    total, passes = expected.sum(), 0

    def scan() -> None:
        if window:
            window.invalidate()
        if words.sum() != total:
            raise BenchmarkError("a scan gave the wrong sum")

    def update() -> None:
        nonlocal passes
        np.add(words, 1, out=words)
        passes += 1
        if window:
            window.flush()

    cost = _cost(scan if op == "scan" else update)
    expected += passes
    return cost


def _measure(way: str, work: Work, pinned: bool) -> float:
    cpu, home_cpu = cores.pair() if pinned else (None, None)
    path = "direct" if way in ("direct", "local") else "wire"
    with softub_home.start(path, work.size, None, home_cpu) as home:
        cores.pin(cpu)
        import softub

        with softub.open(path=path) as device:
            remote, source = device.import_segment(home.ticket), timing.new_buffer(work.size)
            remote.write(source)
            if way in _KINDS:
                with remote.map(kind=_KINDS[way]) as window:
                    cost = _compute(work.op, window.buffer, source, window)
                timing.verify(source, home.checksum())
                return cost
            local = timing.new_buffer(work.size)
            if way == "read_into":
                cost = _cost(lambda: remote.read_into(local))
            else:
                local[:] = source
                cost = _compute(work.op, local, source, None)
            timing.verify(source, timing.checksum(local))
            return cost


def main() -> None:
    parser = argparse.ArgumentParser(
        prog=f"python -m {_MODULE}",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("way", choices=[*_KINDS, "local", "read_into"])
    parser.add_argument("op", choices=["scan", "update"])
    parser.add_argument("size", type=int, help="bytes per pass, a multiple of 8")
    parser.add_argument("--unpinned", action="store_true", help="let both sides use any core")
    parser.add_argument("--raw", action="store_true", help="print bare seconds per pass")
    arguments = parser.parse_args()
    work = Work(arguments.op, arguments.size)
    cost = _measure(arguments.way, work, not arguments.unpinned)
    print(cost if arguments.raw else f"{GB_PER_SECOND.convert(cost, work):.4g} GB/s")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as failure:
        sys.exit(str(failure))
