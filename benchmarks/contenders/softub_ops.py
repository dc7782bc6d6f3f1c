"""softub's one-sided operations. Run alone, for profiling, it prints one figure:

    python -m benchmarks.contenders.softub_ops --path wire --op write --size 1048576

The process that is started is the initiator, and the Home is its child.
"""

import argparse
import contextlib
import sys
from itertools import repeat
from pathlib import Path
from typing import Any

from benchmarks import cores, processes, timing
from benchmarks.contenders import softub_fabric, softub_home
from benchmarks.model import (
    GB_PER_SECOND,
    MICROSECONDS,
    MILLIONS_PER_SECOND,
    BenchmarkError,
    Contender,
    Work,
)

_MODULE = "benchmarks.contenders.softub_ops"
_BULK = 4096
_SMALL_WINDOW = 4096
_BULK_WINDOW = 8
_WAIT_SECONDS = 20.0


def _contender(name: str, *options: str) -> Contender:
    def sample(work: Work, peers: Path) -> float:
        command = [sys.executable, "-m", _MODULE, "--op", work.op, "--size", str(work.size)]
        return processes.run_for_figure([*command, *options, "--raw"])

    return Contender(name, {"pinned": sample}, needs_peers=False)


DIRECT = _contender("softub", "--path", "direct")
WIRE = _contender("softub", "--path", "wire")
LOSSY = _contender("softub", "--path", "wire", "--faults", "loss=0.01,seed=1")
LOSSLESS = _contender("softub with no loss", "--path", "wire")
KEYED = _contender("softub", "--path", "wire", "--keyed")
KEYLESS = _contender("softub with no key", "--path", "wire")
FLAT = _contender("softub, flat wire", "--path", "wire")
SWITCHED = _contender("softub", "--path", "wire", "--fabric", softub_fabric.TOPOLOGY, "--unpinned")


class _Write:
    """Blocking writes."""

    def __init__(self, device: Any, remote: Any, size: int) -> None:
        self.remote = remote
        # UCX sends from huge pages over tcp, but from ordinary shared memory over posix.
        self.source = timing.new_buffer(size, huge_pages=remote.path == "wire")

    def loop(self, count: int) -> None:
        write, source = self.remote.write, self.source
        for _ in repeat(None, count):
            write(source, 0)

    def renew(self) -> None:
        timing.scramble(self.source)

    def expected(self) -> memoryview:
        return self.source


class _Stream(_Write):
    """Posted writes, with the window refilled when half of it has completed."""

    def __init__(self, device: Any, remote: Any, size: int) -> None:
        super().__init__(device, remote, size)
        self.window = _BULK_WINDOW if size >= _BULK else _SMALL_WINDOW
        self.jetty = device.create_jetty(depth=self.window)

    def loop(self, count: int) -> None:
        post, remote, source = self.jetty.post_write, self.remote, self.source
        in_flight = 0
        while count or in_flight:
            batch = min(count, self.window - in_flight)
            for _ in repeat(None, batch):
                post(remote, source, 0)
            count -= batch
            in_flight += batch
            done = self.jetty.wait(count=min(in_flight, self.window // 2), timeout=_WAIT_SECONDS)
            if not done:
                raise BenchmarkError(f"no write completed in {_WAIT_SECONDS:g} s")
            for completion in done:
                if not completion.ok:
                    raise BenchmarkError(f"a write failed: {completion!r}")
            in_flight -= len(done)


class _Blocks(_Write):
    """One `write_many` of every 4 KiB, in a shuffled order."""

    def __init__(self, device: Any, remote: Any, size: int) -> None:
        super().__init__(device, remote, size)
        self.pieces = [(n, self.source[n : n + timing.BLOCK]) for n in timing.shuffled_blocks(size)]

    def loop(self, count: int) -> None:
        for _ in repeat(None, count):
            self.remote.write_many(self.pieces)


class _FetchAdd:
    """Blocking additions, each of which must be applied exactly once."""

    def __init__(self, device: Any, remote: Any, size: int) -> None:
        self.remote = remote
        self.total = 0

    def loop(self, count: int) -> None:
        fetch_add, old = self.remote.fetch_add, None
        for _ in repeat(None, count):
            old = fetch_add(0, 1)
        self.total += count
        if old != self.total - 1:
            raise BenchmarkError(f"fetch_add returned {old}, not {self.total - 1}")

    def renew(self) -> None:
        """The sum already differs after every operation."""

    def expected(self) -> bytes:
        return self.total.to_bytes(8, sys.byteorder)


_OPERATIONS: dict[str, type[_Write | _FetchAdd]] = {
    "write": _Write,
    "stream": _Stream,
    "blocks": _Blocks,
    "fetch-add": _FetchAdd,
}


def _measure(
    work: Work,
    path: str,
    faults: str | None,
    seconds: float,
    pinned: bool,
    fabric: str | None,
    key: str,
) -> float:
    cpu, home_cpu = cores.pair() if pinned else (None, None)
    node, home_node = softub_fabric.ENDS if fabric else (None, "")
    place = {"SOFTUB_FABRIC": fabric or "", "SOFTUB_NODE": home_node, "SOFTUB_KEY": key}
    with softub_home.start(path, work.size, faults, home_cpu, place) as home:
        cores.pin(cpu)
        import softub

        with softub.open(path=path, faults=faults, fabric=fabric, node=node, key=key) as device:
            remote = device.import_segment(home.ticket)
            if remote.path != path:
                raise BenchmarkError(f"asked for the {path} path and got {remote.path}")
            operation = _OPERATIONS[work.op](device, remote, work.size)
            count = timing.warm_up(operation.loop, seconds)
            operation.renew()

            before = device.counters()
            cost = timing.time_each(operation.loop, count)
            after = device.counters()

            timing.verify(operation.expected(), home.checksum())
            if key and not after["key_exchanges"]:
                raise BenchmarkError("the device has a key, and made no key exchange")
            if faults and "loss=" in faults:
                for counter in ("faults_lost", "retransmits"):
                    if after[counter] == before[counter]:
                        raise BenchmarkError(f"{counter} did not rise under {faults}")
            return cost


def main() -> None:
    parser = argparse.ArgumentParser(
        prog=f"python -m {_MODULE}",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--path", choices=["direct", "wire"], required=True)
    parser.add_argument(
        "--op",
        choices=list(_OPERATIONS),
        default="write",
        help="stream is pipelined writes, and blocks one write_many",
    )
    parser.add_argument("--size", type=int, default=8, help="bytes per operation")
    parser.add_argument("--faults", help="for both devices, such as loss=0.01,seed=1")
    parser.add_argument("--fabric", help="a topology to start, with both of softub_fabric.ENDS")
    parser.add_argument("--keyed", action="store_true", help="give both ends a new AES key")
    parser.add_argument("--seconds", type=float, default=timing.SAMPLE_SECONDS)
    parser.add_argument("--unpinned", action="store_true", help="let both sides use any core")
    parser.add_argument("--raw", action="store_true", help="print bare seconds per operation")
    arguments = parser.parse_args()
    work = Work(arguments.op, arguments.size)
    if work.size < 1 or (work.op == "fetch-add" and work.size != 8):
        parser.error("--size must be positive, and 8 for fetch-add")

    with contextlib.ExitStack() as stack:
        name, key = None, ""
        if arguments.keyed:
            key = stack.enter_context(softub_home.new_key())
        if arguments.fabric:
            import softub.fabric

            name = stack.enter_context(softub.fabric.start(arguments.fabric, key=key)).name
        pinned = not arguments.unpinned
        cost = _measure(
            work, arguments.path, arguments.faults, arguments.seconds, pinned, name, key
        )
    small_unit = MILLIONS_PER_SECOND if work.op == "stream" else MICROSECONDS
    unit = GB_PER_SECOND if work.size >= _BULK else small_unit
    print(cost if arguments.raw else f"{unit.convert(cost, work):.4g} {unit.symbol}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as failure:
        sys.exit(str(failure))
