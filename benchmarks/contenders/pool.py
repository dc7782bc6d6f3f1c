"""`alloc` and `close` in a pool on one host. Run alone, it prints a figure for each line of input:

    echo | python -m benchmarks.contenders.pool 499

The argument is how many other regions the pool has.
"""

import atexit
import functools
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import processes, timing
from benchmarks.model import BenchmarkError, Contender, Work

if TYPE_CHECKING:
    from softub.memory import Pool

_MODULE = "benchmarks.contenders.pool"

_FILL_TIMEOUT = 1800.0


def contender(name: str, regions: int, lenders: int = 1) -> Contender:
    @functools.cache
    def filled() -> processes.Child:
        """It is kept for the next sample, since filling a pool takes minutes."""
        child = processes.Child([sys.executable, "-m", _MODULE, regions, lenders])
        atexit.register(child.__exit__)
        child.read_line(_FILL_TIMEOUT)
        return child

    def sample(work: Work, peers: Path) -> float:
        return float(filled().ask(""))

    return Contender(name, {"unpinned": sample}, needs_peers=False)


@contextmanager
def own_pool(size: str, lenders: int) -> Iterator["Pool"]:
    """One whose lenders end with the block, or on SIGTERM."""
    from softub.memory import Pool

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        pool = stack.enter_context(Pool(store=f"{folder}/pool.db"))
        for number in range(lenders):
            name = pool.lend(size, f"lender-{number}")
            (pid,) = (each["pid"] for each in pool.describe()["lenders"] if each["name"] == name)
            stack.callback(os.kill, pid, signal.SIGKILL)
        yield pool


def _time_allocs(pool: "Pool") -> float:
    def loop(count: int) -> None:
        for _ in repeat(None, count):
            pool.alloc(timing.BLOCK).close()

    cost = timing.time_each(loop, timing.warm_up(loop))
    with pool.alloc(timing.BLOCK) as region:
        if any(region.read(region.size)):
            raise BenchmarkError("a new region is not zeros")
        region.write(data := timing.new_buffer(timing.BLOCK))
        timing.verify(data, timing.checksum(region.read(region.size)))
    return cost


def _main(regions: int, lenders: int = 1) -> None:
    with own_pool("64GiB", lenders) as pool:
        for number in range(regions):
            pool.alloc(timing.BLOCK, f"other-{number}").close()
        print("filled", flush=True)
        for _ in sys.stdin:
            print(_time_allocs(pool), flush=True)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
