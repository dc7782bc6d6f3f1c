"""What coherence costs a window on the wire. Run alone, for profiling, it prints one cost:

python -m benchmarks.contenders.softub_coherence hosts handover 4096

That is seconds for each pass or operation, or for `share` a count of packets. The scans also run
with the first release's Python.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

from benchmarks import cores, namespace, processes, timing
from benchmarks.contenders import softub_home
from benchmarks.model import BenchmarkError, Contender, Sampler, Work

RELEASE = os.environ.get("SOFTUB_TEST_RELEASE")
SHARING_SECONDS = 1.0
_MODULE = "benchmarks.contenders.softub_coherence"
_HOME, _BORROWER = "10.0.0.1", "10.0.0.2"
_PASSES = 3
# For the acknowledgements of the first touch.
_SETTLING_SECONDS = 0.2


def contender(
    name: str, place: str, *, userfaultfd: bool = True, python: str = sys.executable, op: str = ""
) -> Contender:
    """`place` is "loopback" or "hosts". With `op`, it does that in place of the row's."""

    def sample(*options: str) -> Sampler:
        command = [python, "-m", _MODULE, *options, place]
        env = {"SOFTUB_USERFAULTFD": str(int(userfaultfd))}
        return lambda work, peers: processes.run_for_figure(
            [*command, op or work.op, work.size], env=env
        )

    return Contender(name, {"pinned": sample(), "unpinned": sample("--unpinned")}, False)


@contextmanager
def _started(
    place: str, size: int, cpu: int | None
) -> Iterator[tuple[softub_home.Home, Mapping[str, str]]]:
    """A Home, and the settings for the devices of this thread, which may move to another host."""
    if place == "loopback":
        with softub_home.start("wire", size, None, cpu) as home:
            yield home, {}
        return
    with namespace.another() as far, namespace.another() as near, softub_home.new_key() as key:
        namespace.join({far: _HOME, near: _BORROWER}, 1500)
        namespace.move_to(far)
        settings = {"SOFTUB_ADDRESS": _HOME, "SOFTUB_KEY": key}
        with softub_home.start("wire", size, None, cpu, settings) as home:
            namespace.move_to(near)
            yield home, {"address": _BORROWER, "key": key}


def _first_pass(op: str, remote: Any, source: memoryview) -> float:
    """Time `map` and one pass over a new window. `source` ends up as the segment should."""
    import numpy as np

    expected = np.frombuffer(source, np.uint64)
    total, start = expected.sum(), time.perf_counter()
    with remote.map(kind="paged") as window:
        words = np.frombuffer(window.buffer, np.uint64)
        if op == "update":
            np.add(words, 1, out=words)
            window.flush()
        elif words.sum() != total:
            raise BenchmarkError("a scan gave the wrong sum")
        cost = time.perf_counter() - start
        del words
    expected += op == "update"
    return cost


def _handover(windows: list[Any], source: memoryview) -> float:
    """One thread stores through each window in turn, so no core is spent on waiting for a turn."""
    views = [window.buffer.cast("Q") for window in windows]
    stores = 0

    def loop(count: int) -> None:
        nonlocal stores
        for _ in range(count):
            stores += 1
            views[stores % 2][0] = stores

    cost = timing.time_each(loop, timing.warm_up(loop))
    source.cast("Q")[0] = stores
    if any(view[0] != stores for view in views):
        raise BenchmarkError("a window has missed the other's store")
    return cost


def _sharing(devices: list[Any], windows: list[Any], source: memoryview) -> float:
    def scan() -> None:
        for window in windows:
            timing.verify(source, timing.checksum(window.buffer))

    def packets() -> int:
        counters = [device.counters() for device in devices]
        return sum(each["packets_sent"] + each["packets_received"] for each in counters)

    scan()
    time.sleep(_SETTLING_SECONDS)
    before, end = packets(), time.monotonic() + SHARING_SECONDS
    while time.monotonic() < end:
        scan()
    return packets() - before


def _round_trip(remote: Any) -> float:
    word = bytearray(8)

    def loop(count: int) -> None:
        for _ in range(count):
            remote.read_into(word)

    return timing.time_each(loop, timing.warm_up(loop))


def _measure(place: str, work: Work, pinned: bool) -> float:
    cpu, home_cpu = cores.pair() if pinned else (None, None)
    with _started(place, work.size, home_cpu) as (home, settings):
        cores.pin(cpu)
        import softub

        with ExitStack() as stack:
            count = 2 if work.op in ("handover", "share") else 1
            devices = [
                stack.enter_context(softub.open(path="wire", **settings)) for _ in range(count)
            ]
            remotes = [device.import_segment(home.ticket) for device in devices]
            remotes[0].write(source := timing.new_buffer(work.size))
            if work.op == "read":
                cost = _round_trip(remotes[0])
            elif work.op in ("scan", "update"):
                cost = median(_first_pass(work.op, remotes[0], source) for _ in range(_PASSES))
            else:
                windows = [stack.enter_context(remote.map()) for remote in remotes]
                if work.op == "handover":
                    cost = _handover(windows, source)
                else:
                    cost = _sharing(devices, windows, source)
        timing.verify(source, home.checksum())
        return cost


def main() -> None:
    parser = argparse.ArgumentParser(
        prog=f"python -m {_MODULE}",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("place", choices=["loopback", "hosts"])
    parser.add_argument("op", choices=["scan", "update", "handover", "share", "read"])
    parser.add_argument("size", type=int, help="bytes in the segment, a multiple of 8")
    parser.add_argument("--unpinned", action="store_true", help="let both sides use any core")
    arguments = parser.parse_args()
    print(_measure(arguments.place, Work(arguments.op, arguments.size), not arguments.unpinned))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as failure:
        sys.exit(str(failure))
