"""What an operation costs among many Jetties, segments or peers, or in a large segment.

    python -m benchmarks.contenders.softub_growth --path wire --jetties 10000

The process that is started is the initiator. All the Homes are devices of one child.
"""

import argparse
import itertools
import random
import re
import resource
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import processes, timing
from benchmarks.model import MIB, BenchmarkError, Contender, Work

_MODULE = "benchmarks.contenders.softub_growth"
# The same in a large segment as in a small one, so that only softub's cost can differ.
_PLACES = 10_000
_PAGE = 4096


def contender(name: str, path: str, **counts: int) -> Contender:
    options = [f"--{key}={count}" for key, count in counts.items()]

    def sample(work: Work, peers: Path) -> float:
        command = [sys.executable, "-m", _MODULE, f"--op={work.op}", f"--path={path}", *options]
        return processes.run_for_figure(command)

    return Contender(name, {"unpinned": sample}, needs_peers=False)


def _serve(arguments: argparse.Namespace) -> None:
    import softub

    devices = [softub.open(path=arguments.path) for _ in range(arguments.peers)]
    segments = [d.alloc(arguments.size) for d in devices for _ in range(arguments.segments)]
    print(*(segment.grant() for segment in segments), flush=True)
    for line in sys.stdin:
        index, offset = map(int, line.split())
        print(segments[index].buffer[offset : offset + 8].hex(), flush=True)


def _resident() -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) * 1024 / MIB


def _write(jetty: Any, remote: Any, data: bytes, offset: int) -> None:
    jetty.post_write(remote, data, offset)
    if not (done := jetty.wait()[0]).ok:
        raise BenchmarkError(f"a write failed: {done!r}")


def _time_writes(jetties: list[Any], remotes: list[Any], home: processes.Child) -> float:
    rng = random.Random(0)
    pages = max(1, remotes[0].size // _PAGE)
    places = [(n % len(remotes), _PAGE * rng.randrange(pages)) for n in range(_PLACES)]
    turns = itertools.cycle(
        [(jetties[n % len(jetties)], remotes[at], offset) for n, (at, offset) in enumerate(places)]
    )
    data = bytes(8)

    def loop(count: int) -> None:
        for jetty, remote, offset in itertools.islice(turns, count):
            _write(jetty, remote, data, offset)

    loop(_PLACES)
    count = max(_PLACES, timing.warm_up(loop))
    data = rng.randbytes(8)
    cost = timing.time_each(loop, count)
    if any(home.ask(f"{at} {offset}") != data.hex() for at, offset in places[::100]):
        raise BenchmarkError("the target's memory does not hold the expected bytes")
    return cost


def _measure(arguments: argparse.Namespace) -> float:
    import softub

    with processes.Child([sys.executable, "-m", _MODULE, *sys.argv[1:], "--home"]) as home:
        tickets = home.read_line().split()
        open_device = softub.open  # It is loaded on first use.
        before, began = _resident(), time.perf_counter()
        with open_device(path=arguments.path) as device:
            if arguments.op == "open":
                return time.perf_counter() - began
            remotes, imports = [], []
            for ticket in tickets:
                began = time.perf_counter()
                remotes.append(device.import_segment(ticket))
                remotes[-1].write(bytes(8))
                imports.append(time.perf_counter() - began)
            if arguments.op == "import":
                return median(imports)
            jetties = [device.create_jetty() for _ in range(arguments.jetties)]
            if arguments.op == "write":
                return _time_writes(jetties, remotes, home)
            for remote, jetty in itertools.product(remotes, jetties):
                _write(jetty, remote, bytes(8), 0)
            return _resident() - before


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {_MODULE}", description=__doc__)
    parser.add_argument("--op", choices=["write", "memory", "open", "import"], default="write")
    parser.add_argument("--path", choices=["direct", "wire"], required=True)
    for name in ("jetties", "segments", "peers"):
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--size", type=int, default=_PAGE, help="bytes in a segment")
    parser.add_argument("--home", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    # Each segment from `alloc` has a descriptor.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _serve(arguments) if arguments.home else print(_measure(arguments))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as failure:
        sys.exit(str(failure))
